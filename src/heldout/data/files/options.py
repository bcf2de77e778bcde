# MOVED
# ruff: noqa
from heldout.data.reading.layouts import ReadOptions as ReadOptions
