"""Cuts one text into training, validation and test files, losing and sharing nothing.

A split either deals out whole documents, lines or sentences at random, or holds out the tail of
each file. Stored runs rebuild their test split with this code, so the same text and settings must
always give the same files.
"""

import marshal
import random
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from heldout.data.documents import document_unit, marked
from heldout.data.reading import sources
from heldout.data.reading.text import read_characters
from heldout.data.settings import DataSettings
from heldout.support.errors import require
from heldout.support.terminal import metered

SPLIT_NAMES: tuple[str, ...] = ("train", "validation", "test")
_BUCKETS = 128  # only one of these temporary files is in memory at a time
_SHORT_FILE_CHARACTERS = 4_000
_MIN_WHOLE_FILES = 5  # while a split has fewer, the other short files give their tails too
_BLOCK_CHARACTERS = 20_000  # the cap shortens a tail in steps of about this size
_MAX_FILES_ALWAYS_HELD_OUT = 20  # each of so few long files keeps a block, whatever the cap
_MAX_CUT_SHIFT = 10_000

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


class Layout(NamedTuple):
    """What is known of a split's text, in characters."""

    document_ends: MutableSequence[int]
    file_lengths: MutableSequence[int]  # how much came from each file; empty if it was shuffled


def write_splits(
    source: sources.Source, outputs: Sequence[Path], data: DataSettings
) -> list[Layout]:
    """Write one split to each output. A single output takes all of the text, to shuffle it."""
    ratios = data.ratios if len(outputs) > 1 else [1.0]
    max_bytes = data.max_validation_bytes if len(outputs) > 1 else None
    split_by = document_unit(data.split_by, data.shuffle) or data.split_by
    unit = None if split_by in ("auto", "contiguous") else split_by
    tally, scratch = _Tally(), outputs[0].parent
    pieces = tally.read(source, unit, data.separator)
    if data.shuffle:
        pieces = ((each, True) for each in _shuffled(sources.join_units(pieces), scratch))
    # The sizes of the splits depend on the size of the whole, so the text is copied first.
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=scratch) as whole,
        tempfile.TemporaryFile("w+", dir=scratch) as lengths,
    ):
        plan: Iterable[tuple[int, int]]  # (split, characters), in the order of the text
        if unit:
            count = _copy_units(pieces, whole, lengths)
            require(
                count == 0 or count >= len(ratios),
                f"The text has {count} {unit}(s), too few for {len(ratios)} splits. Use "
                "data.split_by=contiguous, or say where documents end with data.separator=REGEX.",
            )
            if max_bytes and sum(tally.sizes) * ratios[1] > max_bytes:
                share = max_bytes / sum(tally.sizes)
                ratios = [1 - share, share]
            lengths.seek(0)
            plan = zip(_assign_splits(count, ratios), map(int, lengths), strict=True)
        else:
            whole.writelines(metered((chunk for chunk, _ in pieces), "Reading", None))
            whole.seek(0)
            characters, sizes, draws = map(np.asarray, (tally.characters, tally.sizes, tally.draws))
            if split_by == "contiguous":  # all files count as one
                characters, sizes, draws = (
                    e.sum(keepdims=True) for e in (characters, sizes, draws)
                )
            plan = list(plan_tails(whole, characters, sizes, draws, ratios, max_bytes))
        whole.seek(0)
        return _deal(whole, plan, outputs, tally, data)


class _Tally:
    """What is learned of a source while it is read: its documents' ends, and each file's size."""

    def __init__(self) -> None:
        self.document_ends, self.characters, self.sizes = array("q"), array("q"), array("q")
        self.draws = array("d")  # a hash of each file's text, as a number in [0, 1)

    def read(
        self, source: sources.Source, unit: str | None, separator: str | None
    ) -> Iterator[sources.MarkedChunk]:
        position, is_one_text = 0, source.is_one_text
        # A Hub data set counts as one file, however it is stored.
        for parts in source.by_file() if isinstance(source, sources.Files) else [source.parts()]:
            file_start, size, digest = position, 0, xxhash.xxh3_64()
            for chunks in parts:
                start = position
                for chunk, ends_unit in marked(chunks, unit, separator, is_one_text):
                    content = chunk.encode()
                    digest.update(content)
                    position, size = position + len(chunk), size + len(content)
                    yield chunk, ends_unit
                if position > start and not is_one_text:
                    self.document_ends.append(position)
            self.characters.append(position - file_start)
            self.sizes.append(size)
            self.draws.append((digest.intdigest() >> 11) / 2**53)


def _deal(
    whole: IO[str],
    plan: Iterable[tuple[int, int]],
    outputs: Sequence[Path],
    tally: _Tally,
    data: DataSettings,
) -> list[Layout]:
    """Copy each stretch of `whole` to the split that the plan gives it."""
    file_ends = array("q", [] if data.shuffle else accumulate(tally.characters))
    layouts = [Layout(array("q"), array("q", [0]) * len(file_ends)) for _ in outputs]
    # A file that is cut short must not run on into the next as one document.
    ends_at_cuts = data.split_by == "auto" and len(file_ends) > 1
    deals_documents = document_unit(data.split_by, data.shuffle) is not None
    start, done, written = 0, 0, [0] * len(outputs)  # `done` counts the ends of documents
    with ExitStack() as stack:
        files = [stack.enter_context(p.open("w", encoding="utf-8", newline="")) for p in outputs]
        for split, length in plan:
            files[split].writelines(read_characters(whole, length))
            (ends, file_lengths), end = layouts[split], start + length
            if not deals_documents:
                first, done = done, bisect_right(tally.document_ends, end, done)
                ends.extend(e - start + written[split] for e in tally.document_ends[first:done])
            written[split] += length
            if deals_documents or (ends_at_cuts and length and written[split] not in ends[-1:]):
                ends.append(written[split])
            while start < end and file_ends:
                index = bisect_right(file_ends, start)
                file_lengths[index] += min(end, file_ends[index]) - start
                start = file_ends[index]
            start = end
    return layouts


def _copy_units(pieces: Iterable[sources.MarkedChunk], whole: IO[str], lengths: IO[str]) -> int:
    """Write the text to `whole` and each unit's length to `lengths`. Return the number of units."""
    count = length = 0
    for piece, ends in pieces:
        length += whole.write(piece)
        if ends:
            lengths.write(f"{length}\n")
            count, length = count + 1, 0
    return count


def _assign_splits(count: int, ratios: Sequence[float]) -> Iterator[int]:
    """Yield a split for each unit, drawn uniformly among the assignments with the exact counts."""
    remaining = [0] + [max(1, round(count * ratio)) for ratio in ratios[1:]]
    while count and sum(remaining) >= count:  # training keeps at least one unit
        remaining[remaining.index(max(remaining))] -= 1
    remaining[0] = count - sum(remaining)
    # Python promises the same random() sequence in every version; NumPy and shuffle() do not.
    draw = random.Random(0).random
    for left in range(count, 0, -1):
        rank, split = int(draw() * left), 0
        while rank >= remaining[split]:
            rank -= remaining[split]
            split += 1
        remaining[split] -= 1
        yield split


def _shuffled(units: Iterable[str], scratch: Path) -> Iterator[str]:
    """Yield the units sorted by a random key, in the same order in every version of Python."""
    random_key = random.Random(1).random
    with ExitStack() as stack:
        buckets = [
            stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(_BUCKETS)
        ]
        for unit in units:
            key = random_key()
            marshal.dump((key, unit), buckets[int(key * _BUCKETS)])
        for bucket in buckets:
            bucket.seek(0)
            keyed = []
            with suppress(EOFError):
                while True:
                    keyed.append(marshal.load(bucket))
            yield from (unit for _, unit in sorted(keyed))


def plan_tails(
    whole: IO[str],
    characters: Integers,
    sizes: Integers,
    draws: Floats,
    ratios: Sequence[float],
    max_bytes: int | None,
) -> Iterator[tuple[int, int]]:
    """Yield (split, characters) for each stretch of `whole`, which holds the files end to end.

    A long file gives its tail, and a short one is held out whole or not at all, by a hash of its
    text. Other files can only shrink what a file gives. So adding files never moves training text
    into a held-out split.

    The arrays hold each file's length in characters and in bytes, and its hash as a number in
    [0, 1). `max_bytes` caps the validation text, and needs exactly two ratios.
    """
    has_text = characters > 0
    characters, sizes, draws = characters[has_text], sizes[has_text], draws[has_text]
    whole_into, has_tail = _draw_short_files(characters, draws, ratios)
    kept = np.ones(len(characters))
    if max_bytes and sizes.sum() * ratios[1] > max_bytes:
        has_tail &= characters >= _SHORT_FILE_CHARACTERS  # the others depend on the rest
        shares = np.where(whole_into > 0, 1.0, has_tail * ratios[1])
        # The draws of whole files all lie below the ratio, so they are spread over [0, 1) again.
        ranks = np.where(whole_into > 0, draws / ratios[1], draws)
        kept = _kept_under_cap(characters, sizes, shares, ranks, max_bytes)
    for index, length in enumerate(map(int, characters)):
        if not (has_tail[index] and kept[index]):
            sum(map(len, read_characters(whole, length)))
            yield int(whole_into[index]) if kept[index] else 0, length
            continue
        tail = ratios[1] * kept[index]
        own = ratios if kept[index] == 1 else (1 - tail, tail)
        # Among several files a cut reaches further, so that short tails begin with a whole line.
        reach = int(length * min(ratios) / (10 if len(characters) == 1 else 2))
        yield from enumerate(_cut(whole, length, own, min(reach, _MAX_CUT_SHIFT)))


def _draw_short_files(
    characters: Integers, draws: Floats, ratios: Sequence[float]
) -> tuple[Integers, NDArray[np.bool_]]:
    """Return the split that takes each file whole (0 for none), and which files give tails."""
    is_short = characters < _SHORT_FILE_CHARACTERS
    drawn = (np.searchsorted(np.cumsum(ratios[1:]), draws, side="right") + 1) % len(ratios)
    whole_into = np.where(is_short, drawn, 0)
    if whole_into.all():  # nothing would be left to train on
        whole_into[:] = 0
    fewest = min(len(np.unique(draws[whole_into == split])) for split in range(1, len(ratios)))
    return whole_into, (whole_into == 0) & (~is_short | (fewest < _MIN_WHOLE_FILES))


def _kept_under_cap(
    characters: Integers, sizes: Integers, shares: Floats, ranks: Floats, max_bytes: int
) -> Floats:
    """Return the fraction of each file's held-out part that fits under the cap.

    Block j of a file's n has the priority (j + rank) / n, and the lowest are kept (a bottom-k
    sample). So files keep equal fractions, up to rounding, and new blocks only displace old ones.
    """
    blocks = np.where(shares > 0, np.maximum(1, characters * shares // _BLOCK_CHARACTERS), 0)
    blocks = blocks.astype(np.int64)
    owner = np.repeat(np.arange(len(blocks)), blocks)
    position = np.arange(len(owner)) - (np.cumsum(blocks) - blocks)[owner]
    priorities = (position + ranks[owner]) / blocks[owner]
    order = np.argsort(priorities)
    totals = np.cumsum(((sizes * shares)[owner] / blocks[owner])[order])
    fitting = max(1, int(np.searchsorted(totals, max_bytes, side="right")))
    kept = np.bincount(owner[priorities <= priorities[order[fitting - 1]]], minlength=len(blocks))
    is_long = characters >= _SHORT_FILE_CHARACTERS
    if is_long.sum() <= _MAX_FILES_ALWAYS_HELD_OUT:
        kept = np.maximum(kept, is_long)
    return np.asarray(kept / np.maximum(1, blocks))


def _cut(whole: IO[str], size: int, ratios: Sequence[float], reach: int) -> list[int]:
    """Read the next `size` characters, and return how many of them go to each split.

    Each cut moves on to a newline, or else a space, if one lies within `reach` characters.
    """
    cuts, position = [0], 0
    for share in accumulate(ratios[:-1]):
        last = max(position, int(size * share + 1e-6) - 1)  # the last character before the cut
        position += sum(map(len, read_characters(whole, last - position)))
        ahead = whole.read(min(reach, size - position))
        position += len(ahead)
        shift = ahead.find("\n") if "\n" in ahead else max(0, ahead.find(" "))
        cuts.append(min(size, last + shift + 1))
    sum(map(len, read_characters(whole, size - position)))
    return [end - start for start, end in pairwise([*cuts, size])]
