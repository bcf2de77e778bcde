"""Suggests what to change next, from a finished run's validation curve and its time."""

from collections.abc import Iterator

from heldout.runs.folder import Run
from heldout.training.config.length import TrainingLength

_CLEAR_CHANGE = 0.01  # nats per token
_TOLERANCE = 0.15  # of budget.minutes
_FEW_EPOCHS = 8  # beyond this, a loss that still falls is put down to the learning-rate decay


def suggestions(run: Run) -> Iterator[str]:
    nets = [each for each in Run.all_in(run.members) or [run] if each.metrics()[-1]["step"]]
    minutes = _length(run).minutes
    # A run that repeats another by its steps has not looked at the clock.
    used = run.meta().get("seconds", 60 * minutes) / 60 / minutes if minutes else 1
    if used < 1 - _TOLERANCE:
        reason = "this text has no more to give, or it met a limit of yours"
        reason = reason if nets else "counting is quick"
        yield f"It ended before budget.minutes={minutes:g}: {reason}."
    if used > 1 + _TOLERANCE:
        yield (
            f"It took longer than budget.minutes={minutes:g}. Starting, reading the text and "
            "scoring its validation split need their time: give more, or less text."
        )
    if nets:
        yield from _suggestions_from_curve(
            nets[0], nets[0] is not run, minutes if used >= 1 - _TOLERANCE else 0
        )


def _suggestions_from_curve(net: Run, is_member: bool, minutes: float | None) -> Iterator[str]:
    rows, config = net.metrics(), net.config()
    best, last = min(rows, key=lambda row: row["val_loss"]), rows[-1]
    subject = "The first net" if is_member else "The net"
    is_falling = len(rows) == 1 or rows[-2]["val_loss"] > last["val_loss"] + _CLEAR_CHANGE
    if not rows[0]["step"]:  # it was validated before training
        before, after = rows[0]["val_loss"], best["val_loss"]
        yield f"Fine-tuning took the validation loss from {before:.4f} to {after:.4f}."
        if net.summary()["validation"]["protocol"].get("end_token"):
            yield (
                "Both losses include the end token after each document, so part of the gain is "
                "from learning where to stop. `eval --no-end-token` scores the text alone."
            )
    if not best["step"]:
        yield "No step improved on the pretrained model. Try a lower optimizer.lr, or more text."
    elif (
        best["step"] <= 0.75 * last["step"] and last["val_loss"] > best["val_loss"] + _CLEAR_CHANGE
    ):
        key = "++model.net.dropout" if is_member else "model.dropout"
        more = min(0.9, config["model"].get("dropout", 0) + 0.2)
        remedy = f"{key}={more:.2g}" if rows[0]["step"] else f"trainer.max_steps={best['step']}"
        yield (
            f"{subject} overfitted after step {best['step']} of {last['step']}. Try {remedy}, or "
            "give it more text."
        )
    elif best is last and is_falling and last["epoch"] < _FEW_EPOCHS:
        longer = _length(net).override_to_double_length(last["epoch"], last["step"])
        longer = f"budget.minutes={2 * minutes:g}" if minutes else longer
        yield f"{subject} was still improving. For a better model, train with {longer}."


def _length(run: Run) -> TrainingLength:
    config = run.config()
    return TrainingLength.of(config.get("budget", {}), config.get("trainer", {}))
