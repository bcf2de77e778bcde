# MOVED
# ruff: noqa
from heldout.scoring.scores import SourceRange as SourceRange
from heldout.scoring.scores import find_source_ranges as find_source_ranges
from heldout.scoring.scores import source_token_ends as source_token_ends
