# MOVED
# ruff: noqa
from heldout.models.adaptive.context_counts import Decisions as Decisions
from heldout.models.adaptive.context_counts import TokenTree as TokenTree
from heldout.models.adaptive.context_counts import token_log_probs as token_log_probs
