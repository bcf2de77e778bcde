"""The interfaces through which scoring and sampling use any kind of model."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import Tokenizer

Ids = NDArray[np.integer]
Mask = NDArray[np.bool_]
LogProbs = NDArray[np.floating]


class _Model(Protocol):
    # The default window and stride of scoring, in tokens.
    window: int
    stride: int
    # The most tokens that the model can attend to. None for recurrent and n-gram models.
    max_window: int | None
    # True for n-gram models, whose result is the same for every window.
    ignores_window: bool
    # Whether a pretrained model's start token begins every window. None if there is no such token.
    starts_every_window: bool | None

    @property
    def tokenizer(self) -> Tokenizer: ...

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        """Read tokens [rows, time]. Return the next one's log-probabilities [rows, vocabulary].

        `state` is the KV cache or recurrent state that the previous call returned beside them, or
        None at first. It may be changed in place.
        """

    def select_rows(self, state: Any, rows: list[int]) -> Any:
        """Return an independent copy of these rows of a state."""


class SpanModel(_Model, Protocol):
    """A model that scores each window of a text independently, so that windows can be batched."""

    @property
    def batch_tokens(self) -> int:
        """The number of tokens to score in one batch, unless the user gives a batch size."""

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """Return log P(targets[b, t] | inputs[b, :t + 1]) wherever `scored` is set, row by row.

        The three arguments are [batch, time]. Rows are independent, and padded on the right.
        """

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """Return [scored, 1 + features]: each log-probability, and then its gate features.

        The features measure the model's confidence, and do not depend on the target.
        """

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        """Return the gate features [rows, features] that go with a result of `next_log_probs`."""


@runtime_checkable
class CompositeModel(_Model, Protocol):
    """A mixture or an adaptive model, which combines other models and scores whole sequences."""

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]:
        """Return the log-probability of every token, with each sequence scored alone."""

    def protocol_fields(self, tokens: Ids) -> dict[str, Any]:
        """Return the fields that this model adds to the `ScoringProtocol` for these tokens."""


LanguageModel = SpanModel | CompositeModel
