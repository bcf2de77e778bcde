# MOVED
# ruff: noqa
from heldout.analysis.export import export as export
