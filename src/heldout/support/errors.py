"""The one exception for mistakes that a user can mend, and the logger for everything else."""

import logging

log = logging.getLogger("heldout")


class HeldoutError(Exception):
    """Bad input. The message names the cause and the fix."""


class Diverged(HeldoutError):
    """The loss is not a number. Every rank raises this at the same step."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise HeldoutError(message)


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
    """A signal ended training, after a checkpoint. Like KeyboardInterrupt, it ends a sweep too."""

    def __init__(self, signal_number: int, step: int | None = None) -> None:
        super().__init__(signal_number, step)
        self.signal_number, self.step = signal_number, step
