"""Picks the passages that the report shows, with a value for each of their tokens."""

import math
from typing import NamedTuple

import numpy as np

from heldout.analysis.comparison.pieces import Pieces
from heldout.scoring.scores import Scores
from heldout.scoring.statistics import Floats
from heldout.scoring.token_text import token_texts
from heldout.support.terminal import printable

_OPENING_BYTES, _PASSAGE_BYTES, _PASSAGES = 700, 120, 6
_EXAMPLE_TOKENS, _EXAMPLE_SEARCH, _EXAMPLE_CONTEXT = 6, 5000, 24


class Passage(NamedTuple):
    """Consecutive tokens of a scored text. One that is left out of the loss has the value 0."""

    offset: int  # in bytes
    mean: float  # of the values, for each token or byte
    pieces: list[tuple[str, float]]  # text, and its surprisal or difference in surprisal


class Passages:
    """The beginning of a text, and those of its passages whose values are highest and lowest."""

    def __init__(self, pieces: Pieces, values: Floats, count: int) -> None:
        def length(byte_count: int) -> int:  # in pieces
            return max(1, byte_count * len(values) // len(pieces.text))

        def passage(start: int, length: int) -> Passage:
            part = slice(start, start + length)
            texts = map(printable, pieces.texts(part))
            return Passage(
                offset=int(pieces.ends[start - 1]) if start else 0,
                mean=float(values[part].sum() / pieces.sizes[part].sum()),
                pieces=list(zip(texts, values[part].tolist(), strict=True)),
            )

        self.opening = passage(int(np.argmax(pieces.sizes > 0)), length(_OPENING_BYTES))
        # By their totals, so that a passage of which little counts is not picked for that little.
        short = length(_PASSAGE_BYTES)
        totals = values[: len(values) // short * short].reshape(-1, short).sum(1)
        self.lowest, self.highest = (
            [
                passage(int(i) * short, short)
                for i in own.argsort(kind="stable")[:count]
                if own[i] < 0
            ]
            for own in (totals, -totals)
        )


class ChangeText(Passages):
    """Passages whose values are a change's surprisal minus the baseline's."""

    def __init__(self, difference: Pieces) -> None:
        super().__init__(difference, difference.values, _PASSAGES // 2)
        # The difference that gets the full colour. A few tokens differ by far more than the rest,
        # and would leave the rest without any.
        sizes = np.abs(difference.values[difference.sizes > 0])
        self.scale = float(f"{np.quantile(sizes, 0.98):.1g}") or 1.0


def by_surprisal(scores: Scores) -> Passages:
    """Return passages whose values are in bits. A character of several tokens has their sum."""
    pieces = Pieces([scores], [scores])
    return Passages(pieces, pieces.sides[0][0] / math.log(2), _PASSAGES)


class WorkedExample(NamedTuple):
    """A few tokens, from which a reader can work out a perplexity by hand."""

    before: str
    tokens: list[str]
    losses: list[float]


def worked_example(scores: Scores) -> WorkedExample | None:
    """Return an early passage that starts a word, and whose loss is near the whole text's."""
    texts = list(token_texts(scores.text, scores.byte_lengths[:_EXAMPLE_SEARCH]))
    log_probs = scores.log_probs[:_EXAMPLE_SEARCH].astype(np.float64).tolist()
    length, typical = min(_EXAMPLE_TOKENS, len(texts)), -scores.loss

    def faults(start: int) -> tuple[bool, bool, bool, float]:
        own = texts[start : start + length]
        is_readable = all(each and each.isprintable() for each in own)
        is_whole_words = all(
            0 < at < len(texts) and (texts[at - 1][-1:] + texts[at][:1]).count(" ") == 1
            for at in (start, start + length)
        )
        distance = abs(sum(log_probs[start : start + length]) / length - typical)
        counts = scores.counted[start : start + length].all()
        return not counts, not is_readable, not (is_whole_words and own[0].strip()), distance

    if not math.isfinite(typical):
        return None
    start = min(range(len(texts) - length + 1), key=faults)
    before = printable("".join(texts[:start])[-_EXAMPLE_CONTEXT:])
    part = slice(start, start + length)
    return WorkedExample(before, [*map(printable, texts[part])], [-e for e in log_probs[part]])
