# MOVED
# ruff: noqa
from heldout.training.run_writer import RunWriter as RunWriter
