"""Hashes of what precedes each token, in characters, words and lines.

Every array here has an entry for each input token, which depends on no later input.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heldout.scoring.model import Ids, Mask

Hashes = NDArray[np.uint32]
_Values = NDArray[Any]

_ORDERS = (1, 2, 3, 4, 5, 6, 8, 16)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_INVERSE = np.uint64(pow(int(_MULTIPLIER), -1, 1 << 64))


def context_hashes(inputs: Ids, texts: Sequence[str]) -> Hashes:
    """Return [contexts, inputs]: the contexts of the token that follows each input.

    `texts` holds the text of each token in the vocabulary. Saved counts are looked up by these
    hashes, so a change to any of them needs a new version of the file.
    """
    text = _Text(inputs, texts)
    contexts = (each for kind in (_characters, _words, _lines) for each in kind(text))
    return np.stack([(_hash(*parts) >> np.uint64(32)).astype(np.uint32) for parts in contexts])


class _Text:
    """The input tokens, with the properties that several contexts share."""

    def __init__(self, inputs: Ids, texts: Sequence[str]) -> None:
        self.inputs, self._texts, self.positions = inputs, texts, np.arange(len(inputs))
        self.is_letter, self.is_space = self.map(str.isalpha), self.map(str.isspace)
        self.folded = self.map(lambda t: ord(" " if t.isspace() else t.lower()[:1] or " "))
        self.shape = self.map(lambda t: ord(_shape_of(t)))
        # The word so far in lower case, or outside a word the latest character.
        letters = self.positions - _last_position(~self.is_letter)
        self.word = _Suffixes(self.folded).hashes(np.maximum(letters, 1))

    def map(self, function: Callable[[str], int]) -> _Values:
        values: _Values = np.array([function(each) for each in self._texts])[self.inputs]
        return values


def _characters(text: _Text) -> Iterator[tuple[_Values, ...]]:
    suffixes = _Suffixes(text.inputs)
    for order in _ORDERS:
        yield (suffixes.hashes(order),)
    # These ignore case, and read a run of white space as one space.
    is_kept = ~(text.is_space & _previous(text.is_space))
    folded = _Suffixes(text.folded[is_kept])
    for order in (3, 7):
        yield (folded.hashes(order)[np.cumsum(is_kept) - 1],)
    # These read a run of one class of characters as one, so "Hello, 42" is "Aa, 0".
    is_kept = text.shape != _previous(text.shape)
    shapes = _Suffixes(text.shape[is_kept])
    short, long = (shapes.hashes(order)[np.cumsum(is_kept) - 1] for order in (4, 8))
    yield from [(short,), (long,), (short, text.word)]
    yield (*_latest_followers(suffixes.hashes(2), text.inputs), text.inputs)


def _words(text: _Text) -> Iterator[tuple[_Values, ...]]:
    word, has_ended = text.word, ~text.is_letter & _previous(text.is_letter)
    first, second, third = (_latest(_previous(word), has_ended, back) for back in (1, 2, 3))
    yield from [(word,), (word, first), (word, first, second), (word, second), (word, third)]
    yield word, _latest(text.inputs, ~text.is_letter & ~text.is_space)  # the last punctuation
    yield (*_latest_followers(word, text.inputs), text.inputs)


def _lines(text: _Text) -> Iterator[tuple[_Values, ...]]:
    inputs, is_newline = text.inputs, text.map(lambda t: t == "\n")
    newline = _last_position(is_newline)
    newline_before = newline[np.maximum(newline - 1, 0)]
    column, length_above = text.positions - newline, newline - newline_before
    yield column, text.is_letter, text.is_space
    yield inputs[np.minimum(newline_before + column + 1, newline)], inputs  # the character above
    yield np.clip(column - length_above, -12, 12), column // 8, text.is_letter  # where lines wrap

    # The next indentation follows from the last one, and from how that line began and ended.
    last_visible = _last_position(~text.is_space)
    begins_line = ~text.is_space & (_previous(last_visible) <= newline)
    indents = _hash(column, _latest(column, begins_line), inputs[last_visible])
    yield np.where(last_visible <= newline, indents, _hash(inputs)), _latest(inputs, begins_line)

    is_quote = text.map(lambda t: t in ('"', "'", "`"))
    last_quote = _latest(_hash(inputs, _previous(text.is_space)), is_quote)
    yield _open_bracket(text), last_quote, text.shape


def _open_bracket(text: _Text) -> _Values:
    """Return the innermost bracket that is still open, or 0 if there is none."""
    opens = text.map(lambda t: t in ("(", "[", "{"))
    depth = np.cumsum(opens.astype(np.int64) - text.map(lambda t: t in (")", "]", "}")))
    order = np.argsort(depth, kind="stable")
    opener = np.empty_like(order)
    opener[order] = order[_last_position(opens[order])]
    return np.where(opens[opener] & (depth[opener] == depth), text.inputs[opener], 0)


def _latest_followers(context: _Values, inputs: Ids) -> Iterator[_Values]:
    """Yield the token that followed the same context last time, and then the time before."""
    order = np.argsort(context, kind="stable")
    ordered, followers = context[order], np.roll(inputs, -1)[order]
    for back in (1, 2):
        result = np.empty_like(inputs)
        result[order] = np.where(_previous(ordered, back) == ordered, _previous(followers, back), 0)
        yield result


class _Suffixes:
    """Hashes the last few values up to each position, by a polynomial rolling hash."""

    def __init__(self, values: _Values) -> None:
        powers = np.cumprod(np.full(len(values), _MULTIPLIER))
        self._inverse_powers = np.cumprod(np.full(len(values), _INVERSE))
        self._sums = np.append(np.uint64(0), np.cumsum(_hash(values) * powers))

    def hashes(self, lengths: int | Ids) -> _Values:
        starts = np.maximum(np.arange(1, len(self._sums)) - lengths, 0)
        result: _Values = (self._sums[1:] - self._sums[starts]) * self._inverse_powers[starts]
        return result


def _hash(*parts: _Values) -> _Values:
    result = np.ones(len(parts[0]), np.uint64)
    for part in parts:
        result += part.astype(np.uint64)
        result *= _MULTIPLIER
        result ^= result >> np.uint64(29)
    return result


def _shape_of(text: str) -> str:
    if text.isalpha():
        return "A" if text.isupper() else "a"
    return "0" if text.isdigit() else text[:1] or " "


def _previous(values: _Values, back: int = 1) -> _Values:
    return np.append(np.zeros(back, values.dtype), values)[: len(values)]


def _last_position(mask: Mask) -> Ids:
    """Return the latest position so far at which `mask` is set, or 0 before the first."""
    return np.maximum.accumulate(np.arange(len(mask)) * mask)


def _latest(values: _Values, mask: Mask, back: int = 1) -> _Values:
    """Return the value at the latest position so far where `mask` is set, or at an earlier one."""
    return np.append(np.zeros(back, values.dtype), values[mask])[np.cumsum(mask)]
