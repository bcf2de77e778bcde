"""Decides what each file of a corpus gives to the held-out splits, under data.split_by=auto.

A long file gives its tail, and a short one is held out whole or not at all, by a hash of its text.
Other files can only shrink what a file gives. So adding files never moves training text into a
held-out split.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import IO

import numpy as np
from numpy.typing import NDArray

from heldout.data.files.text import read_characters

_SHORT_FILE_CHARACTERS = 4_000
_MIN_WHOLE_FILES = 5  # while a split has fewer, the other short files give their tails too
_BLOCK_CHARACTERS = 20_000  # the cap shortens a tail in steps of about this size
_MAX_FILES_ALWAYS_HELD_OUT = 20  # each of so few long files keeps a block, whatever the cap
_MAX_CUT_SHIFT = 10_000

Integers = NDArray[np.int64]
Floats = NDArray[np.float64]


def plan_tails(
    whole: IO[str],
    characters: Integers,
    sizes: Integers,
    draws: Floats,
    ratios: Sequence[float],
    max_bytes: int | None,
) -> Iterator[tuple[int, int]]:
    """Yield (split, characters) for each stretch of `whole`, which holds the files end to end.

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
