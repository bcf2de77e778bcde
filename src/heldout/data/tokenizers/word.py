# MOVED
# ruff: noqa
from heldout.data.tokenizers.learned import cut_between_words as cut_between_words
from heldout.data.tokenizers.learned import split_words as split_words
