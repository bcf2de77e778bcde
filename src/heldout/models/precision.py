"""Sets the precision of float32 matrix products, which torch may compute in TF32 or bfloat16.

torch has an older and a newer set of switches for this, and reading the older raises once a user
has made the two disagree.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def has_bfloat16(device_type: str) -> bool:
    """Return whether the hardware multiplies in bfloat16 itself, without torch's emulation."""
    if device_type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    on_cpu = device_type == "cpu" and torch.backends.mkldnn.is_available()
    return on_cpu and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@contextmanager
def exact_float32(device: torch.device) -> Iterator[None]:
    """Turn gradients, autocast and TF32 off, whatever training or the user has switched on."""
    backends: Any = torch.backends
    others = [
        getattr(each, op) for each in (backends.cudnn, backends.mkldnn) for op in ("conv", "rnn")
    ]
    with (
        matmul_precision("highest"),
        _ieee(others),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def matmul_precision(level: str) -> Iterator[None]:
    """Set both sets of switches to `level`, and restore the user's settings afterwards."""
    backends: Any = torch.backends
    # The older switch can be read only while the newer ones do not contradict it.
    with _ieee([backends.cuda.matmul, backends.mkldnn.matmul]):
        older = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision(level)
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(older)


@contextmanager
def _ieee(switches: list[Any]) -> Iterator[None]:
    before = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    try:
        yield
    finally:
        for switch, value in zip(switches, before, strict=True):
            switch.fp32_precision = "none"  # so that one which followed its parent still does
            if switch.fp32_precision != value:
                switch.fp32_precision = value
