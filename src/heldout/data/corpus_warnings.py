# MOVED
# ruff: noqa
from heldout.data.inspection import warn_of_flaws as warn_of_flaws
