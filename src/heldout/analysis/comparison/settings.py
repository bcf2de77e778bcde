"""Tells in which settings runs differ."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

from heldout.analysis.comparison.scored_runs import PROTOCOL_SETTINGS, ScoredRun
from heldout.runs.folder import Run


class HasSettings(Protocol):
    @property
    def run(self) -> Run: ...
    @property
    def settings(self) -> dict[str, Any]: ...


def comparable(value: Any) -> str:
    """Return a text that equal values of a setting share, such as 1 and 1.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def differing_keys(a: HasSettings, b: HasSettings) -> set[str]:
    ours, theirs = a.settings, b.settings
    return {key for key in ours | theirs if ours.get(key) != theirs.get(key)}


def varies_with(key: str, named: Sequence[str], a: HasSettings, b: HasSettings) -> bool:
    """Tell whether a difference in `key` between two runs follows from one in the `named` keys."""
    sections = [name.removesuffix("._target_") for name in named]
    if any(key == section or key.startswith(f"{section}.") for section in sections):
        return True
    if key.partition(".")[0] == "code":  # another class brings other code with it
        classes = [k for k in differing_keys(a, b) if k == "model" or k.endswith("_target_")]
        return any(varies_with(each, named, a, b) for each in classes)
    return bool(named) and all(key in chosen_settings(each.run) for each in (a, b))


def chosen_settings(run: Run) -> dict[str, Any]:
    """Return the settings that heldout chose automatically for a run."""
    return dict(run.meta().get("training", {}).get("chosen", {}))


def settings_to_show(runs: Sequence[ScoredRun], always: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Return each run's values of the keys in `always`, and of those in which two runs differ."""
    differing = set(always)
    shows_text = False
    texts = {each.name: each.run.meta()["splits"].get("train") for each in runs}
    for own, other in itertools.permutations(runs, 2):
        keys = {key for key in own.settings if _differs(key, own.settings, other.settings)}
        differing |= keys
        # A file that was edited between two runs differs in no setting.
        if not any(key.startswith("data.") for key in keys):
            shows_text |= len({texts[own.name], texts[other.name]} - {None}) > 1
    return [
        {key: value for key, value in each.settings.items() if key in differing}
        | ({"text.train": texts[each.name][:8]} if shows_text and texts[each.name] else {})
        for each in runs
    ]


def _differs(key: str, own: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether this key is worth showing. That an LSTM lacks a transformer's heads is not."""
    if key in other:
        return comparable(own[key]) != comparable(other[key])
    if key in PROTOCOL_SETTINGS:
        return True
    section = key.partition(".")[0]
    if own[key] is None or section == "code" or "batch_size" not in other:
        return False
    class_key = "model" if section == "model" else f"{section}._target_"
    return key == class_key or own.get(class_key) == other.get(class_key)
