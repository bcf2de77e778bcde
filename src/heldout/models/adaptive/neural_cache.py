# MOVED
# ruff: noqa
from heldout.models.adaptive.gradient_steps import CACHE_SIZE as CACHE_SIZE
from heldout.models.adaptive.gradient_steps import EXPERTS as EXPERTS
from heldout.models.adaptive.gradient_steps import DISTANCE_OFFSET as DISTANCE_OFFSET
from heldout.models.adaptive.gradient_steps import COLUMNS as COLUMNS
from heldout.models.adaptive.gradient_steps import NeuralCache as NeuralCache
