# MOVED
# ruff: noqa
from heldout.training.batch_order import WeightedBatchOrder as WeightedBatchOrder
