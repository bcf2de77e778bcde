"""Says which of a corpus's sources, files and subfolders each split is made of."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from heldout.data.texts import Split

_MAX_PARTS = 12


@dataclass(frozen=True)
class Part:
    """A file or subfolder of a corpus, or all of its smaller ones together."""

    name: str
    files: int
    shares: dict[str, float]  # of each split's characters
    files_in: dict[str, int]  # how many of its files give text to each split


def splits_by_source(splits: Mapping[str, Split]) -> dict[str, dict[str, Split]]:
    """Return each named source's own splits, or {} for a single text."""
    return {
        source: {name: e.by_source[source] for name, e in splits.items() if source in e.by_source}
        for source in splits["train"].by_source
    }


def parts_of(splits: Mapping[str, Split]) -> list[Part]:
    """Return the parts of a text that was cut from several files, the largest first."""
    files = splits["train"].files
    if len(files) < 2:
        return []
    lengths = {name: split.file_lengths for name, split in splits.items() if split.files}
    total = sum(lengths.values(), np.zeros(len(files), np.int64))
    depth = len(Path(os.path.commonpath(files)).parts)
    groups: dict[str, list[int]] = {}
    for index, file in enumerate(files):
        groups.setdefault(file.parts[depth] + "/" * (len(file.parts) > depth + 1), []).append(index)
    sizes = {name: int(total[indices].sum()) for name, indices in groups.items()}
    names = sorted(groups, key=lambda name: -sizes[name])
    if len(names) > _MAX_PARTS:
        large = [name for name in names[: _MAX_PARTS - 1] if sizes[name] >= total.sum() / 100]
        rest = "all others" if large else "all files"
        groups[rest] = [index for name in names[len(large) :] for index in groups[name]]
        names = [*large, rest]
    return [
        Part(
            name,
            len(groups[name]),
            {k: float(v[groups[name]].sum() / max(1, v.sum())) for k, v in lengths.items()},
            {k: int(np.count_nonzero(v[groups[name]])) for k, v in lengths.items()},
        )
        for name in names
    ]


def imbalance(splits: Mapping[str, Split]) -> float:
    """Return how differently training and validation draw on the files, from 0 to 1.

    It is the total variation distance between the files' shares of the two splits.
    """
    if len(splits["train"].files) < 2 or not splits["validation"].bytes:
        return 0.0
    train, validation = splits["train"].file_lengths, splits["validation"].file_lengths
    return float(np.abs(train / max(1, train.sum()) - validation / validation.sum()).sum() / 2)
