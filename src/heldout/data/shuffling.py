"""Shuffles lines or documents on disk, and detects a sorted text, which needs shuffling."""

import marshal
import random
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

_BUCKETS = 128  # only one of these temporary files is in memory at a time
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 15
# In prose, plays and code about half of the lines come after the one before in the alphabet.
_MIN_SORTED_SHARE, _MIN_PAIRS = 0.8, 100


def shuffled(units: Iterable[str], scratch: Path) -> Iterator[str]:
    """Yields the units sorted by a random key, in the same order in every version of Python."""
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


def sorted_share(path: Path) -> float | None:
    """Returns the share of adjacent lines in alphabetical or reverse order, or None if low."""
    ascending: list[bool] = []
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            lines = file.read(_SAMPLE_BYTES).decode(errors="ignore").split("\n")[1:-1]
            # Digits are left out, or numbered verses would count as sorted.
            keys = [re.sub(r"[\W\d_]+", "", e).casefold() or e for e in lines if e.strip()]
            ascending += [a < b for a, b in pairwise(keys) if a != b]
    if len(ascending) < _MIN_PAIRS:
        return None
    share = max(sum(ascending), len(ascending) - sum(ascending)) / len(ascending)
    return share if share >= _MIN_SORTED_SHARE else None
