# MOVED
# ruff: noqa
from heldout.config import (
    OptimizerSettings as OptimizerSettings,
    SHARED_OPTIMIZER_KEYS as SHARED_OPTIMIZER_KEYS,
)
