# MOVED
# ruff: noqa
from heldout.config import Config as Settings
