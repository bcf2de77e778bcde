"""Training metrics: the loss, learning rate, gradient norm and speed of each optimizer step.

Reading a number from a GPU makes the host wait for it. So the steps are buffered and read many at
a time, and each is then logged at its own step number.
"""

import dataclasses
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from torch import Tensor

from heldout.scoring.model import LogProbs
from heldout.scoring.scores import exp
from heldout.support.errors import Diverged
from heldout.training.distributed.collectives import Collectives
from heldout.training.loss_curve import LossCurve
from heldout.training.validation import HeldOutLoss

_VALIDATION_METRICS = ("val_loss", "val_loss_margin", "val_perplexity", "val_tokens", "val_capped")
_STEPS_BETWEEN_FLUSHES = 50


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


def source_metrics(stage: str, total: HeldOutLoss) -> dict[str, float]:
    """Return each source's metrics under names such as `val_loss/code`, which loggers group."""
    metrics: dict[str, float] = {}
    for name, source in total.sources.items():
        values = {"loss": source.loss, "loss_margin": source.margin}
        values |= {"perplexity": exp(source.loss), "tokens": source.tokens}
        metrics |= {f"{stage}_{k}/{name}": v for k, v in values.items() if v is not None}
    return metrics


def is_validation_metric(name: str) -> bool:
    """Return whether heldout logs `name` at a validation, for the whole text or for a source."""
    return name.partition("/")[0] in _VALIDATION_METRICS


@dataclass(frozen=True)
class ValidationResult:
    metrics: dict[str, Any]  # a line of metrics.jsonl, except for its epoch
    log_probs: LogProbs | None  # of each validation token, if all of them were scored


@dataclass
class _RunningSums:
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
class _BufferedStep:
    number: int
    epoch: int
    loss: Tensor  # this rank's weighted part; the sum over the ranks is the step's loss
    tokens: int
    learning_rate: float  # of the first parameter group only
    grad_norm: Tensor | None


class MetricsBuffer:
    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self._since_validation = _RunningSums(**saved.get("since_validation", {}))
        self._since_logging = _RunningSums(**saved.get("since_point", {}))
        self.total = _RunningSums(**saved.get("total", {}))
        self._last_step: dict[str, Any] = dict(saved.get("last", {}))
        self.loss_curve = LossCurve(saved.get("loss_curve", ()))
        self._micro_batches: dict[int, tuple[Tensor, int]] = {}  # loss and tokens, by batch index
        self._buffer: list[_BufferedStep] = []
        self._grad_norm: Tensor | None = None
        self.recent_loss: float | None = None
        self.restart_timer()

    def state_dict(self) -> dict[str, Any]:
        return {
            "since_validation": dataclasses.asdict(self._since_validation),
            "since_point": dataclasses.asdict(self._since_logging),
            "total": dataclasses.asdict(self.total),
            "last": dict(self._last_step),
            "loss_curve": list(self.loss_curve.points),
        }

    def restart_timer(self) -> None:
        self._timer_start = time.perf_counter()

    def add_batch(self, index: int, loss: Tensor, tokens: int) -> None:
        self._micro_batches.setdefault(index, (loss, tokens))  # L-BFGS evaluates a batch again

    def add_gradient_norm(self, parameters: Iterable[Tensor]) -> None:
        gradients = [each.grad for each in parameters if each.grad is not None]
        self._grad_norm = torch.nn.utils.get_total_norm(gradients)

    def finish_step(self, trainer: lightning.Trainer, number: int) -> None:
        if not self._micro_batches:  # a subclass has a training_step of its own
            return
        losses, tokens = zip(*self._micro_batches.values(), strict=True)
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        epoch, learning_rate = trainer.current_epoch, trainer.optimizers[0].param_groups[0]["lr"]
        self._buffer.append(
            _BufferedStep(number, epoch, loss, sum(tokens), learning_rate, self._grad_norm)
        )
        self._micro_batches = {}
        if number % _STEPS_BETWEEN_FLUSHES == 0:
            self.flush(trainer)

    def flush(self, trainer: Any) -> None:
        """Read the buffered steps, check them and log them. All ranks must call this together."""
        steps, self._buffer = self._buffer, []
        if not steps:
            return
        shares = torch.stack([step.loss for step in steps]).cpu().double()
        losses = Collectives(trainer.world_size).sum(shares).tolist()
        seconds = (time.perf_counter() - self._timer_start) / len(steps)
        self.restart_timer()
        self.recent_loss = sum(losses) / len(losses)
        for step, loss in zip(steps, losses, strict=True):
            require_finite(loss, f"The training loss at step {step.number}")
            self._since_validation.add(loss, step.tokens, seconds)
            self._since_logging.add(loss, step.tokens, seconds)
            self.total.add(loss, step.tokens, seconds)
            self.loss_curve.add(step.number, loss)
            self._last_step = {"epoch": step.epoch, "lr": step.learning_rate}
            self._last_step["grad_norm"] = step.grad_norm
            if trainer.log_every_n_steps and step.number % trainer.log_every_n_steps == 0:
                self._log(trainer, step.number)

    def add_validation(self, trainer: lightning.Trainer, total: HeldOutLoss) -> ValidationResult:
        """Return a validation's metrics, with the training means since the one before."""
        step = trainer.global_step
        require_finite(total.loss, f"The validation loss at step {step}")
        self.flush(trainer)
        if self._since_logging.steps:
            self._log(trainer, step)
        means, self._since_validation = self._since_validation.means(), _RunningSums()
        metrics = {
            "step": step,
            "train_loss": means["train_loss"],
            "val_loss": total.loss,
            "val_perplexity": exp(total.loss),
            "val_tokens": total.tokens,
            "val_capped": total.is_partial,
            "tokens_per_second": means["tokens_per_second"],
            **source_metrics("val", total),
        }
        return ValidationResult(metrics, total.log_probs)

    def _log(self, trainer: lightning.Trainer, step: int) -> None:
        log_at_step(trainer, step, self._since_logging.means() | self._last_step)
        self._since_logging = _RunningSums()
