"""Chooses the held-out text, so that it stands for new text of the same kind.

Hashes of the content choose it: whole documents where there are enough of them, and otherwise
passages from all through each one. So the order of the text does not matter, copies stay on one
side, and a corpus that gains documents keeps nearly all of the others on their sides.

Stored runs rebuild their splits with this code, so the same text and settings must always give the
same files. Any other rule needs a new `DataSettings.split_version`.
"""

import math
import re
from bisect import bisect_right, insort
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from heldout.data.documents import MARKED_DOCUMENT, document_unit
from heldout.data.reading.files import files_by_split as files_by_split  # one of the two rules
from heldout.data.reading.sources import Source
from heldout.data.settings import DataSettings
from heldout.data.units import WHITE_SPACE, Text, Units, divided
from heldout.support.errors import log, require

_BIN_BITS = 18  # units whose hashes begin with the same bits go to one side
_TOLERANCE = 0.1  # a split may be this much off its size before the bound on its hashes moves
_SHARE_OF_THE_CAP = 0.97  # which leaves room for rounding to whole units
# A document with this share of the text, or this many times the usual size, is of its own kind.
_DOMINANT_SHARE, _OUTSIZE = 0.15, 8
# A document gives at most this many passages. Longer ones gain less from their trained neighbours.
_PASSAGES, _PASSAGE_BYTES, _MIN_PASSAGE_BYTES = 40, 500, 100
_ANCHORS_PER_PASSAGE = 32  # some overlap, and in a repetitive text most are copies
_ANCHOR_BLOCK_BYTES = 1 << 15  # small enough for its hashes to stay in the CPU's cache
_IS_DENSE = bytes(byte not in WHITE_SPACE for byte in range(256))
_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
# Where a passage may begin or end, the best first: paragraph, line, sentence, word and character.
_BOUNDARIES = [rb"\n\s*\n", rb"\n", r"[.!?] |。".encode(), rb" ", rb"(?=[^\x80-\xbf])"]
_MAX_CUT_SHIFT = 10_000
# In prose, plays and code about half of the lines come after the one before in the alphabet.
_SORTED_SHARE, _MIN_LIST_LINES, _SHORT_LINE = 0.8, 100, 32
# Running text with one token on each line has more punctuation than this leaves room for.
_WORDS_SHARE, _WORD = 0.95, re.compile(r"[^\W\d_]([^\W\d_]|['-]){0,29}")
_SAMPLE_BLOCKS, _SAMPLE_BLOCK_BYTES = 16, 1 << 12

Stretch = tuple[int, int, int]  # a start, an end, and the split that takes the bytes between them


def plan(text: Text, source: Source, names: Sequence[str], data: DataSettings) -> Iterable[Units]:
    """Copy the source to `text`. Return its units in their new order, each with one of `names`."""
    unit, is_cut = unit_of(data, len(names)), len(names) > 1
    is_default = not unit and data.split_by == "auto"
    text.copy(
        source,
        MARKED_DOCUMENT if is_default and is_cut and not source.layouts else unit,
        data.separator,
        are_documents=bool(document_unit(data.split_by, data.shuffle)),
    )
    is_ordered = not unit and data.split_by == "contiguous"
    is_list = names[0] == "train" and not (is_ordered or data.shuffle) and _is_list(text)
    if is_list and is_default and not source.layouts:
        log.info("%s is a list, so its lines are taken in random order.", data.label)
        text.copy(source, "line", None, are_documents=False)
    is_shuffled = data.shuffle or is_list or (is_default and is_cut)
    blocks = text.shuffled_units() if is_shuffled else text.units()
    if not is_cut or not text.size:
        return blocks
    require_enough_units(text, unit, len(names))
    if not is_ordered and (assign := _by_content(text, data, may_cut=is_default)):
        return map(assign, blocks)
    # The end is also all that a tiny text can give, or one that only repeats itself.
    ratios = data.ratios if is_ordered else [1 - sum(held := _shares(text, data)), *held]
    length = text.characters(0, text.size)
    cuts = cuts_in(text, 0, length, ratios, int(length * min(ratios) / 10))
    return (divided(units, cuts, range(1, len(ratios))) for units in text.units())


def unit_of(data: DataSettings, splits: int) -> str | None:
    """Return the unit that the settings name, if they name one."""
    is_dealt = splits > 1 and data.split_by in ("line", "sentence")
    return data.split_by if is_dealt else document_unit(data.split_by, data.shuffle)


def require_enough_units(text: Text, unit: str | None, splits: int) -> None:
    require(
        not unit or text.count >= splits,
        f"The text has {text.count} {unit}(s), too few for {splits} splits. Leave data.split_by "
        "out, or say where documents end with data.separator=REGEX.",
    )


def cuts_in(text: Text, start: int, length: int, ratios: Sequence[float], reach: int) -> list[int]:
    """Return the offsets that cut the `length` characters after `start` in these ratios.

    Each cut moves on to a newline, or else a space, if one lies within `reach` characters.
    """
    cuts, position = [], 0
    for share in accumulate(ratios[:-1]):
        last = max(position, int(length * share + 1e-6) - 1)  # the last character before the cut
        count, at = min(reach, _MAX_CUT_SHIFT, length - last), text.offset(start, last)
        ahead = text.read(at, text.offset(at, count)).decode()
        shift = ahead.find("\n") if "\n" in ahead else max(0, ahead.find(" "))
        cuts.append(text.offset(at, min(shift + 1, length - last)))
        position = last + count
    return cuts


def _is_list(text: Text) -> bool:
    """Tell whether the lines are separate items: sorted, or else single words.

    A net that read a sorted list in its order would learn to predict each item from the last.
    """
    lines: list[str] = []
    for start in range(0, text.size, max(_SAMPLE_BLOCK_BYTES, text.size // _SAMPLE_BLOCKS)):
        block = text.read(start, start + _SAMPLE_BLOCK_BYTES).decode(errors="ignore")
        lines += filter(str.strip, block.split("\n")[1:-1])
    ascends = [a < b for a, b in pairwise(map(_sort_key, lines)) if a != b]
    words = sum(bool(_WORD.fullmatch(line)) for line in lines)
    return len(ascends) >= _MIN_LIST_LINES and (
        max(ascends.count(True), ascends.count(False)) >= _SORTED_SHARE * len(ascends)
        or words >= _WORDS_SHARE * len(lines)
    )


def _sort_key(line: str) -> str:
    """Only in a short line do digits count, or numbered verses and logs would be sorted lists."""
    if len(line) < _SHORT_LINE and line.lstrip()[0].isdigit():
        return re.sub(r"\d+", lambda number: number[0].zfill(20), line.lstrip())
    return re.sub(r"[\W\d_]+", "", line).casefold() or line


def _shares(text: Text, data: DataSettings) -> list[float]:
    """Return the share of the text that each held-out split is to have."""
    most = _SHARE_OF_THE_CAP * (data.max_validation_bytes or math.inf) / text.size
    return [min(ratio, most) for ratio in data.ratios[1:]]


def _by_content(text: Text, data: DataSettings, may_cut: bool) -> Callable[[Units], Units] | None:
    """Return what gives a block of units their splits, or None if a split would be empty."""
    shares = _shares(text, data)
    # A larger unit would be most of a held-out split.
    large = min(shares) * text.size / 2
    largest_whole = _largest_whole(text, min(shares), large) if may_cut else math.inf
    sizes, passages = np.zeros(1 << _BIN_BITS), list[Stretch]()  # the bytes in each bin
    for units in text.units():
        is_whole = units["size"] <= largest_whole
        np.add.at(sizes, _bins(units[is_whole]), units["size"][is_whole].astype(float))
        for start, size in units[~is_whole][["start", "size"]].tolist():
            passages += _passages(text, start, start + size, shares)
    most = (data.max_validation_bytes or math.inf) / text.size
    split_of_bin = _deal_bins(sizes, shares, large, most, at_least=int(sizes.sum() == text.size))
    filled = {*split_of_bin[sizes > 0].tolist(), *(split for *_, split in passages)}
    if not filled >= set(range(1, len(shares) + 1)):
        return None
    cuts = [at for start, end, _ in passages for at in (start, end)]
    splits = [each for *_, split in passages for each in (split, 0)]

    def assign(units: Units) -> Units:
        units["split"] = split_of_bin[_bins(units)] * (units["size"] <= largest_whole)
        return divided(units, cuts, splits)

    return assign


def _largest_whole(text: Text, share: float, large: float) -> float:
    """Return the size above which a document gives passages."""
    count = total = squares = 0.0  # of the documents that fit into a held-out split
    for units in text.units():
        small = units["size"][units["size"] <= large].astype(float)
        count, total, squares = count + len(small), total + small.sum(), squares + small @ small
    too_short_to_cut = _MIN_PASSAGE_BYTES / share
    if round(count * share, 6) < 1:
        return too_short_to_cut
    # Those stand for the somewhat larger ones too, which are only trained on, unless they are rare.
    alike = min(_OUTSIZE * squares / total, _DOMINANT_SHARE * text.size)
    return max(large, too_short_to_cut, alike if total > text.size / 4 else 0)


def _bins(units: Units) -> NDArray[np.intp]:
    return np.asarray(units["hash"] >> np.uint64(64 - _BIN_BITS), np.intp)


def _deal_bins(
    sizes: NDArray[np.float64], shares: Sequence[float], large: float, most: float, at_least: int
) -> NDArray[np.uint8]:
    """Return each bin's split. Validation takes the lowest bins, and the test split the highest.

    A split of a tenth takes a tenth of the bins, whatever the text, so no unit changes sides when
    others are added. It takes more or fewer only as far as its size requires. It has `at_least` so
    many bins with text, and at `most` this share of the bytes.
    """
    splits, free = np.zeros(len(sizes), np.uint8), np.flatnonzero(sizes)
    if len(free) <= at_least * len(shares):
        return splits
    # Large bins are passed over, as long as the others leave a choice.
    total, ascending = sizes.sum(), np.sort(sizes[free])
    enough = np.searchsorted(np.cumsum(ascending), 3 * sum(shares) * total)
    free = free[sizes[free] <= max(large, ascending[min(max(enough, len(shares)), len(free) - 1)])]
    for split, share in enumerate(shares, 1):
        taken = np.append(0, np.cumsum(sizes[free])) / total  # by the number of bins
        excess = np.maximum(0, abs(taken - share) - _TOLERANCE * share) + (taken > most)
        excess[:at_least] = excess[len(taken) - at_least * (len(shares) + 1 - split) :] = math.inf
        best = np.flatnonzero(excess == excess.min())
        usual = np.count_nonzero((free if split == 1 else len(sizes) - free) < share * len(sizes))
        count = np.clip(usual, best[0], best[-1])
        splits[free[:count]], free = split, free[count:][::-1]
    return splits


def _passages(text: Text, start: int, end: int, shares: Sequence[float]) -> list[Stretch]:
    """Return a document's held-out passages in their order. They begin near its best anchors."""
    wanted = [share * (end - start) for share in shares]
    counts = [min(_PASSAGES, max(1, round(each / _PASSAGE_BYTES))) for each in wanted]
    anchors = iter(_anchors(text, start, end, _ANCHORS_PER_PASSAGE * sum(counts)))
    taken: list[Stretch] = [(start, start, 0), (end, end, 0)]
    for split, (left, count) in enumerate(zip(wanted, counts, strict=True), 1):
        full_length = left / count
        while left > full_length / 5 and (copies := next(anchors, None)):
            # All copies of a passage are held out, and count as one.
            length = int((left if left < 1.3 * full_length else full_length) / len(copies))
            for anchor in copies if length >= _MIN_PASSAGE_BYTES / 2 else ():
                index = bisect_right(taken, anchor, key=lambda each: each[0])
                low, high = taken[index - 1][1], taken[index][0]  # the room between its neighbours
                if anchor >= low:
                    first = _boundary(text, anchor, length // 2, low, high)
                    last = _boundary(text, first + length, length // 5, first, high)
                    insort(taken, (first, last, split))
                    left -= last - first
    return [each for each in taken if each[1] > each[0]]


def _anchors(text: Text, start: int, end: int, count: int) -> list[list[int]]:
    """Return the offsets of the 32-byte spans with about `count` lowest hashes (a MinHash sample).

    The lowest comes first, and each is listed with its copies.
    """
    bound, found = np.uint64(min(0.5, count / (end - start)) * 2**64), dict[int, set[int]]()
    for at in range(start, end, _ANCHOR_BLOCK_BYTES):
        block = text.read(at, min(end, at + _ANCHOR_BLOCK_BYTES + 256))  # for the spans at its end
        dense = block.translate(None, WHITE_SPACE)
        hashes = np.ndarray(max(0, len(dense) - 7), "<u8", dense, 0, (1,)) * _MULTIPLIERS[0]
        for width, multiplier in zip((8, 16), _MULTIPLIERS[1:], strict=True):
            hashes = hashes[:-width] * multiplier + hashes[width:]
        if len(low := np.flatnonzero(hashes < bound)):
            offsets = np.flatnonzero(np.frombuffer(block.translate(_IS_DENSE), bool))
            for each, offset in zip(hashes[low].tolist(), offsets[low].tolist(), strict=True):
                found.setdefault(each, set()).add(at + offset)
    return [sorted(found[each]) for each in sorted(found)]


def _boundary(text: Text, near: int, reach: int, low: int, high: int) -> int:
    """Return the best place for a cut within `reach` of `near`, and from `low` to `high`."""
    reach = min(reach, _MAX_CUT_SHIFT)
    if near + reach >= high or near - reach <= low:
        return high if high - near < near - low else low
    around = text.read(near - reach, near + reach)
    ends = ([match.end() for match in re.finditer(each, around)] for each in _BOUNDARIES)
    return near - reach + min(next(filter(None, ends)), key=lambda end: abs(end - reach))
