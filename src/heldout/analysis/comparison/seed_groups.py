# MOVED
# ruff: noqa
from heldout.runs.identity import net_weight_hashes as net_weight_hashes
