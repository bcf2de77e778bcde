# MOVED
# ruff: noqa
from heldout.data.reading.files import expand_home as expand_home
from heldout.data.reading.files import file_identity as file_identity
from heldout.data.reading.files import find_files as find_files
from heldout.data.reading.files import ready_made_splits as ready_made_splits
from heldout.data.reading.files import short_names as short_names
from heldout.data.reading.files import split_named_by as split_named_by
