# MOVED
# ruff: noqa
from heldout.data.reading.sources import cached_copy as cached_copy
