# MOVED
# ruff: noqa
from heldout.data.reading.segments import Inputs as Inputs
