"""Upgrades the settings.json of a study's arm to format version 3."""

from collections.abc import Collection, Mapping
from typing import Any

from heldout.runs.migrations import config


def upgrade_settings(
    saved: Mapping[str, Any], asked: Mapping[str, Any], typed_keys: Collection[str]
) -> dict[str, Any]:
    """Return the dotted settings that an arm was started with, from a file of any version.

    Version 2 wrote a default number where heldout was free to choose. That is so of each key that
    is `auto` in `asked`, the arm's settings today, unless it was among the study's `typed_keys`.
    """
    if "format_version" in saved:
        return dict(saved)
    automatic = {key for key, value in asked.items() if value == "auto"} - set(typed_keys)
    return config.upgrade_settings(saved) | dict.fromkeys(automatic, "auto") | {"format_version": 3}
