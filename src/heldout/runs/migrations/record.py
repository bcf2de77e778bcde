"""Upgrades a run's meta.json to format version 3."""

from collections.abc import Mapping
from typing import Any


def upgrade_record(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a `RunRecord`, from the meta.json of any version."""
    if meta["format_version"] >= 3:
        return dict(meta)
    training = dict(meta.get("training", {}))
    if training.get("precision") == "32":
        training["precision"] = "32-true"
    if "members" in training:  # they were listed in the order in which they were named
        training["members"] = "+".join(sorted(training["members"].split("+")))
    return {
        **meta,
        "format_version": 3,
        "training": training,
        "chosen": meta.get("chosen", training.get("chosen", {})),
        "reader": meta.get("reader") or 1,
    }
