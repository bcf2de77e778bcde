"""Picks passages from scored text, with each token's surprisal."""

import math
from dataclasses import dataclass

import numpy as np

from heldout.scoring.scores import Scores
from heldout.scoring.token_text import token_texts
from heldout.support.terminal import printable

_OPENING_BYTES, _PASSAGE_BYTES, _PASSAGES = 700, 120, 5


@dataclass(frozen=True)
class Passage:
    """Consecutive tokens of a scored text."""

    offset: int  # in bytes
    bits_per_token: float
    pieces: list[tuple[str, float]]  # text, and its surprisal in bits


def opening(scores: Scores) -> Passage:
    """Return the beginning of the text."""
    return _passage(scores, 0, _mean_token_count(scores, _OPENING_BYTES))


def most_surprising(scores: Scores) -> list[Passage]:
    """Cut the text into short passages, and return those with the highest loss."""
    length = _mean_token_count(scores, _PASSAGE_BYTES)
    count = len(scores.log_probs) // length
    totals = scores.log_probs[: count * length].reshape(count, length).sum(1)
    worst = np.argsort(totals, kind="stable")[:_PASSAGES]
    return [_passage(scores, int(index) * length, length) for index in worst]


def _mean_token_count(scores: Scores, byte_count: int) -> int:
    return max(1, byte_count * len(scores.log_probs) // len(scores.text))


def _passage(scores: Scores, start: int, length: int) -> Passage:
    offset = int(scores.byte_lengths[:start].sum(dtype=np.int64))
    bits = -scores.log_probs[start : start + length] / math.log(2)
    texts = token_texts(scores.text, scores.byte_lengths[start : start + length], offset)
    pieces, pending_bits = [], 0.0
    for text, surprisal in zip(texts, bits.tolist(), strict=True):
        pending_bits += surprisal  # a character made of several tokens shows their sum
        if text:
            pieces.append((printable(text), pending_bits))
            pending_bits = 0.0
    return Passage(offset, float(bits.mean()), pieces)
