"""Makes `init_from` split a text as its parent did, so that it is not validated on trained text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heldout.data.settings import DataSettings
from heldout.runs.folder import Run
from heldout.runs.record import upgraded
from heldout.support import schema
from heldout.support.errors import log

_DEFAULTS = {"split": None, "split_by": "auto", "separator": None, "shuffle": False}


def with_split_of(parent: Run, config: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Return `config` with the parent's way of splitting, for each text that the two share."""
    earlier = schema.build(DataSettings, upgraded(parent.config())["data"], "data.")
    data = schema.build(DataSettings, config["data"], "data.")
    candidates = list(earlier.named_sources().values()) or [earlier]

    def inherited(text: DataSettings, stated: Mapping[str, Any]) -> dict[str, Any]:
        same = next((each for each in [earlier, *candidates] if _is_same_text(each, text)), text)
        keys = {
            key: getattr(same, key)
            for key, default in _DEFAULTS.items()
            if getattr(text, key) == default != getattr(same, key)
            and f"data.{key}" not in typed
            and key not in stated
        }
        if keys.get("split_by", text.split_by) != "document":
            keys.pop("separator", None)
        if keys and all(
            keys.get(key, getattr(text, key)) == getattr(same, key) for key in _DEFAULTS
        ):
            log.info("%s is split as it was for %s.", text.label, parent.folder)
        return keys

    sources = data.named_sources()
    if not sources or (not data.sources and _is_same_text(earlier, data)):
        return config | {"data": config["data"] | inherited(data, {})}
    stated = data.sources or {name: {"path": each.path} for name, each in sources.items()}
    added = {name: inherited(each, stated[name]) for name, each in sources.items()}
    if not any(added.values()):
        return config
    # The paths of a list have no settings of their own, so they become named sources.
    named = {name: stated[name] | added[name] for name in stated}
    return config | {"data": config["data"] | {"path": None, "sources": named}}


def _is_same_text(earlier: DataSettings, now: DataSettings) -> bool:
    """Tell whether both name the same places. A place that is gone may have been moved."""
    if earlier.sources or not earlier.locations or len(earlier.locations) != len(now.locations):
        return False
    return earlier.configuration == now.configuration and all(
        old.resolve() == new.expanduser().resolve() or (old.name == new.name and not old.exists())
        for old, new in zip(map(Path, earlier.locations), map(Path, now.locations), strict=True)
    )
