# MOVED
# ruff: noqa
from heldout.training.process_group import Collectives as Collectives
