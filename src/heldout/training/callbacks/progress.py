"""What `heldout train` says while it trains, on standard error."""

from typing import Any

import lightning

from heldout.nets.base import name_of
from heldout.support.errors import log
from heldout.support.terminal import ProgressMeter
from heldout.training.callbacks.recorder import RunRecorder
from heldout.training.optim import schedules

_SOURCES_PER_LINE = 3
_PRECISION_NAMES = {
    "32-true": "float32",
    "bf16-mixed": "bfloat16 mixed precision",
    "16-mixed": "float16 mixed precision",
}


class ProgressLog(lightning.Callback):
    """Logs a line at the start of training, and one for each validation."""

    def __init__(self, recorder: RunRecorder) -> None:
        self._recorder, self._rows_logged = recorder, 0

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        summary, self._rows_logged = self._recorder.summary, len(self._recorder.history)
        length = "until its time is up"
        if steps := summary["steps"]:
            epochs = f"{steps / summary['steps_per_epoch']:.3g}"
            length = f"for {steps:,} steps ({epochs} epoch{'' if epochs == '1' else 's'})"
        copies = f"{summary['ranks']} x " if summary["ranks"] > 1 else ""
        precision = _PRECISION_NAMES.get(summary["precision"], summary["precision"])
        log.info(
            "Training %s (%s parameters) %s on %s, in %s.",
            *(name_of(pl_module.network.net), f"{summary['parameters']:,}", length),
            *(copies + summary["device"], precision),
        )
        for row in self._recorder.history[-1:]:
            if not row["step"]:  # a trained model is validated before the first step
                log.info("%s", _describe(row, best=False))

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        for row in self._recorder.history[self._rows_logged :]:
            log.info("%s", _describe(row, row is self._recorder.best))
            self._rows_logged += 1

    def on_fit_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self.on_validation_end(trainer, pl_module)
        timer, steps = schedules.timer_of(trainer), self._recorder.summary["steps"]
        if timer and (timer.time_remaining() or 0) <= 0 and trainer.global_step < (steps or 0):
            log.warning(
                "trainer.max_time ended training at step %d of %d, before the learning rate had "
                "decayed. For a better model, add trainer.max_steps=-1, so that it decays over "
                "the time limit.",
                *(trainer.global_step, steps),
            )


def _describe(row: dict[str, Any], best: bool) -> str:
    parts = [
        f"epoch {round(row['epoch'], 2):<5g} step {row['step']:<6}",
        f"train loss {row['train_loss']:.4f}" if row["train_loss"] is not None else "",
        f"validation loss {row['val_loss']:.4f}",
        f"perplexity {row['val_perplexity']:.5g}",
        f"(on {row['val_tokens']:,} tokens)" if row["val_capped"] else "",
        "best" if best else "",
    ]
    return "\n".join(["  ".join(filter(None, parts)), *_describe_sources(row)])


def _describe_sources(row: dict[str, Any]) -> list[str]:
    """Return indented lines with each source's loss and the margin of its 95% interval."""
    cells = []
    for name in (key.removeprefix("val_loss/") for key in row if key.startswith("val_loss/")):
        margin = row.get(f"val_loss_margin/{name}")
        loss = f"{name} {row[f'val_loss/{name}']:.4f}"
        cells.append(loss if margin is None else f"{loss} ± {margin:.4f}")
    lines = range(0, len(cells), _SOURCES_PER_LINE)
    return ["    " + "   ".join(cells[at : at + _SOURCES_PER_LINE]) for at in lines]


class ProgressBar(lightning.Callback):
    """Shows one bar for the whole run. Lightning's own bar starts anew in each epoch."""

    def __init__(self) -> None:
        self._meter = ProgressMeter("Training", None)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._length = schedules.fit_length(trainer)
        self._meter = ProgressMeter("Training", self._length.steps, trainer.global_step)

    def on_train_batch_end(self, trainer: lightning.Trainer, pl_module: Any, *_: Any) -> None:
        meter, loss = self._meter, pl_module.metrics_buffer.recent_loss
        meter.total = trainer.max_steps if self._length.moving_end else meter.total
        meter.note = f"step {trainer.global_step}" + (f"/{meter.total}" if meter.total else "")
        meter.note += "" if loss is None else f"  recent train loss {loss:.3f}"
        meter.advance(trainer.global_step - meter.done)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._meter.note = "validating"
        self._meter.advance(0)

    def on_train_end(self, *args: Any) -> None:
        self._meter.close()

    def on_exception(self, *args: Any) -> None:
        self._meter.close()
