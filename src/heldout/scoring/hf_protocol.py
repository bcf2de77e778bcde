# MOVED
# ruff: noqa
from heldout.scoring.scorer import score_as_hf as score_as_hf
from heldout.scoring.scores import possible_token_counts as possible_token_counts
