# MOVED
# ruff: noqa
from heldout.data.inspection import parts_of as parts_of
from heldout.data.inspection import splits_by_source as splits_by_source
