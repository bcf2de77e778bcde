"""Suggests what to change next, from a finished run's curve, its time and what it forgot."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from heldout.data.settings import TOKENIZING_KEYS, DataSettings
from heldout.parent import is_fine_tuning, parent_run
from heldout.runs.folder import Run
from heldout.runs.record import ParentValidation

_CLEAR_CHANGE = 0.01  # nats per token
_CLEAR_RISE = 0.02  # nats per token, on the parent's text
_TOLERANCE = 0.15  # of budget.minutes
_FEW_EPOCHS = 8  # beyond this, a loss that still falls is put down to the learning-rate decay


def suggestions(run: Run) -> Iterator[str]:
    nets = [each for each in Run.all_in(run.members) or [run] if each.metrics()[-1]["step"]]
    record, config = run.record, run.config()
    minutes = config["budget"]["minutes"]
    if record.members:  # a mixture may have left a net out
        nets = [each for each in nets if each.folder.name in {e.name for e in record.members}]
    # A run that repeats another by its steps has not looked at the clock.
    used = record.seconds / 60 / minutes if minutes and record.seconds is not None else 1
    if used < 1 - _TOLERANCE:
        reason = "this text is too short to gain from more epochs, or training reached your limit"
        reason = reason if nets else "an n-gram model needs no more time"
        yield f"It ended before budget.minutes={minutes:g}: {reason}."
    if used > 1 + _TOLERANCE:
        yield (
            f"It took longer than budget.minutes={minutes:g}. Starting up, reading the text and "
            "scoring its validation split cannot be cut short. Give it more minutes, or less text."
        )
    kept_parent = bool(record.continuation and record.continuation.kept_parent)
    if kept_parent or (nets and not any(_best_row(each)["step"] for each in nets)):
        start = "the pretrained model" if is_fine_tuning(config) else config.get("init_from")
        what = "that model" if kept_parent or nets[:1] == [run] else "its nets"
        lower = f"lr_scale={nets[0].config()['lr_scale'] / 4:.2g}" if nets else "more time"
        yield (
            f"No step improved on {start or 'its start'}, so this run keeps {what}. Try {lower}, "
            "or more text."
        )
    else:
        yield from _gain_over_parent(run, nets)
        if nets:
            yield from _suggestions_from_curve(
                run, nets[0], minutes if used >= 1 - _TOLERANCE else 0
            )
    if record.continuation and (losses := record.continuation.parent_validation):
        yield from _forgetting(run, losses)


def _best_row(net: Run) -> dict[str, Any]:
    return min(net.metrics(), key=lambda row: row["val_loss"])


def _gain_over_parent(run: Run, nets: list[Run]) -> Iterator[str]:
    """Say what training did to a model that was trained already."""
    rows = run.metrics()
    on_parents_text = (kept := run.record.continuation) and kept.parent_validation
    losses, text = None, ""
    if on_parents_text and on_parents_text.is_own_validation:
        losses = on_parents_text.before, on_parents_text.after
    elif nets and nets[0] is run and not rows[0]["step"]:  # it was validated before training
        losses = rows[0]["val_loss"], _best_row(run)["val_loss"]
        text = ", on a sample of the text" if rows[0].get("val_capped") else ""
    if losses:
        subject = "Fine-tuning" if is_fine_tuning(run.config()) else "Further training"
        yield f"{subject} took the validation loss from {losses[0]:.4f} to {losses[1]:.4f}{text}."
        if run.summary()["validation"]["protocol"].get("end_token"):
            yield (
                "Both losses include the end token after each document, so part of the gain is "
                "from learning where to stop. `eval --no-end-token` scores the text alone."
            )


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
        can_drop = rows[0]["step"] and "dropout" in config["model"]
        remedy = f"{key}={more:.2g}" if can_drop else f"trainer.max_steps={best['step']}"
        yield (
            f"{subject} overfitted after step {best['step']} of {last['step']}. Try {remedy}, or "
            "give it more text."
        )
    elif best == last and is_falling and last["epoch"] < _FEW_EPOCHS:
        longer = f"trainer.max_steps={2 * last['step']}"
        longer = f"budget.minutes={2 * minutes:g}" if minutes else longer
        further = f"init_from={shlex.quote(str(run.folder))}"
        yield (
            f"{subject} was still improving. For a better model, train with {longer}, or go on "
            f"from this one with {further}."
        )


def _forgetting(run: Run, losses: ParentValidation) -> Iterator[str]:
    """Yield a warning and its remedy, if the loss on the parent's validation text has risen."""
    if losses.is_own_validation or losses.after < losses.before + _CLEAR_RISE:
        return
    yield (
        f"The model has forgotten some of {losses.data}: the loss on its parent's validation "
        f"text rose from {losses.before:.4f} to {losses.after:.4f}."
    )
    if (parent := parent_run(run.config()["init_from"])) is None:
        return
    sources, old = _sources_of(run, "new"), _sources_of(parent, "old")
    places = [_place(keys) for keys in sources.values()]
    missing = {name: keys for name, keys in old.items() if _place(keys) not in places}
    if not missing:
        yield (
            "To forget less, keep the old text as a source of its own, and give it a larger share "
            "of training with +data.sources.NAME.weight=W."
        )
        return
    for name, keys in missing.items():
        while name in sources:
            name = f"old_{name}"
        sources[name] = keys
    overrides = [
        f"+data.sources.{name}.{key}={_as_override(value)}"
        for name, keys in sources.items()
        for key, value in keys.items()
    ]
    command = shlex.join([f"init_from={parent.folder}", *overrides])
    yield (
        f"To forget less, keep the old text as a source. Train with:\n  {command}\n"
        "Each source then counts by its size, unless you add +data.sources.NAME.weight=W."
    )


def _sources_of(run: Run, name: str) -> dict[str, dict[str, Any]]:
    """Return the keys that read and split a run's text as it did, by the name of each source."""
    data, sources = DataSettings(**run.config()["data"]), {}
    for number, (own, source) in enumerate((data.named_sources() or {name: data}).items(), 1):
        # A source may be named after a file, such as a(1).txt, which Hydra cannot parse as a key.
        key = own if re.fullmatch(r"(?a)[A-Za-z_][\w-]*", own) else f"{name}_text_{number}"
        whole = {"sources", "score_repeats", *TOKENIZING_KEYS}
        sources[key] = source.model_dump(exclude_defaults=True, exclude=whole)
    return sources


def _place(keys: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(keys.get(key) for key in ("name", "path", "dataset", "configuration"))


def _as_override(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
