"""What scoring and sampling need of a model, whatever its kind."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.integer]
Mask = NDArray[np.bool_]
LogProbs = NDArray[np.floating]


class TextCodec(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def sha256(self) -> str: ...
    @property
    def start_id(self) -> int: ...
    @property
    def unknown_id(self) -> int | None: ...
    def encode(self, text: str) -> Ids: ...
    def encode_each(self, texts: Sequence[str]) -> list[Ids]: ...
    def decode(self, ids: Sequence[int]) -> str: ...
    def byte_lengths(self, text: str, ids: Ids) -> Ids: ...
    def is_lossless(self, text: str, ids: Ids) -> bool: ...


class _Model(Protocol):
    window: int
    stride: int
    # The most tokens that it can attend to; None where a state or a table stands in for them.
    max_window: int | None
    # An n-gram model's figure is the same for every window, so none is recorded.
    ignores_window: bool
    precision: str

    @property
    def tokenizer(self) -> TextCodec: ...

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        """Read `tokens` after those behind `state` (None at first); give the next distribution."""


class SpanModel(_Model, Protocol):
    """It scores each span of a text apart from the others."""

    @property
    def batch_tokens(self) -> int:
        """About how many tokens to score at once."""

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """log P(targets[b, t] | inputs[b, :t + 1]) wherever `scored` is set, row by row.

        The three arguments are [batch, time]. Rows are independent, and padded on the right.
        """

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """[scored, 1 + cues]: the same, and signs of how sure it was before it saw the target."""

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        """The cues that go with a result of `next_log_probs`."""


@runtime_checkable
class Composite(_Model, Protocol):
    """It is made of other models, and takes each sequence as a whole."""

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]: ...

    def conditions(self, tokens: Ids) -> dict[str, Any]:
        """Its entries in the protocol of a figure for these tokens."""


LanguageModel = SpanModel | Composite
