"""Training metrics: the loss, learning rate, gradient norm and speed of each optimizer step.

Reading a number from a GPU makes the host wait for it. So the steps are buffered and read many at
a time, and each is then logged at its own step number.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import groupby
from typing import Any

import lightning
import torch
from torch import Tensor

from heldout.support.errors import Diverged
from heldout.training import lightning_internals as internals
from heldout.training.environment.ranks import gather

_STEPS_BETWEEN_FLUSHES = 50
_MAX_CURVE_POINTS = 128
_SUMS = ("since_validation", "since_logging", "total")


def require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise Diverged(
            f"{what} is {'NaN' if math.isnan(value) else 'infinite'}: training diverged. "
            "The best model and the last checkpoint, if any, are kept.\nLower the learning rates "
            "(optimizer.lr, embedding_lr and other_lr), or set trainer.gradient_clip_val=1."
        )


def log_at_step(trainer: lightning.Trainer, step: int, metrics: Mapping[str, Any]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({k: float(v) for k, v in metrics.items() if v is not None}, step)
        logger.save()


@dataclass
class _RunningSums:
    steps: int = 0
    loss: float = 0.0
    tokens: int = 0
    seconds: float = 0.0

    def add(self, loss: float, tokens: int, seconds: float) -> None:
        self.steps, self.loss = self.steps + 1, self.loss + loss
        self.tokens, self.seconds = self.tokens + tokens, self.seconds + seconds


@dataclass
class _BufferedStep:
    number: int
    loss: Tensor  # this rank's weighted part; the sum over the ranks is the step's loss
    tokens: int
    readings: dict[str, Any]  # the metrics that are logged as they were at this step


class TrainingMetrics(internals.ModuleCallback):
    """Sums up and logs the batches that `LanguageModule.training_step` reports."""

    def __init__(self) -> None:
        self._start({})

    def _start(self, saved: Mapping[str, Any]) -> None:
        self._sums = {name: _RunningSums(**saved.get(name, {})) for name in _SUMS}
        self.total = self._sums["total"]
        self._last_step: dict[str, Any] = dict(saved.get("last_step", {}))
        self.loss_curve = LossCurve(saved.get("loss_curve", ()))
        self.recent_loss: float | None = None
        self._micro_batches: dict[int, tuple[Tensor, int]] = {}  # loss and tokens, by batch index
        self._buffer: list[_BufferedStep] = []
        self._grad_norm: Tensor | None = None
        self._restart_timer()

    def prepare(self, trainer: lightning.Trainer, module: Any, stage: str) -> None:
        if stage == "fit":
            self._start({})

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self.flush(trainer)
        saved: dict[str, Any] = {name: asdict(sums) for name, sums in self._sums.items()}
        saved |= {"last_step": self._last_step, "loss_curve": list(self.loss_curve.points)}
        checkpoint.setdefault("heldout", {})["training_metrics"] = saved

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._start(checkpoint["heldout"]["training_metrics"])

    def on_before_optimizer_step(self, trainer: lightning.Trainer, module: Any, *_: Any) -> None:
        if trainer.loggers:
            gradients = [each.grad for each in module.parameters() if each.grad is not None]
            self._grad_norm = torch.nn.utils.get_total_norm(gradients)

    def add_batch(self, trainer: lightning.Trainer, loss: Tensor, tokens: int) -> None:
        # Only the first call counts, since L-BFGS evaluates a batch again.
        self._micro_batches.setdefault(internals.batch_index(trainer), (loss, tokens))

    def finish_step(self, trainer: lightning.Trainer, number: int) -> None:
        if not self._micro_batches:  # a subclass has a training_step of its own
            return
        losses, tokens = zip(*self._micro_batches.values(), strict=True)
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        lr = trainer.optimizers[0].param_groups[0]["lr"]
        readings = {"epoch": trainer.current_epoch, "lr": lr, "grad_norm": self._grad_norm}
        self._buffer.append(_BufferedStep(number, loss, sum(tokens), readings))
        self._micro_batches = {}
        if number % _STEPS_BETWEEN_FLUSHES == 0:
            self.flush(trainer)

    def flush(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Read the buffered steps, check them and log them. All ranks must call this together."""
        steps, self._buffer = self._buffer, []
        if not steps:
            return
        shares = torch.stack([step.loss for step in steps]).tolist()
        losses = [sum(each) for each in zip(*gather(shares, trainer.world_size), strict=True)]
        seconds = (time.perf_counter() - self._timer_start) / len(steps)
        self._restart_timer()
        self.recent_loss = sum(losses) / len(losses)
        for step, loss in zip(steps, losses, strict=True):
            require_finite(loss, f"The training loss at step {step.number}")
            for sums in self._sums.values():
                sums.add(loss, step.tokens, seconds)
            self._last_step = step.readings
            if trainer.log_every_n_steps and step.number % trainer.log_every_n_steps == 0:
                self._log(trainer, step.number)
        self.loss_curve.extend({e.number: loss for e, loss in zip(steps, losses, strict=True)})

    def finish_interval(self, trainer: lightning.Trainer) -> dict[str, float | None]:
        """Log a point at a validation, and return the means since the one before."""
        self.flush(trainer)
        self._log(trainer, trainer.global_step)
        return self._take_means("since_validation")

    def _log(self, trainer: lightning.Trainer, step: int) -> None:
        if self._sums["since_logging"].steps:
            log_at_step(trainer, step, self._take_means("since_logging") | self._last_step)

    def _take_means(self, name: str) -> dict[str, float | None]:
        sums, self._sums[name] = self._sums[name], _RunningSums()
        return {
            "train_loss": sums.loss / sums.steps if sums.steps else None,
            "tokens_per_second": sums.tokens / sums.seconds if sums.seconds else None,
        }

    def _restart_timer(self, *_: Any, **__: Any) -> None:
        self._timer_start = time.perf_counter()

    # The speed is that of training alone, without the validations.
    on_train_start = on_validation_end = _restart_timer
    on_validation_epoch_start = on_train_end = flush


class LossCurve:
    """Averages the training loss over stretches of steps, which double as the run grows.

    Each point is [first step, last step, sum of the losses]. They are plain lists, because they go
    into the checkpoint.
    """

    def __init__(self, saved: Sequence[Sequence[float]] = ()) -> None:
        self.points = [list(point) for point in saved]

    def extend(self, losses: Mapping[int, float]) -> None:
        """Add the losses of the next steps, by their numbers."""
        width = 1 << ((max(losses) - 1) // _MAX_CURVE_POINTS).bit_length()
        points = [*self.points, *([step, step, loss] for step, loss in losses.items())]
        groups = (list(each) for _, each in groupby(points, lambda point: (point[0] - 1) // width))
        self.points = [[each[0][0], each[-1][1], sum(e[2] for e in each)] for each in groups]

    def rows(self) -> list[dict[str, float]]:
        """Return the lines of loss_curve.jsonl."""
        return [
            {"first_step": first, "last_step": last, "train_loss": total / (last - first + 1)}
            for first, last, total in self.points
        ]
