"""Gives each row of a comparison the name and the colour that it keeps throughout the report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

from heldout.analysis.comparison.differences import NATS_PER_TOKEN
from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.ranking import Comparison
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.analysis.formatting import settings_text

# These are hashes or hold one. They stand only in the folded part of the page.
_HASHES = ("code", "members", "start", "text", "resumed")
_MAX_LABEL = 48
RUNNING = " (running)"  # ends the label of a job that is still training


@dataclass(frozen=True)
class Row:
    """One model of a comparison, with all of its seeds."""

    label: str
    style: int  # picks its colour and marker
    group: SeedGroup
    result: Mapping[str, Any]  # as in `compare --json`
    difference: Mapping[str, Any] | None  # None for the row that the others are compared with

    @property
    def details(self) -> str:
        """What its label leaves out: the name that notes call it by, its seeds and its settings."""
        name, settings = self.result["name"], without_hashes(self.result["settings"])
        if settings.get("model") == self.label:
            del settings["model"]
        typed = (settings_text({key: value}) for key, value in settings.items())
        parts = [
            name if name not in self.label else "",
            f"{len(self.group)} seeds" if len(self.group) > 1 else "",
            " ".join(each for each in typed if f" {each} " not in f" {self.label} "),
        ]
        return ", ".join(filter(None, parts))

    @property
    def progress(self) -> str:
        """How far its job is, if that is still running."""
        progress = self.group[0].progress
        total = f" of {progress.steps:,}" if progress and progress.steps else ""
        return f"step {progress.step:,}{total}" if progress else ""


@dataclass(frozen=True)
class Section:
    """One comparison of the report."""

    comparison: Comparison
    rows: list[Row]  # best first

    @property
    def condition(self) -> str:
        """The values of --by that its runs share, as in "model.width=96"."""
        return settings_text(self.comparison.by)

    @property
    def unit(self) -> str:
        return str(self.comparison.result["unit"])

    @property
    def axis(self) -> tuple[str, ...]:
        """A value that two comparisons share if their losses can be set side by side."""
        protocol = self.rows[0].group[0].scores.protocol
        tokenizer = protocol.tokenizer_sha256 if self.unit == NATS_PER_TOKEN else ""
        return protocol.text_sha256, self.unit, tokenizer

    @property
    def reference(self) -> Row:
        """The baseline, or without one the best row."""
        return self.rows[self.comparison.reference]

    @property
    def others(self) -> list[Row]:
        return [row for row in self.rows if row is not self.reference]

    @property
    def has_baseline(self) -> bool:
        return self.comparison.baseline is not None


def sections_of(comparisons: Sequence[Comparison], options: CompareOptions) -> list[Section]:
    styles: dict[str, int] = {}
    sections = []
    for comparison in comparisons:
        labels = _labels(comparison, options)
        for label in [labels[comparison.reference], *labels]:
            styles.setdefault(label, len(styles))
        columns = labels, comparison.groups, comparison.result["runs"], comparison.differences
        rows = [
            Row(label, styles[label], group, result, difference)
            for label, group, result, difference in zip(*columns, strict=True)
        ]
        sections.append(Section(comparison, rows))
    return sections


def without_hashes(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in settings.items()
        if key.partition(".")[0] not in _HASHES and key != "model.config"
    }


def _labels(comparison: Comparison, options: CompareOptions) -> list[str]:
    """Name each row by its arm, else by its settings if its folder says little, else by that."""
    folders = _shortened([group[0].name for group in comparison.groups])
    labels = []
    for index, (group, row) in enumerate(
        zip(comparison.groups, comparison.result["runs"], strict=True)
    ):
        settings = without_hashes(row["settings"])
        text = settings_text({k: v for k, v in settings.items() if k not in options.best_of})
        text = text or "baseline" * (index == comparison.baseline)
        is_from_sweep = len(group) > 1 or group[0].run.folder.name.isdigit()
        is_apt = is_from_sweep and 0 < len(text) <= _MAX_LABEL
        label = group[0].arm or (text if is_apt else folders[index])
        labels.append(label + RUNNING * group[0].is_running)
    counts = Counter(labels)
    return [
        label if counts[label] == 1 or label == folder else f"{label} ({folder})"
        for label, folder in zip(labels, folders, strict=True)
    ]


def _shortened(folders: list[str]) -> list[str]:
    """Leave out the start that the paths share, if they are too long for a legend."""
    if max(map(len, folders)) <= _MAX_LABEL * 2 // 3:
        return folders
    paths = [Path(folder).parts for folder in folders]
    # A sweep's job keeps the sweep's name, since its own is only a number.
    parents = [each[: -2 if "".join(each[-1:]).isdigit() else -1] for each in paths]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*parents, strict=False))))
    return [str(Path(*each[shared:])) for each in paths]
