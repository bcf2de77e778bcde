# MOVED
# ruff: noqa
from heldout.support.files import remove_leftover as remove_leftover
from heldout.support.files import staged as staged
