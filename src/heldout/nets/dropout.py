# MOVED
# ruff: noqa
from heldout.nets.embedding import locked_dropout as locked_dropout
