"""Steps any `LanguageModel` through a batch of growing texts, for sampling and for searching."""

import copy
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from heldout.scoring.model import CompositeModel, Ids, LanguageModel, LogProbs
from heldout.scoring.scorer import choose_window

_MAX_ROWS, _TOKENS_BACK = 32, 32
_MAX_CACHED_TOKENS = 1 << 13  # over all rows, in a pretrained model's large KV cache


class IncrementalPredictor:
    """Feeds texts of equal length to a model, and keeps its KV cache or recurrent state.

    It moves the window as the scorer does, so that both give the same probabilities. It begins with
    one text, and `select` makes more.
    """

    log_probs: LogProbs  # [rows, vocabulary], of the next token

    def __init__(
        self, model: LanguageModel, window: int | None = None, stride: int | None = None
    ) -> None:
        self.model, self.length = model, 0
        self.state: Any = None
        # A pretrained model is scored in short windows for speed, and must not forget a prompt.
        if window is None and model.starts_every_window is not None:
            window = model.max_window or sys.maxsize
        self._window, self._stride = choose_window(model, window, stride)
        # Each member of a composite model has a predictor of its own.
        self._has_window = not (model.ignores_window or isinstance(model, CompositeModel))
        self._tokens = np.zeros((1, 0), np.int64)  # the window, [rows, time]

    def feed(self, tokens: Ids | Sequence[Sequence[int]]) -> LogProbs:
        """Append tokens [rows, time] to the texts, and return the new `log_probs`."""
        more: Ids = np.asarray(tokens, np.int64)
        self.length += more.shape[1]
        if self._has_window:
            self._tokens = np.concatenate([self._tokens, more], 1)
            if (excess := self._tokens.shape[1] - self._window) > 0:
                more = self._move_window(math.ceil(excess / self._stride) * self._stride)
        self.log_probs, self.state = self.model.next_log_probs(more, self.state)
        return self.log_probs

    def _move_window(self, steps: int) -> Ids:
        """Start the state anew, and return the tokens that it has yet to read."""
        self._tokens = tokens = self._tokens[:, steps:]
        self.state, shared = None, int((tokens != tokens[0]).any(0).argmax())
        if shared:  # what all rows begin with is read only once
            _, state = self.model.next_log_probs(tokens[:1, :shared], None)
            self.state = self.model.select_rows(state, [0] * len(tokens))
        return tokens[:, shared:]

    def select(self, rows: list[int]) -> "IncrementalPredictor":
        """Return an independent predictor of these texts. A row may be named many times."""
        other = copy.copy(self)
        other._tokens, other.log_probs = self._tokens[rows], self.log_probs[rows]
        other.state = self.model.select_rows(self.state, rows)
        return other

    def rows_at_once(self, more_tokens: int) -> int:
        """Return how many continuations of this length to put in one batch."""
        if self.model.starts_every_window is None:
            return _MAX_ROWS
        return max(1, min(_MAX_ROWS, _MAX_CACHED_TOKENS // (self.length + more_tokens)))


class PromptCache:
    """Keeps the model's state after the last prompt, for the next one to go on from.

    It also keeps one from some tokens back, since typing can change or delete the last ones.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._known: list[tuple[list[int], IncrementalPredictor]] = []  # from short to long

    def after(self, ids: list[int]) -> IncrementalPredictor:
        """Return a predictor that has read `ids`. It is kept, so `select` from it to go on."""
        known = [each for each in self._known if each[0] == ids[: len(each[0])]]
        # The first prompt is read whole, since an adaptive model learns from what it reads first.
        back = len(ids) - _TOKENS_BACK if self._known else 0
        for end in back, len(ids):
            if end > (len(known[-1][0]) if known else 0):
                predictor = known[-1][1].select([0]) if known else IncrementalPredictor(self.model)
                predictor.feed([ids[predictor.length : end]])
                known.append((ids[:end], predictor))
        earlier = [each for each in known[:-1] if len(each[0]) <= back] or known[:-1][:1]
        self._known = [*earlier[-1:], known[-1]]
        return known[-1][1]


@contextmanager
def many_steps(model: LanguageModel) -> Iterator[None]:
    """Prepare a model's nets once for many steps, since that takes as long as a small net's step.

    This changes torch's global settings, so none of the caller's own code may run inside it.
    """
    with ExitStack() as stack:
        for each in getattr(model, "models", [model]):
            if hasattr(each, "stepping"):
                stack.enter_context(each.stepping())
        yield
