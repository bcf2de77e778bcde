# MOVED
# ruff: noqa
from heldout.scoring.scorer import Spans as Spans
from heldout.scoring.scorer import START as START
from heldout.scoring.scorer import FIRST as FIRST
from heldout.scoring.scorer import END as END
from heldout.scoring.scorer import plan_spans as plan_spans
from heldout.scoring.scorer import batch_spans as batch_spans
from heldout.scoring.scorer import scored_count as scored_count
from heldout.scoring.scorer import thin_spans as thin_spans
