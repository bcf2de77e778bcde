"""Plans the sliding windows ("spans") that together score each token of a text once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

# [spans, 3]: a span reads the positions start <= i < end and scores first <= i < end.
Spans = NDArray[np.int64]
START, FIRST, END = range(3)


def plan_spans(lengths: Sequence[int], window: int, stride: int) -> Spans:
    """Return the spans for texts of these lengths, packed end to end. No span covers two texts.

    With window 4 and stride 2, seven tokens give (0, 0, 4), (2, 4, 6) and (4, 6, 7).
    """
    sizes = np.asarray(lengths, np.int64)
    counts = np.where(sizes > 0, 1 + -(-np.maximum(0, sizes - window) // stride), 0)
    text = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(len(text)) - (np.cumsum(counts) - counts)[text]) * stride
    first = np.where(start == 0, 0, start + max(0, window - stride))
    end = np.minimum(start + window, sizes[text])
    spans = np.stack([start, first, end], axis=1) + (np.cumsum(sizes) - sizes)[text, None]
    return np.asarray(spans[first < end])


def batch_spans(spans: Spans, batch_tokens: int, batch_size: int | None = None) -> list[Spans]:
    """Group spans of similar length into batches, so that little of a batch is padding."""
    spans = spans[np.argsort(spans[:, START] - spans[:, END], kind="stable")]
    batches, done = [], 0
    while done < len(spans):
        longest = int(spans[done, END] - spans[done, START])
        rows = batch_size or max(1, batch_tokens // longest)
        batches.append(spans[done : done + rows])
        done += rows
    return batches


def scored_count(spans: Spans) -> int:
    """Return the number of tokens that the spans score."""
    return int((spans[:, END] - spans[:, FIRST]).sum())


def thin_spans(spans: Spans, max_tokens: int | None) -> Spans:
    """Return an evenly spaced subset of the spans that scores about `max_tokens` tokens."""
    total = scored_count(spans)
    if max_tokens is None or total <= max_tokens:
        return spans
    keep = max(1, len(spans) * max_tokens // total)
    return spans[np.arange(keep) * len(spans) // keep]
