"""The order of a text's units: deals it at random, and notices when it is alphabetical."""

import marshal
import random
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path

_PILES = 128  # one of them is in memory at a time
_SAMPLES, _SAMPLE_BYTES = 16, 1 << 15
# In prose, plays and code about half of the lines come after the one before in the alphabet.
_SORTED_SHARE, _FEWEST_PAIRS = 0.8, 100


def shuffled(units: Iterable[str], scratch: Path) -> Iterator[str]:
    """In the order of a random number for each, the same in every version of Python."""
    draw = random.Random(1).random
    with ExitStack() as stack:
        piles = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(_PILES)]
        for unit in units:
            ticket = draw()
            marshal.dump((ticket, unit), piles[int(ticket * _PILES)])
        for pile in piles:
            pile.seek(0)
            held = []
            with suppress(EOFError):
                while True:
                    held.append(marshal.load(pile))
            yield from (unit for _, unit in sorted(held))


def sorted_share(path: Path) -> float | None:
    """The share of neighbouring lines in alphabetical order or its reverse, if it is high."""
    rises: list[bool] = []
    size = path.stat().st_size
    with path.open("rb") as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            lines = file.read(_SAMPLE_BYTES).decode(errors="ignore").split("\n")[1:-1]
            # Without their numbers, or numbered verses would count.
            keys = [re.sub(r"[\W\d_]+", "", e).casefold() or e for e in lines if e.strip()]
            rises += [a < b for a, b in pairwise(keys) if a != b]
    if len(rises) < _FEWEST_PAIRS:
        return None
    share = max(sum(rises), len(rises) - sum(rises)) / len(rises)
    return share if share >= _SORTED_SHARE else None
