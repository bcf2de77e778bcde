"""The callbacks with which `heldout train` saves, validates, stops early and shows its progress."""

import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import callbacks as built_in

from heldout.config import Config
from heldout.nets.base import name_of
from heldout.runs.folder import Run
from heldout.runs.identity import only_monitors
from heldout.support.errors import Stopped, log, require
from heldout.support.importing import class_path
from heldout.support.terminal import ProgressMeter
from heldout.training import lightning_internals as internals
from heldout.training.batches import Batch
from heldout.training.datamodule import TextDataModule
from heldout.training.environment.process_state import stop_signals
from heldout.training.environment.ranks import SharedClock, gather
from heldout.training.metrics import require_finite
from heldout.training.records.run_writer import RunRecorder
from heldout.training.schedules import FitLength, MovingEnd, fit_length

_PRECISION_NAMES = {"32-true": "float32", "bf16-mixed": "bfloat16", "16-mixed": "float16"}
# A source gets a warning beyond this many epochs, if its weight at least doubles their number.
_MANY_EPOCHS = 4
_SECONDS_TO_SAVE = 3  # a checkpoint that takes longer stretches the interval in proportion


def job_callbacks(
    config: Config,
    recorder: RunRecorder,
    user_callbacks: Sequence[lightning.Callback],
    deadline: MovingEnd | None,
) -> list[lightning.Callback]:
    """Return a job's callbacks, in the order in which they have to run."""
    section, stopping = config.trainer, config.early_stopping
    clock = SharedClock(section.max_time)
    callbacks: list[lightning.Callback] = [clock]
    if not section.fast_dev_run:
        # It saves before a step, so no other callback may have begun that step.
        callbacks.append(CheckpointSaver(recorder.run, config.checkpoint_seconds, clock))
        callbacks += [deadline] if deadline else []  # it sets the last step
    has_own_bar = any(isinstance(each, built_in.ProgressBar) for each in user_callbacks)
    callbacks += [recorder, ProgressLog(recorder, section.enable_progress_bar and not has_own_bar)]
    if stopping.patience is not None:
        callbacks.append(EarlyStoppingByHistory(recorder, stopping.patience, stopping.min_delta))
    schedule = ValidationSchedule(section.val_check_interval or 1.0, clock)
    return [*callbacks, schedule, *user_callbacks]


class CheckpointSaver(lightning.Callback):
    """Saves last.ckpt at an interval, at the end of training, and on a stop signal.

    It saves at the start of an optimizer step, when all callbacks have finished the previous one.
    After a stop signal it can also save during validation.

    Ranks with no `run` take part in saving, and write nothing.
    """

    def __init__(self, run: Run | None, interval_seconds: float, clock: SharedClock) -> None:
        self._path = run.checkpoint if run else Path()
        self._interval_seconds, self._clock = interval_seconds, clock
        self._stopped = self._may_save_in_validation = False

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self._stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stopped = state_dict["stopped"]

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        require(
            len(set(gather(pl_module.steps_done, trainer.world_size))) == 1,
            "The ranks found different checkpoints. Put the run folder (out=) on a disk that all "
            "nodes share.",
        )
        trainer.should_stop |= self._stopped  # Lightning forgets that a callback had ended training
        internals.take_over_sigterm(trainer, self._clock.note_signal)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # Another callback may swap the weights for the length of a validation.
        self._may_save_in_validation = all(
            only_monitors(class_path(type(each))) for each in trainer.callbacks
        )
        # Not earlier: Lightning notes the handlers that it will restore just before this hook.
        for number in stop_signals():
            signal.signal(number, self._clock.note_signal)
        self._due_at = self._clock.read(trainer, afresh=True) + self._interval_seconds

    def on_train_batch_start(
        self, trainer: lightning.Trainer, pl_module: Any, batch: Batch, batch_idx: int
    ) -> None:
        if batch.micro_batch == 0:
            self._save_if(self._clock.read(trainer) >= self._due_at, trainer)

    def on_validation_batch_start(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        if self._may_save_in_validation:
            self._clock.read(trainer, afresh=True)
            self._save_if(False, trainer)

    def on_train_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._clock.read(trainer, afresh=True)
        self._save_if(True, trainer)

    def _save_if(self, due: bool, trainer: lightning.Trainer) -> None:
        if due or self._clock.stop_signal:
            module: Any = trainer.lightning_module
            module.training_metrics.flush(trainer)  # so that a NaN loss is reported with its step
            largest = torch.stack([p.detach().abs().max() for p in module.parameters()]).max()
            require_finite(largest.item(), f"A weight at step {trainer.global_step}")
            self._stopped, began = trainer.should_stop, self._clock.read(trainer, afresh=True)
            trainer.save_checkpoint(self._path, weights_only=False)
            now = self._clock.read(trainer, afresh=True)
            self._due_at = now + self._interval_seconds * max(1, (now - began) / _SECONDS_TO_SAVE)
        if self._clock.stop_signal:
            raise Stopped(self._clock.stop_signal, trainer.global_step)


class ValidationSchedule(lightning.Callback):
    """Validates at an interval of optimizer steps, epochs or time, and after the last step.

    Lightning's own schedule counts batches, rounds a fraction of an epoch down so that it misses
    the epoch's end, lets each rank go by its own clock, and leaves out the last step.
    """

    def __init__(self, interval: int | float | str | dict[Any, int], clock: SharedClock) -> None:
        self._interval, self._clock = interval, clock

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._length, self._last_step = fit_length(trainer), -1
        self._validated_at = self._clock.read(trainer)
        self.on_train_batch_end(trainer)  # a run may resume with a validation due

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._validated_at = self._clock.read(trainer, afresh=True)

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, has_stepped = trainer.global_step, trainer.global_step != self._last_step
        end = trainer.max_steps if self._length.moving_end else self._length.steps
        is_due = step > 0 and has_stepped and (step == end or self._ends_interval(trainer))
        internals.validate_after_this_batch(trainer, is_due)
        self._last_step = step

    def _ends_interval(self, trainer: lightning.Trainer) -> bool:
        if isinstance(self._interval, str | dict):
            seconds = built_in.Timer(self._interval).time_remaining() or 0
            return self._clock.read(trainer) - self._validated_at >= seconds
        unit = self._length.steps_per_epoch if isinstance(self._interval, float) else 1
        interval, step = max(1, self._interval * unit), trainer.global_step
        moving_end = self._length.moving_end
        if moving_end and moving_end.end_at(step) - step < interval / 2:
            return False  # the validation after the last step is about to follow
        return step == round(round(step / interval) * interval)


class EarlyStoppingByHistory(lightning.Callback):
    """Decides from the recorded validations alone, so a run can resume with another patience."""

    def __init__(self, recorder: RunRecorder, patience: int, min_delta: float) -> None:
        self._recorder, self._patience, self._min_delta = recorder, patience, min_delta

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        lowest, waited = float("inf"), 0
        for row in self._recorder.history:
            improved = row["val_loss"] < lowest - self._min_delta
            lowest, waited = (row["val_loss"], 0) if improved else (lowest, waited + 1)
        if waited >= self._patience and not trainer.should_stop:
            log.info("Stopping early: the loss has not improved in %d validations.", waited)
            trainer.should_stop = True

    on_fit_start = on_validation_end  # a resumed run may have waited long enough already


class ProgressLog(lightning.Callback):
    """Logs the plan and each validation, and shows one bar for the whole run.

    Lightning's own bar starts anew in each epoch.
    """

    def __init__(self, recorder: RunRecorder, shows_bar: bool) -> None:
        self._recorder, self._shows_bar = recorder, shows_bar
        self._meter = ProgressMeter("Training", None)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        training, self._length = self._recorder.training, fit_length(trainer)
        length = "until its time is up"
        if steps := self._length.steps:
            epochs = f"{steps / self._length.steps_per_epoch:.3g}"
            length = f"for {steps:,} steps ({epochs} epoch{'' if epochs == '1' else 's'})"
        copies = f"{training.ranks} x " if training.ranks != 1 else ""
        precision = _PRECISION_NAMES.get(str(training.precision), training.precision)
        log.info(
            "Training %s (%s parameters) %s on %s, in %s.",
            *(name_of(pl_module.network.net), f"{training.parameters:,}", length),
            *(f"{copies}{training.device}", precision),
        )
        # A trained model has just been validated at step 0, which is logged too.
        history = self._recorder.history
        self._rows_logged = len(history) if history and history[-1]["step"] else 0
        self.on_validation_end()
        _log_source_use(trainer.datamodule, self._length)

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._meter = ProgressMeter("Training", self._length.steps, trainer.global_step)

    def on_train_batch_end(self, trainer: lightning.Trainer, pl_module: Any, *_: Any) -> None:
        meter, step, loss = self._meter, trainer.global_step, pl_module.training_metrics.recent_loss
        meter.total = trainer.max_steps if self._length.moving_end else meter.total
        meter.note = f"step {step}" + (f"/{meter.total}" if meter.total else "")
        meter.note += "" if loss is None else f"  recent train loss {loss:.3f}"
        if self._shows_bar:
            meter.advance(step - meter.done)

    def on_validation_batch_end(self, *_: Any) -> None:
        self._meter.note = "validating"
        if self._shows_bar:
            self._meter.advance(0)

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        for row in self._recorder.history[self._rows_logged :]:
            log.info("%s", _describe(row, best=row is self._recorder.best and row["step"] > 0))
            self._rows_logged += 1

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._meter.close()

    on_fit_end = on_validation_end  # the recorder may have validated the last step
    on_exception = on_train_end


def _log_source_use(data: TextDataModule, length: FitLength) -> None:
    """Say how many epochs of each source the weights make, and warn of much repetition."""
    if not (sources := data.source_use(length.steps or length.steps_per_epoch)):
        return
    log.info("With these weights, %s trains on:", "the run" if length.steps else "each epoch")
    width = max(map(len, sources))
    for name, each in sources.items():
        use = f"{each.share:6.1%} of the tokens, {each.epochs:.3g} epochs of its text"
        log.info("    %s  %s", name.ljust(width), use)
    overall = sum(e.tokens for e in sources.values()) / len(data.corpus.train)
    for name, each in sources.items():
        if each.epochs > max(_MANY_EPOCHS, 2 * overall):
            log.warning(
                "The weights repeat the source %s %.3g times, so the model may memorise it. If "
                "its validation loss rises, lower its weight or give it more text.",
                *(name, each.epochs),
            )


def _describe(row: dict[str, Any], best: bool) -> str:
    """Return a validation's line, and below it each source's loss with its 95% margin."""
    parts = [
        f"epoch {round(row['epoch'], 2):<5g} step {row['step']:<6}",
        f"train loss {row['train_loss']:.4f}" if row["train_loss"] is not None else "",
        f"validation loss {row['val_loss']:.4f}",
        f"perplexity {row['val_perplexity']:.5g}",
        f"(on {row['val_tokens']:,} tokens)" if row["val_capped"] else "",
        "best" if best else "",
    ]
    text = "  ".join(filter(None, parts))
    for name in (key.removeprefix("val_loss/") for key in row if key.startswith("val_loss/")):
        text += f"\n    {name} {row[f'val_loss/{name}']:.4f}"
        if margin := row.get(f"val_loss_margin/{name}"):
            text += f" ± {margin:.4f}"
    return text
