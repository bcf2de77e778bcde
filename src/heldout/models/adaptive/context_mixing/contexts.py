# MOVED
# ruff: noqa
from heldout.models.adaptive.context_counts import Hashes as Hashes
from heldout.models.adaptive.context_counts import context_hashes as context_hashes
