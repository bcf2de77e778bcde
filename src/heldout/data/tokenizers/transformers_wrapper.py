# MOVED
# ruff: noqa
from heldout.data.tokenizers.pretrained import TransformersTokenizer as TransformersTokenizer
