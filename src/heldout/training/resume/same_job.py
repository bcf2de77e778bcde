# MOVED
# ruff: noqa
from heldout.job import require_same_text as require_same_text
