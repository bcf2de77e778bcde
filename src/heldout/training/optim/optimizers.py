# MOVED
# ruff: noqa
from heldout.training.optimizers import make_optimizer as make_optimizer
