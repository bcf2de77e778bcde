"""`score --per word --trailing-space`: charges the end of a word to that word.

Most tokenizers put a space at the start of a token. The product of a word's token probabilities
then leaves open whether the word ends there, and the next word pays for that. Oh and Schuler
(arXiv 2406.10851) correct it, with B the set of tokens that begin with white space:

    P(word | context) * P(B | context, word) / P(B | context)
"""

import re
from collections.abc import Sequence

import numpy as np

from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.models.sampling import IncrementalPredictor
from heldout.scoring.items import ScoredItem
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, choose_window, require_no_nan
from heldout.scoring.token_text import vocabulary_texts
from heldout.support.errors import require


class TrailingSpace:
    """Moves the probability that a word ends from the next token to the word's last token."""

    def __init__(self, model: LanguageModel, window: Window, stride: int | None) -> None:
        require(
            not isinstance(model, AdaptiveModel),
            "--trailing-space needs the whole distribution after every word, and scoring with "
            "--adapt computes only each token's own probability. Leave one of them out.",
        )
        self._model, self._window, self._stride = model, window, stride
        texts, end_ids = vocabulary_texts(model), list(model.tokenizer.end_ids)
        # Both are [vocabulary]. The end of the text ends a word too.
        self._is_boundary = np.array([text[:1].isspace() for text in texts])
        self._ends_in_space = np.array([text[-1:].isspace() for text in texts])
        self._is_boundary[end_ids] = self._ends_in_space[end_ids] = True

    def apply(self, items: Sequence[ScoredItem]) -> list[ScoredItem]:
        """Return the items with corrected `log_probs`, for their `word_rows`."""
        if self._is_boundary.all():  # every token is a whole word
            return list(items)
        longest = 1 + max((len(item.ids) for item in items), default=0)
        window, stride = choose_window(self._model, self._window, self._stride, longest)
        return [self._corrected(item, self._new_predictor(window, stride)) for item in items]

    def _new_predictor(self, window: int, stride: int) -> IncrementalPredictor:
        """Return a predictor that sees the same context at each position as the scorer did."""
        if not isinstance(self._model, MixtureModel):
            return IncrementalPredictor(self._model, window, stride)
        predictor = IncrementalPredictor(self._model)
        members = zip(self._model.models, self._model.windows(window, stride), strict=True)
        predictor.state = [IncrementalPredictor(member, *spans) for member, spans in members]
        return predictor

    def _corrected(self, item: ScoredItem, predictor: IncrementalPredictor) -> ScoredItem:
        self._require_boundary_tokens(item.prefix[-1:] + item.text)
        ids, first = item.ids, item.first_scored
        inputs = [item.tokenizer.start_id, *ids.tolist()]
        # [tokens]: whether a word ends with this token, and the next token pays for that.
        ends_word = ~self._ends_in_space[ids] & np.append(self._is_boundary[ids[1:]], True)
        log_probs = np.concatenate([np.zeros(first), item.log_probs, [0.0]])  # [tokens + 1]
        for last in np.flatnonzero(ends_word).tolist():
            if last + 1 < first:
                continue
            distribution = require_no_nan(predictor.feed(inputs[len(predictor.tokens) : last + 2]))
            boundary = np.logaddexp.reduce(distribution[self._is_boundary], dtype=np.float64)
            log_probs[last] += boundary
            if boundary > -np.inf:  # otherwise the next token has probability zero, and keeps it
                log_probs[last + 1] -= boundary
        # Rounding can leave a token that is nearly certain a little above probability one.
        return item._replace(log_probs=np.minimum(0.0, log_probs[first:-1]))

    def _require_boundary_tokens(self, text: str) -> None:
        for space in set(re.findall(r"\S(\s)", text)):
            require(
                self._is_boundary[self._model.tokenizer.encode(space)].all(),
                f"This model has no token that begins with the white space {space!r}, so "
                "--trailing-space cannot count it with the previous word. Replace it with a space.",
            )
