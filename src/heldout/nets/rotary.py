# MOVED
# ruff: noqa
from heldout.nets.transformer import RotaryEmbedding as RotaryEmbedding
