# MOVED
# ruff: noqa
from heldout.models.adaptive.context_mixer import ContextMixer as ContextMixer
from heldout.models.adaptive.context_mixer import left_out as left_out
