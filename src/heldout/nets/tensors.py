"""Keeps a step from waiting for the GPU, repeating work, or holding more than it has to."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")

# The most logits that training holds at once: half a gigabyte in float32, and about three times
# that with their gradients.
LOGITS_AT_ONCE = 1 << 27
# The most scores [batch, time, time] that a CPU holds at once, where larger arrays are slower too.
SCORES_AT_ONCE = 1 << 22
_SPARE_POSITIONS, _QUICK_TO_COPY = 32, 1 << 15


def product_dtype(x: Tensor) -> torch.dtype:
    """Return the precision in which a matrix product would take `x`, under autocast or not."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def scores_at_once(like: Tensor) -> int:
    return LOGITS_AT_ONCE if like.is_cuda else SCORES_AT_ONCE


def in_chunks(function: Callable[..., Tensor], sizes: int | list[int], *rows: Tensor) -> Tensor:
    """Apply `function` to chunks of the rows. The backward pass computes each chunk again."""
    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([*map(function, *(each.split(sizes) for each in rows))])


def extended(earlier: Tensor, new: Tensor) -> Tensor:
    """Join two tensors [..., time, width] in time, usually without copying a large first one.

    The result has spare room behind it, which only the first call that extends it may use.
    """
    if new.requires_grad or earlier.numel() < _QUICK_TO_COPY:
        return torch.cat([earlier, new], -2)
    start, time = earlier.shape[-2], new.shape[-2]
    room = vars(earlier).pop("room", None)
    if room is None or room.shape[-2] < start + time:
        room = F.pad(earlier, (0, 0, 0, time + _SPARE_POSITIONS))
    room.narrow(-2, start, time).copy_(new)
    return _start_of(room, start + time)


def _start_of(room: Tensor, time: int) -> Tensor:
    result = room.narrow(-2, 0, time)
    vars(result)["room"] = room
    return result


def rows_of(state: Any, rows: Tensor) -> Any:
    """Return a copy of these rows of every tensor [batch, ...] in nested tuples, lists or dicts."""
    if isinstance(state, Tensor):
        if (room := vars(state).get("room")) is not None:
            return _start_of(room.index_select(0, rows), state.shape[-2])
        return state.index_select(0, rows)
    if type(state) is dict:
        return {key: rows_of(each, rows) for key, each in state.items()}
    if type(state) in (tuple, list):
        return type(state)(rows_of(each, rows) for each in state)
    return copy.deepcopy(state)


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Start a copy from the host without waiting for it, and keep the original for `on_host`."""
    if not tensor.is_cpu or torch.device(device).type in ("cpu", "mps"):
        return tensor.to(device)
    # Only a copy from pinned memory lets the host run ahead of the GPU.
    source = tensor.pin_memory() if torch.device(device).type == "cuda" else tensor
    copy: Any = source.to(device, non_blocking=True)
    copy.original = tensor
    return copy  # type: ignore[no-any-return]


def on_host(tensor: Tensor) -> Tensor:
    """Return a tensor's values. This waits for the GPU, unless they are still `to_device`'s."""
    original: Tensor | None = getattr(tensor, "original", None)
    is_unchanged = not tensor.is_inference() and not tensor._version
    return original if original is not None and is_unchanged else tensor.cpu()


def constant(make: Callable[..., T]) -> Callable[..., T]:
    """Keep the last results of a function of sizes and a device. The compiler inlines it."""
    # Training may use a table that validation has made.
    cached = lru_cache(maxsize=4)(torch.inference_mode(False)(make))

    @wraps(make)
    def function(*arguments: Any) -> T:
        return make(*arguments) if torch.compiler.is_compiling() else cached(*arguments)

    return function


def uses_onednn(x: Tensor) -> bool:
    """Tell whether the CPU's products of such tensors are oneDNN's. See `training_products`."""
    if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling():
        backends: Any = torch.backends
        return bool(backends.mkldnn.matmul.fp32_precision == "bf16")
    return x.is_cpu and x.dtype == torch.bfloat16
