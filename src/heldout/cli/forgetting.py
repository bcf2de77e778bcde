"""Says when a continued run has forgotten its parent's text, and how to keep that as a source."""

import dataclasses
import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from heldout.data.settings import TOKENIZING_KEYS, DataSettings
from heldout.runs.folder import Run
from heldout.training.parent import parent_run

_CLEAR_RISE = 0.02  # nats per token


def describe(run: Run, losses: Mapping[str, Any]) -> Iterator[str]:
    """Yield a warning and its remedy, if the loss on the parent's validation text has risen."""
    if losses["after"] < losses["before"] + _CLEAR_RISE:
        return
    yield (
        f"The model has forgotten some of {losses['data']}: the loss on its parent's validation "
        f"text rose from {losses['before']:.4f} to {losses['after']:.4f}."
    )
    if (parent := parent_run(run.config()["init_from"])) is None:
        return
    # A run records how its text was split. The same text is split that way again by default.
    typed = {key.rpartition(".")[2] for key in run.meta().get("kept", ())}
    sources = _sources_of(run, "new", left_out={"split", "split_by"} - typed)
    old = _sources_of(parent, "old", left_out=set())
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


def _sources_of(run: Run, name: str, left_out: set[str]) -> dict[str, dict[str, Any]]:
    """Return the keys that read and split a run's text as it did, by the name of each source."""
    data = DataSettings(**run.config()["data"])
    defaults = {each.name: each.default for each in dataclasses.fields(DataSettings)}
    return {
        "_".join(each.replace(".", " ").split()): {
            key: value
            for key, value in vars(source).items()
            if value != defaults[key] and key not in ("sources", *TOKENIZING_KEYS, *left_out)
        }
        for each, source in (data.named_sources() or {name: data}).items()
    }


def _place(keys: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(keys.get(key) for key in ("name", "path", "dataset", "configuration"))


def _as_override(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
