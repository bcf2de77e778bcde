# MOVED
# ruff: noqa
from heldout.models.adaptive.context_counts import MAX_VOCAB_SIZE as MAX_VOCAB_SIZE
from heldout.models.adaptive.context_counts import CountTable as CountTable
from heldout.models.adaptive.context_counts import count_contexts as count_contexts
from heldout.models.adaptive.context_counts import decision_statistics as decision_statistics
