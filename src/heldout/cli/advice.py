"""Suggests what to change next, from a finished run's validation curve and its time."""

import shlex
from collections.abc import Iterator
from typing import Any

from heldout.cli import forgetting
from heldout.data.hf_models import PRETRAINED_NET
from heldout.runs.folder import Run
from heldout.training.config.length import TrainingLength

_CLEAR_CHANGE = 0.01  # nats per token
_TOLERANCE = 0.15  # of budget.minutes
_FEW_EPOCHS = 8  # beyond this, a loss that still falls is put down to the learning-rate decay


def suggestions(run: Run) -> Iterator[str]:
    nets = [each for each in Run.all_in(run.members) or [run] if each.metrics()[-1]["step"]]
    if members := run.meta().get("members"):  # a mixture may have left a net out
        nets = [each for each in nets if each.folder.name in {e["name"] for e in members}]
    minutes = _length(run).minutes
    # A run that repeats another by its steps has not looked at the clock.
    used = run.meta().get("seconds", 60 * minutes) / 60 / minutes if minutes else 1
    if used < 1 - _TOLERANCE:
        reason = (
            "this text is too short to gain from more epochs, or training reached a limit that "
            "you set"
        )
        reason = reason if nets else "an n-gram model needs no more time"
        yield f"It ended before budget.minutes={minutes:g}: {reason}."
    if used > 1 + _TOLERANCE:
        yield (
            f"It took longer than budget.minutes={minutes:g}. Starting up, reading the text and "
            "scoring its validation split cannot be cut short. Give it more minutes, or less text."
        )
    yield from _changes_from_parent(run, nets)
    if nets and not _has_kept_its_start(run, nets):
        yield from _suggestions_from_curve(run, nets[0], minutes if used >= 1 - _TOLERANCE else 0)


def _has_kept_its_start(run: Run, nets: list[Run]) -> bool:
    if run.meta().get("continuation", {}).get("kept_parent"):
        return True
    return bool(nets) and not any(_best_row(net)["step"] for net in nets)


def _best_row(net: Run) -> dict[str, Any]:
    return min(net.metrics(), key=lambda row: row["val_loss"])


def _changes_from_parent(run: Run, nets: list[Run]) -> Iterator[str]:
    """Say what training did to a model that was trained already."""
    config, rows = run.config(), run.metrics()
    is_pretrained = config["model"].get("_target_") == PRETRAINED_NET
    on_parents_text = run.meta().get("continuation", {}).get("parent_validation")
    is_same_text = on_parents_text and on_parents_text["is_own_validation"]
    losses, text = None, ""
    if is_same_text:
        losses = on_parents_text["before"], on_parents_text["after"]
    elif nets and nets[0] is run and not rows[0]["step"]:  # it was validated before training
        losses = rows[0]["val_loss"], _best_row(run)["val_loss"]
        text = ", on a sample of the text" if rows[0].get("val_capped") else ""
    if losses:
        subject = "Fine-tuning" if is_pretrained else "Further training"
        yield f"{subject} took the validation loss from {losses[0]:.4f} to {losses[1]:.4f}{text}."
        if run.summary()["validation"]["protocol"].get("end_token"):
            yield (
                "Both losses include the end token after each document, so part of the gain is "
                "from learning where to stop. `eval --no-end-token` scores the text alone."
            )
    if _has_kept_its_start(run, nets):
        start = "the pretrained model" if is_pretrained else config.get("init_from") or "its start"
        is_whole = nets[:1] == [run] or run.meta().get("continuation", {}).get("kept_parent")
        kept = "that model" if is_whole else "its nets"
        lower = f"lr_scale={nets[0].config().get('lr_scale', 1) / 4:.2g}" if nets else "more time"
        yield f"No step improved on {start}, so this run keeps {kept}. Try {lower}, or more text."
    if on_parents_text and not is_same_text:
        yield from forgetting.describe(run, on_parents_text)


def _suggestions_from_curve(run: Run, net: Run, minutes: float | None) -> Iterator[str]:
    rows, config, is_member = net.metrics(), net.config(), net is not run
    best, last = _best_row(net), rows[-1]
    subject = "The first net" if is_member else "The net"
    is_falling = len(rows) == 1 or rows[-2]["val_loss"] > last["val_loss"] + _CLEAR_CHANGE
    if 0 < best["step"] <= 0.75 * last["step"] and (
        last["val_loss"] > best["val_loss"] + _CLEAR_CHANGE
    ):
        key = "++model.net.dropout" if is_member else "model.dropout"
        more = min(0.9, config["model"].get("dropout", 0) + 0.2)
        remedy = f"{key}={more:.2g}" if rows[0]["step"] else f"trainer.max_steps={best['step']}"
        yield (
            f"{subject} overfitted after step {best['step']} of {last['step']}. Try {remedy}, or "
            "give it more text."
        )
    elif best == last and is_falling and last["epoch"] < _FEW_EPOCHS:
        longer = _length(net).override_to_double_length(last["epoch"], last["step"])
        longer = f"budget.minutes={2 * minutes:g}" if minutes else longer
        further = f"init_from={shlex.quote(str(run.folder))}"
        yield (
            f"{subject} was still improving. For a better model, train with {longer}, or go on "
            f"from this one with {further}."
        )


def _length(run: Run) -> TrainingLength:
    config = run.config()
    return TrainingLength.of(config.get("budget", {}), config.get("trainer", {}))
