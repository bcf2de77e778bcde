"""Picks the passages that the report shows, with a value for each of their tokens."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from heldout.analysis.report.differences import TextDifference
from heldout.scoring.scores import Scores
from heldout.scoring.statistics import Floats
from heldout.scoring.token_text import token_texts
from heldout.support.terminal import printable

_OPENING_BYTES, _PASSAGE_BYTES, _PASSAGES = 700, 120, 6
_EXAMPLE_TOKENS, _EXAMPLE_SEARCH, _EXAMPLE_CONTEXT = 6, 5000, 24


@dataclass(frozen=True)
class Passage:
    """Consecutive tokens of a scored text. One that is left out of the loss has the value 0."""

    offset: int  # in bytes
    mean: float  # of the values, for each token or byte
    pieces: list[tuple[str, float]]  # text, and its surprisal or difference in surprisal


class ChangeText:
    """Passages whose values are a change's surprisal minus the baseline's."""

    def __init__(self, difference: TextDifference) -> None:
        pieces, text, counted = len(difference.ends), difference.text, difference.sizes > 0
        # The difference that gets the full colour. A few tokens differ by far more than the rest,
        # and would leave the rest without any.
        self.scale = float(f"{np.quantile(np.abs(difference.values[counted]), 0.98):.1g}") or 1.0
        length = _mean_count(pieces, text, _OPENING_BYTES)
        self.opening = _difference_passage(difference, int(np.argmax(counted)), length)
        length = _mean_count(pieces, text, _PASSAGE_BYTES)
        # By their totals, so that a passage of which little counts is not picked for that little.
        totals = _totals(difference.values, length)

        def lowest_below_zero(values: Floats) -> list[Passage]:
            best = [i for i in np.argsort(values, kind="stable")[: _PASSAGES // 2] if values[i] < 0]
            return [_difference_passage(difference, int(i) * length, length) for i in best]

        self.gains, self.losses = lowest_below_zero(totals), lowest_below_zero(-totals)


@dataclass(frozen=True)
class WorkedExample:
    """A few tokens, from which a reader can work out a perplexity by hand."""

    before: str
    tokens: list[tuple[str, float]]  # text, and the probability that the model gave it

    @property
    def losses(self) -> list[float]:
        return [-math.log(probability) for _, probability in self.tokens]

    @property
    def loss(self) -> float:
        return sum(self.losses) / len(self.tokens)

    @property
    def perplexity(self) -> float:
        return math.exp(self.loss)


def opening(scores: Scores) -> Passage:
    """Return the beginning of the text that counts, with surprisal in bits."""
    length = _mean_count(len(scores.log_probs), scores.text, _OPENING_BYTES)
    return _passage(scores, int(np.argmax(scores.counted)), length)


def most_surprising(scores: Scores) -> list[Passage]:
    """Cut the text into short passages, and return those with the highest loss."""
    length = _mean_count(len(scores.log_probs), scores.text, _PASSAGE_BYTES)
    totals = _totals(np.where(scores.counted, scores.log_probs, 0), length)
    worst = np.argsort(totals, kind="stable")[:_PASSAGES]
    return [_passage(scores, int(index) * length, length) for index in worst if totals[index] < 0]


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
    tokens = [(printable(texts[i]), math.exp(log_probs[i])) for i in range(start, start + length)]
    if not all(probability for _, probability in tokens):  # too small for a float
        return None
    return WorkedExample(printable("".join(texts[:start])[-_EXAMPLE_CONTEXT:]), tokens)


def _mean_count(pieces: int, text: bytes, byte_count: int) -> int:
    """Return how many of the text's pieces make about `byte_count` bytes."""
    return max(1, byte_count * pieces // len(text))


def _totals(values: NDArray[np.floating], length: int) -> Floats:
    """Return the sum of each whole stretch of `length` values."""
    count = len(values) // length
    return np.asarray(values[: count * length].reshape(count, length).sum(1, dtype=np.float64))


def _passage(scores: Scores, start: int, length: int) -> Passage:
    offset = int(scores.byte_lengths[:start].sum(dtype=np.int64))
    counted = scores.counted[start : start + length]
    bits = np.where(counted, -scores.log_probs[start : start + length], 0) / math.log(2)
    texts = token_texts(scores.text, scores.byte_lengths[start : start + length], offset)
    pieces, pending_bits = [], 0.0
    for text, surprisal in zip(texts, bits.tolist(), strict=True):
        pending_bits += surprisal  # a character made of several tokens shows their sum
        if text:
            pieces.append((printable(text), pending_bits))
            pending_bits = 0.0
    return Passage(offset, float(bits[counted].mean()), pieces)


def _difference_passage(difference: TextDifference, start: int, length: int) -> Passage:
    part = slice(start, start + length)
    values, texts = difference.values[part], map(printable, difference.texts(part))
    return Passage(
        offset=int(difference.ends[start - 1]) if start else 0,
        mean=float(values.sum() / difference.sizes[part].sum()),
        pieces=list(zip(texts, values.tolist(), strict=True)),
    )
