# MOVED
# ruff: noqa
from heldout.data.reading import files as finding
from heldout.data.reading import text as text
