# MOVED
# ruff: noqa
from heldout.training.runtime import stopping_at_once as stopping_at_once
from heldout.training.runtime import stop_signals as stop_signals
