"""`--adapt`: any model, learning from the text that it has already scored. It saves nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from heldout.models.adaptive.ngram_cache import recall
from heldout.models.gate import ExpertOutputs, mix_online
from heldout.models.mixture import (
    MixtureModel,
    expert_outputs_of,
    require_mixing_memory,
    require_whole_distribution,
)
from heldout.models.sampling import IncrementalReader
from heldout.scoring.model import Composite, Ids, LanguageModel, LogProbs, SpanModel
from heldout.scoring.scorer import score_by_spans

_Reading = tuple[
    LogProbs, ExpertOutputs | None
]  # a member's own, and experts that go by its states


class AdaptiveModel:
    """Each sequence starts from the saved model, with no counts."""

    def __init__(self, model: LanguageModel) -> None:
        self._mixture = model if isinstance(model, MixtureModel) else None
        self._models: Sequence[SpanModel]
        if isinstance(model, Composite):
            assert self._mixture is not None
            self._models = self._mixture.models
        else:
            require_whole_distribution(model, "This model")
            self._models = [model]
        self.tokenizer, self.precision = model.tokenizer, model.precision
        self.window, self.stride, self.max_window = model.window, model.stride, model.max_window
        self.starts_every_window = getattr(model, "starts_every_window", None)
        self.ignores_window, self.saved = model.ignores_window, model

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        """Sampling learns nothing."""
        reader = state or IncrementalReader(self.saved)
        return reader.after(tokens), reader

    def conditions(self, tokens: Ids) -> dict[str, Any]:
        learners: list[Any] = [each for each in self._models if hasattr(each, "read_and_learn")]
        alike = ", like states" if any(not e.network.net.gives_logits for e in learners) else ""
        own = {"adapt": f"counts{alike} and gradient steps" if learners else "counts"}
        return own | (self._mixture.conditions(tokens) if self._mixture else {})

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]:
        require_mixing_memory(max(map(len, sequences)), 2 * len(self._models) + 8)
        windows = self._mixture.windows(window, stride) if self._mixture else [(window, stride)]
        readings = [
            _read(model, sequences, *spans, batch_size)
            for model, spans in zip(self._models, windows, strict=True)
        ]
        return [
            self._mix(tokens, own) if len(tokens) else np.zeros(0, np.float32)
            for tokens, *own in zip(sequences, *readings, strict=True)
        ]

    def _mix(self, tokens: Ids, readings: Sequence[_Reading]) -> LogProbs:
        members = expert_outputs_of([reading for reading, _ in readings])
        if self._mixture:
            members = replace(members, priors=self._mixture.log_weights(members, tokens))
        alike = [experts for _, experts in readings if experts is not None]
        return mix_online(_with_form(ExpertOutputs.side_by_side([members, *alike, recall(tokens)])))


def _with_form(evidence: ExpertOutputs) -> ExpertOutputs:
    """One more cue for each expert: the probability that it gave to the token before."""
    before = np.pad(evidence.log_probs[:-1], ((1, 0), (0, 0)), constant_values=-np.inf)
    return replace(evidence, cues=np.concatenate([evidence.cues, np.exp(before)], axis=1))


def _read(
    model: SpanModel, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
) -> list[_Reading]:
    learner = getattr(model, "read_and_learn", None)
    if learner is None:
        static = score_by_spans(model, sequences, window, stride, batch_size, with_features=True)
        return [(each, None) for each in static]
    result: list[_Reading] = learner(sequences, window, stride)
    return result
