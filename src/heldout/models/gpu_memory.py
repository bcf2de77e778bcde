# MOVED
# ruff: noqa
from heldout.models.devices import free_gpu_bytes as free_gpu_bytes
from heldout.models.devices import BatchSplitter as BatchSplitter
