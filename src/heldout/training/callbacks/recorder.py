# MOVED
# ruff: noqa
from heldout.training.run_writer import RunRecorder as RunRecorder
