# MOVED
# ruff: noqa
from heldout.training.loss import AUTOCAST_DTYPES as AUTOCAST_DTYPES
