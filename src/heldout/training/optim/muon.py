# MOVED
# ruff: noqa
from heldout.training.optimizers import MuonAdamW as MuonAdamW
from heldout.training.optimizers import parameter_groups as parameter_groups
from heldout.training.optimizers import newton_schulz as newton_schulz
