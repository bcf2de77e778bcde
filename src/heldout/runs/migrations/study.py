"""Upgrades what a study stored of each arm to format version 3."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from heldout.runs.folder import Run
from heldout.runs.migrations import config


def upgrade_setup(
    saved: Mapping[str, Any], asked: Mapping[str, Any], typed_keys: Collection[str]
) -> dict[str, Any]:
    """Return the fields of an arm's settings.json. Version 2 had only its dotted settings.

    It wrote a default number where heldout was free to choose. That is so of each key that is
    `auto` in `asked`, the arm's settings today, unless it was among the study's `typed_keys`.
    """
    if "format_version" in saved:
        return dict(saved)
    automatic = {key for key, value in asked.items() if value == "auto"} - set(typed_keys)
    return config.upgrade_settings(saved) | dict.fromkeys(automatic, "auto")


def implied_overrides(setup_file: Path, runs: list[Run]) -> list[str]:
    """Return the overrides with which new runs split and score a text as an arm's `runs` did."""
    runs = [each for each in runs if each.has_config]
    if not (runs and setup_file.is_file()) or b'"format_version"' in setup_file.read_bytes():
        return []
    data = runs[0].config()["data"]
    version = ["++data.split_version=1"] if data.get("split_version") == 1 else []
    return version + (["++data.score_repeats=true"] if data["score_repeats"] else [])
