# MOVED
# ruff: noqa
from heldout.models.adaptive.model import LearnedFromPrompt as LearnedFromPrompt
from heldout.models.adaptive.model import AdaptedPredictor as AdaptedPredictor
