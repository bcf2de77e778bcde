"""Upgrades what a study stored of each arm to format version 3."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from heldout.runs.folder import Run
from heldout.runs.migrations import config
from heldout.support.errors import log
from heldout.support.own_files import OwnFiles
from heldout.support.schema import flatten


def upgrade_study(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a study.yaml. Version 2 tuned one setting, and so had no list of them."""
    return saved | {"tune": [saved["tune"]]} if isinstance(saved.get("tune"), str) else saved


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


def set_aside_results(own: OwnFiles, results: Path) -> None:
    """Move a version 2 study's tables and report away. Nothing says whether they were edited."""
    if own.record.exists() or not results.exists():
        return
    (aside := results.with_name("earlier-results")).mkdir(exist_ok=True)
    names = "table.md", "table.csv", "table.tex", "report.html"
    for file in filter(Path.is_file, map(results.with_name, names)):
        if file.suffix != ".html" or b"<title>heldout report" in file.read_bytes():
            file.rename(aside / file.name)
    log.info("The tables and the report from before are now in %s.", aside)


def implied_places(study_file: Path) -> dict[str, tuple[str, str]]:
    """Return what places.json would hold for a version 2 study, from the paths in its runs."""
    from heldout.runs import moved  # which `compare` starts without

    words, places = re.split(r"""[][\s=,'"]+""", study_file.read_text("utf-8")), {}

    def note(key: str, place: str) -> str:
        endings = [e for e in words if place.endswith(f"/{e.removeprefix('~').lstrip('./')}")]
        if word := max(endings, key=len, default=None):
            places[f"{key}={word}"] = moved.describe(key, place) or (place, "")
        return place

    runs = (Run(each.parent) for each in study_file.parent.glob("**/default/seed-*/config.yaml"))
    for run in {run.folder.parent: run for run in runs}.values():  # one of each arm
        moved.with_paths({"data": moved.data_of(run)}, note)
    return places


def implied_overrides(baseline: Path, arm: Path) -> list[str]:
    """Return the overrides with which new runs in an arm's folder are made as version 2's were."""
    first, own = _released(baseline), _released(arm)
    implied = ["++data.split_version=1"] if first.get("data.split_version") == 1 else []
    implied += ["++data.score_repeats=true"] if first.get("data.score_repeats") else []
    unset = [f"optimizer.{k}" for k in config.NO_GROUPS if own.get(f"optimizer.{k}", 0) is None]
    unset += ["tokenizer.pattern"] if (own or first).get("tokenizer.kind") == "bpe" else []
    return implied + [f"++{key}=null" for key in unset]


def _released(arm: Path) -> dict[str, Any]:
    """Return the dotted settings of one of an arm's runs, if version 2 began that arm."""
    setup, found = arm / "settings.json", sorted(arm.glob("*/seed-*/config.yaml"))
    is_released = found and setup.is_file() and b'"format_version"' not in setup.read_bytes()
    return flatten(Run(found[0].parent).config()) if is_released else {}
