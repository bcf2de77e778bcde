"""The training curves. Reading a number makes the host wait for the GPU, so they are read in
bunches, and each point is logged at the step where it belongs."""

import dataclasses
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from torch import Tensor

from heldout.support.errors import Diverged
from heldout.training.distributed.collectives import Ranks

_STEPS_BETWEEN_READS = 50


def require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise Diverged(
            f"{what} is {'NaN' if math.isnan(value) else 'infinite'}: training diverged. "
            "The best model and the last checkpoint, if any, are kept.\nLower optimizer.lr, "
            "embedding_lr and other_lr, or set trainer.gradient_clip_val=1."
        )


def log_point(trainer: lightning.Trainer, step: int, figures: Mapping[str, Any]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({k: float(v) for k, v in figures.items() if v is not None}, step)
        logger.save()


@dataclass
class Stretch:
    """Sums over some steps."""

    steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0

    def add(self, loss: float, tokens: int, seconds: float) -> None:
        self.steps, self.loss = self.steps + 1, self.loss + loss
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds

    def means(self) -> dict[str, float | None]:
        return {
            "train_loss": self.loss / self.steps if self.steps else None,
            "tokens_per_second": self.tokens / self.seconds if self.seconds else None,
        }


@dataclass
class _Step:
    number: int
    epoch: int
    loss: Tensor  # this rank's share
    tokens: int
    lr: float
    grad_norm: Tensor | None


class Curves:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self._since_validation = Stretch(**saved.get("since_validation", {}))
        self._since_point = Stretch(**saved.get("since_point", {}))
        self._last: dict[str, Any] = dict(saved.get("last", {}))  # of the last step that was read
        self._open: dict[int, tuple[Tensor, int]] = {}  # by the batch's index
        self._unread: list[_Step] = []
        self._grad_norm: Tensor | None = None
        self.recent_loss: float | None = None
        self.start_clock()

    def state_dict(self) -> dict[str, Any]:
        return {
            "since_validation": dataclasses.asdict(self._since_validation),
            "since_point": dataclasses.asdict(self._since_point),
            "last": dict(self._last),
        }

    def start_clock(self) -> None:
        self._clock = time.perf_counter()

    def note_batch(self, index: int, loss: Tensor, tokens: int) -> None:
        self._open.setdefault(index, (loss, tokens))  # L-BFGS comes back to a batch

    def note_gradients(self, gradients: list[Tensor]) -> None:
        self._grad_norm = torch.nn.utils.get_total_norm(gradients)

    def end_step(self, trainer: lightning.Trainer, lr: float) -> None:
        if not self._open:  # a subclass has a training_step of its own
            return
        losses, tokens = zip(*self._open.values(), strict=True)
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        number, epoch = trainer.global_step + 1, trainer.current_epoch
        self._unread.append(_Step(number, epoch, loss, sum(tokens), lr, self._grad_norm))
        self._open = {}
        if number % _STEPS_BETWEEN_READS == 0:
            self.read(trainer)

    def read(self, trainer: Any) -> None:
        """All ranks must call this together."""
        steps, self._unread = self._unread, []
        if not steps:
            return
        shares = torch.stack([step.loss for step in steps]).cpu().double()
        losses = Ranks(trainer.world_size).sum(shares).tolist()
        seconds = (time.perf_counter() - self._clock) / len(steps)
        self.start_clock()
        self.recent_loss = sum(losses) / len(losses)
        for step, loss in zip(steps, losses, strict=True):
            require_finite(loss, f"The training loss at step {step.number}")
            self._since_validation.add(loss, step.tokens, seconds)
            self._since_point.add(loss, step.tokens, seconds)
            self._last = {"epoch": step.epoch, "lr": step.lr, "grad_norm": step.grad_norm}
            if trainer.log_every_n_steps and step.number % trainer.log_every_n_steps == 0:
                self._log(trainer, step.number)

    def close_stretch(self, trainer: lightning.Trainer) -> dict[str, float | None]:
        """The means since the last validation. The curves get a point here too."""
        self.read(trainer)
        if self._since_point.steps:
            self._log(trainer, trainer.global_step)
        stretch, self._since_validation = self._since_validation, Stretch()
        return stretch.means()

    def _log(self, trainer: lightning.Trainer, step: int) -> None:
        log_point(trainer, step, self._since_point.means() | self._last)
        self._since_point = Stretch()
