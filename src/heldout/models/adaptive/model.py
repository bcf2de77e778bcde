"""Dynamic evaluation (`--adapt`) of any model. It changes no saved weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from heldout.models.adaptive import ngram_cache
from heldout.models.gate import ExpertOutputs, mix_online
from heldout.models.mixture import (
    MixtureModel,
    expert_outputs_of,
    hash_index_bytes,
    output_columns,
    require_normalised,
)
from heldout.models.sampling import IncrementalPredictor
from heldout.scoring.model import CompositeModel, Ids, LanguageModel, LogProbs, SpanModel
from heldout.scoring.scorer import score_by_spans
from heldout.support.machine import require_memory

# These are measured peaks for each token: of the n-gram cache, of each neural cache, and of each
# log-probability or gate feature from the models.
_NGRAM_CACHE_BYTES, _NEURAL_CACHE_BYTES, _BYTES_PER_OUTPUT = 1200, 80, 12

# A model's log-probabilities and gate features, and its neural cache's outputs if it is a net.
_MemberOutputs = tuple[LogProbs, ExpertOutputs | None]


@runtime_checkable
class TakesGradientSteps(Protocol):
    """A model whose weights can be trained during scoring."""

    @property
    def has_neural_cache(self) -> bool: ...

    def score_adaptively(
        self, sequences: Sequence[Ids], window: int, stride: int
    ) -> Sequence[_MemberOutputs]: ...

    def bytes_to_adapt(self, tokens: int, window: int, stride: int) -> int: ...


class AdaptiveModel:
    """Mixes a model with caches of the text so far, through a gate that learns online.

    Every model gets an n-gram cache. A net also takes gradient steps and gets a neural cache. Each
    sequence starts from the saved model, with empty caches.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._mixture = model if isinstance(model, MixtureModel) else None
        self._models: Sequence[SpanModel]
        if isinstance(model, CompositeModel):
            assert self._mixture is not None
            self._models = self._mixture.models
        else:
            require_normalised(model, "This model")
            self._models = [model]
        self._nets = [each for each in self._models if isinstance(each, TakesGradientSteps)]
        self.tokenizer, self.precision = model.tokenizer, model.precision
        self.window, self.stride, self.max_window = model.window, model.stride, model.max_window
        self.starts_every_window = model.starts_every_window
        self.ignores_window, self.saved = model.ignores_window, model

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        """Return the saved model's distribution, since sampling does not adapt."""
        predictor = state or IncrementalPredictor(self.saved)
        return predictor.feed(tokens), predictor

    def protocol_fields(self, tokens: Ids) -> dict[str, Any]:
        # Saved scores are compared by these words. "Like states" stands for the neural cache.
        cache = ", like states" if any(net.has_neural_cache for net in self._nets) else ""
        own = {"adapt": f"counts{cache} and gradient steps" if self._nets else "counts"}
        return own | (self._mixture.protocol_fields(tokens) if self._mixture else {})

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]:
        windows = self._mixture.windows(window, stride) if self._mixture else [(window, stride)]
        lengths = [len(each) for each in sequences]
        require_memory(
            self.bytes_needed(lengths, windows),
            f"Dynamic evaluation of {max(lengths):,} tokens as one text",
            "Leave out --adapt, or score shorter texts: split the file, or use --per document.",
        )
        member_outputs = [
            _score_member(model, sequences, *spans, batch_size)
            for model, spans in zip(self._models, windows, strict=True)
        ]
        return [
            self._mix(tokens, own) if len(tokens) else np.zeros(0, np.float32)
            for tokens, *own in zip(sequences, *member_outputs, strict=True)
        ]

    def bytes_needed(self, lengths: Sequence[int], windows: Sequence[tuple[int, int]]) -> int:
        """Estimate the peak memory for sequences of these lengths, and each model's windows."""
        outputs = _BYTES_PER_OUTPUT * output_columns(self._models)
        outputs += _NEURAL_CACHE_BYTES * len(self._nets)
        # One net takes gradient steps at a time, and one sequence at a time has an n-gram cache.
        gradient_steps = [
            model.bytes_to_adapt(max(lengths), *own)
            for model, own in zip(self._models, windows, strict=True)
            if isinstance(model, TakesGradientSteps)
        ]
        return (
            sum(lengths) * outputs
            + max(lengths) * _NGRAM_CACHE_BYTES
            + max(gradient_steps, default=0)
            + hash_index_bytes(self._models, sum(lengths))
        )

    def _mix(self, tokens: Ids, outputs: Sequence[_MemberOutputs]) -> LogProbs:
        members = expert_outputs_of([own for own, _ in outputs])
        if self._mixture:
            members = replace(members, prior_logits=self._mixture.log_weights(members, tokens))
        neural_caches = [cache for _, cache in outputs if cache is not None]
        experts = ExpertOutputs.concatenate(
            [members, *neural_caches, ngram_cache.expert_outputs(tokens)]
        )
        return mix_online(_with_previous_probs(experts))


def _with_previous_probs(outputs: ExpertOutputs) -> ExpertOutputs:
    """Add one gate feature for each expert: the probability that it gave to the previous token."""
    before = np.pad(outputs.log_probs[:-1], ((1, 0), (0, 0)), constant_values=-np.inf)
    return replace(outputs, features=np.concatenate([outputs.features, np.exp(before)], axis=1))


def _score_member(
    model: SpanModel, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
) -> Sequence[_MemberOutputs]:
    if isinstance(model, TakesGradientSteps):
        return model.score_adaptively(sequences, window, stride)
    static = score_by_spans(model, sequences, window, stride, batch_size, with_features=True)
    return [(each, None) for each in static]
