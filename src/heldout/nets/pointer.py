# MOVED
# ruff: noqa
from heldout.nets.head import Copying as Copying
from heldout.nets.head import Pointer as Pointer
