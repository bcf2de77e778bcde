"""heldout's exceptions, the checks that raise them, and its logger."""

import logging

log = logging.getLogger("heldout")


class HeldoutError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


class Diverged(HeldoutError):
    """A loss or a weight is NaN or infinite. Every rank raises this at the same step."""


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Return whether torch raised `error` for lack of GPU memory. This does not import torch."""
    # MPS, the CUDA runtime, cuBLAS and cuDNN raise no OutOfMemoryError, but a RuntimeError.
    phrases = ("out of memory", "_STATUS_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED")
    is_named = type(error).__name__ == "OutOfMemoryError"
    return is_named or (isinstance(error, RuntimeError) and any(e in str(error) for e in phrases))


def is_out_of_host_memory(error: BaseException) -> bool:
    """Return whether Python, NumPy or torch's CPU allocator raised `error` for lack of memory."""
    phrases = ("can't allocate memory", "std::bad_alloc")
    return isinstance(error, MemoryError) or any(each in str(error) for each in phrases)


def require(condition: object, message: str) -> None:
    """Raise a HeldoutError with `message` unless `condition` holds."""
    if not condition:
        raise HeldoutError(message)


# Settings and flags have schema.py's range types. These are for the nets' constructors, which a
# user's code calls directly, and which an export copies to where there is no pydantic.


def require_positive(section: str, **values: float | None) -> None:
    for name, value in values.items():
        require(value is None or value > 0, f"{section}{name} must be above 0, not {value}.")


def require_not_negative(section: str, **values: float) -> None:
    for name, value in values.items():
        require(value >= 0, f"{section}{name} must be 0 or more, not {value}.")


def require_fraction(section: str, **values: float) -> None:
    for name, value in values.items():
        require(0 <= value < 1, f"{section}{name} must be at least 0 and below 1, not {value}.")


class Stopped(BaseException):
    """A signal ended training. Like KeyboardInterrupt, it ends a sweep too.

    `step` is that of the checkpoint saved on stopping, or None if there was nothing to save.
    """

    def __init__(self, signal_number: int, step: int | None = None) -> None:
        super().__init__(signal_number, step)
        self.signal_number, self.step = signal_number, step
