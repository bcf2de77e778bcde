# MOVED
# ruff: noqa
from heldout.training.loop import set_max_steps as set_max_steps
