# MOVED
# ruff: noqa
from heldout.models.adaptive.context_mixer import MAX_COUNTED_TOKENS as MAX_COUNTED_TOKENS
from heldout.models.adaptive.context_mixer import BLOCK_TOKENS as BLOCK_TOKENS
from heldout.models.adaptive.context_mixer import ContextModel as ContextModel
