# MOVED
# ruff: noqa
from heldout.data.tokenizers.learned import learn as learn
from heldout.data.settings import TokenizerSettings as TokenizerSettings
