# MOVED
# ruff: noqa
from heldout.models.devices import has_bfloat16 as has_bfloat16
from heldout.models.devices import exact_float32 as exact_float32
from heldout.models.devices import matmul_precision as matmul_precision
