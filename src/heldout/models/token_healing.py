# MOVED
# ruff: noqa
from heldout.models.sampling import Cut as Cut
from heldout.models.sampling import find_cuts as find_cuts
