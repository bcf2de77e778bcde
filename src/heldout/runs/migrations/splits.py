"""The two rules of `data.split_version=1`, by which runs of format 1 and 2 split their text.

Files were in the order of their names' characters. `auto` held out the tail of each long file, and
documents, lines and sentences were drawn by their place in the text.
"""

import random
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from heldout.data.documents import document_unit
from heldout.data.reading.files import expand_home, file_identity, find_files, named_files
from heldout.data.reading.sources import Source, chunks_of, document_marker
from heldout.data.settings import DataSettings
from heldout.data.splitting import cuts_in, require_enough_units, unit_of
from heldout.data.units import Text, Units, divided

_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(["validation", "valid", "val", "dev"], "validation")
_SHORT_FILE_CHARACTERS = 4_000
_MIN_WHOLE_FILES = 5  # while a split has fewer, the other short files give their tails too
_BLOCK_CHARACTERS = 20_000  # the cap shortens a tail in steps of about this size
_MAX_FILES_ALWAYS_HELD_OUT = 20  # each of so few long files keeps a block, whatever the cap

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


def files_by_split(locations: Mapping[str, str]) -> dict[str, tuple[Path, ...]]:
    """Only the names directly in a folder told of ready-made splits, and only if none was given."""

    def as_then(path: Path) -> list[str]:
        return [unicodedata.normalize("NFC", part) for part in path.parts]

    found = {name: list(find_files(place)) for name, place in locations.items()}
    if len(found) == 1 and (folder := expand_home(locations["train"])).is_dir():
        named: dict[str, list[Path]] = {}
        for file, entry in named_files(locations["train"], _split_of).items():
            if entry and entry.parent == folder:
                named.setdefault(_split_of(entry.name), []).append(file)
        found = named if "train" in named and len(named) > 1 else found
    held_out = {file_identity(each) for name in found.keys() - {"train"} for each in found[name]}
    found["train"] = [each for each in found["train"] if file_identity(each) not in held_out]
    return {name: tuple(sorted(files, key=as_then)) for name, files in found.items()}


def _split_of(name: str) -> str:
    splits = {_SPLITS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else ""


def plan(text: Text, source: Source, names: Sequence[str], data: DataSettings) -> Iterable[Units]:
    unit, ratios = unit_of(data, len(names)), data.ratios if len(names) > 1 else [1.0]
    separator = data.separator
    if unit == "document" and not separator and source.is_one_text:
        marker = document_marker(next(chunks_of(source), "")) or ""
        separator = r"\n(?:[ \t]*\n)+" if "endoftext" in marker else None  # it was no marker yet
    text.copy(source, unit, separator, bool(document_unit(data.split_by, data.shuffle)))
    if not text.size or not (unit or ratios[1:]):
        return text.units()
    cap = data.max_validation_bytes if ratios[1:] else None
    cap = cap if cap and text.size * ratios[1] > cap else None
    if not unit:
        return _tails(text, ratios, cap, is_by_file=data.split_by == "auto")
    require_enough_units(text, unit, len(ratios))
    units = np.concatenate(list(text.units()))
    if data.shuffle:
        draw = random.Random(1).random
        units = units[np.argsort(np.fromiter((draw() for _ in range(len(units))), float))]
    ratios = [1 - cap / text.size, cap / text.size] if cap else ratios
    units["split"] = np.fromiter(_draw_splits(len(units), ratios), np.uint8)
    return np.array_split(units, len(units) // 100_000 + 1)


def _draw_splits(count: int, ratios: Sequence[float]) -> Iterator[int]:
    """Yield a split for each unit, drawn uniformly among the assignments with the exact counts."""
    remaining = [0] + [max(1, round(count * ratio)) for ratio in ratios[1:]]
    while sum(remaining) >= count:  # training keeps at least one unit
        remaining[remaining.index(max(remaining))] -= 1
    remaining[0] = count - sum(remaining)
    draw = random.Random(0).random
    for left in range(count, 0, -1):
        rank, split = int(draw() * left), 0
        while rank >= remaining[split]:
            rank -= remaining[split]
            split += 1
        remaining[split] -= 1
        yield split


def _tails(
    text: Text, ratios: Sequence[float], cap: int | None, is_by_file: bool
) -> Iterator[Units]:
    """A long file gives its tail, and a short one is held out whole or not at all, by its hash."""
    sizes = np.zeros(text.files, np.int64)
    for units in text.units():
        np.add.at(sizes, units["file"] * is_by_file, units["size"])
    sizes = sizes[sizes > 0]
    spans = list(pairwise([0, *np.cumsum(sizes).tolist()]))
    lengths = np.array([text.characters(*span) for span in spans])
    draws = np.array([_draw(text.chunks(*span)) for span in spans])

    is_short = lengths < _SHORT_FILE_CHARACTERS
    drawn = (np.searchsorted(np.cumsum(ratios[1:]), draws, side="right") + 1) % len(ratios)
    whole_into = drawn * is_short * (not (drawn * is_short).all())  # something must train
    fewest = min(len(np.unique(draws[whole_into == split])) for split in range(1, len(ratios)))
    has_tail = (whole_into == 0) & (~is_short | (fewest < _MIN_WHOLE_FILES and not cap))
    kept = np.ones(len(sizes))
    if cap:
        shares = np.where(whole_into > 0, 1.0, has_tail * ratios[1])
        ranks = np.where(whole_into > 0, draws / ratios[1], draws)
        kept = _kept_under_cap(lengths, sizes, shares, ranks, cap)

    cuts, splits = [], []
    for index, ((start, _), length) in enumerate(zip(spans, lengths.tolist(), strict=True)):
        cuts.append(start)
        splits.append(whole_into[index] if kept[index] else 0)
        if has_tail[index] and kept[index]:
            tail = ratios[1] * kept[index]
            reach = int(length * min(ratios) / (10 if len(spans) == 1 else 2))
            own = ratios if kept[index] == 1 else (1 - tail, tail)
            cuts += cuts_in(text, start, length, own, reach)
            splits += range(1, len(own))
    for units in text.units():
        pieces = divided(units, cuts, splits)
        if is_by_file and text.files > 1:  # each part of a file was a document
            pieces["ends_document"] = True
        yield pieces


def _draw(chunks: Iterable[bytes]) -> float:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return (digest.intdigest() >> 11) / 2**53


def _kept_under_cap(
    lengths: Integers, sizes: Integers, shares: Floats, ranks: Floats, cap: int
) -> Floats:
    """Return the fraction of each file's held-out part that fits under the cap.

    Block j of a file's n has the priority (j + rank) / n, and the lowest are kept.
    """
    blocks = np.where(shares > 0, np.maximum(1, lengths * shares // _BLOCK_CHARACTERS), 0)
    blocks = blocks.astype(np.int64)
    owner = np.repeat(np.arange(len(blocks)), blocks)
    position = np.arange(len(owner)) - (np.cumsum(blocks) - blocks)[owner]
    priorities = (position + ranks[owner]) / blocks[owner]
    order = np.argsort(priorities)
    totals = np.cumsum(((sizes * shares)[owner] / blocks[owner])[order])
    fitting = max(1, int(np.searchsorted(totals, cap, side="right")))
    kept = np.bincount(owner[priorities <= priorities[order[fitting - 1]]], minlength=len(blocks))
    is_long = lengths >= _SHORT_FILE_CHARACTERS
    if is_long.sum() <= _MAX_FILES_ALWAYS_HELD_OUT:
        kept = np.maximum(kept, is_long)
    return np.asarray(kept / np.maximum(1, blocks))
