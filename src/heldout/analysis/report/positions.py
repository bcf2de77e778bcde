"""Finds where in its scoring window each token stood."""

import numpy as np
from numpy.typing import NDArray

from heldout.scoring.scores import Scores

_MIN_TOKENS_PER_POINT = 200


def window_positions(scores: Scores) -> NDArray[np.int64] | None:
    """Return each token's position in its window, from 1, if the text was one sliding window."""
    protocol = scores.protocol
    window, stride = protocol.window, protocol.stride
    if not window or not stride or protocol.name != "heldout" or protocol.per:
        return None
    index = np.arange(len(scores.log_probs))
    return np.where(index < window, index, window - stride + (index - window) % stride) + 1


def loss_by_position(scores: Scores) -> tuple[list[float], list[float]]:
    """Return positions and the mean loss at each, in the bins that have enough tokens."""
    positions = window_positions(scores)
    if positions is None:
        return [], []
    bins = (positions - 1) // max(1, (scores.protocol.stride or 1) // 16)
    counts = np.bincount(bins)
    enough = counts >= _MIN_TOKENS_PER_POINT
    x, y = (
        np.bincount(bins, each)[enough] / counts[enough] for each in (positions, -scores.log_probs)
    )
    return x.tolist(), y.tolist()
