"""Generation with `--adapt`: the model learns from the prompt, and then predicts token by token."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from heldout.models.adaptive import ngram_cache
from heldout.models.gate import ExpertOutputs, Floats, Gate, logsumexp
from heldout.models.mixture import next_expert_outputs
from heldout.models.sampling import IncrementalPredictor
from heldout.scoring.model import LogProbs, SpanModel

if TYPE_CHECKING:
    from heldout.models.adaptive.context_mixing.mixer import ContextMixer


@dataclass(frozen=True)
class LearnedFromPrompt:
    """What a prompt has trained. None of these weights change while text is generated."""

    prompt: Sequence[int]  # it begins with the start token
    models: Sequence[SpanModel]
    is_net: Sequence[bool]
    mixture_gate: Gate | None
    context_mixer: "ContextMixer | None"
    gate: Gate
    last_probs: Floats  # [experts], of the prompt's last token


class AdaptedPredictor:
    """Holds a text that begins with the prompt, and the distribution of its next token."""

    def __init__(self, learned: LearnedFromPrompt) -> None:
        self._learned = learned
        self._predictors = [IncrementalPredictor(model) for model in learned.models]
        self._predict(learned.prompt, learned.last_probs)

    def feed(self, tokens: Sequence[int]) -> LogProbs:
        """Append tokens to the text, and return the log-probabilities of the next token."""
        for token in tokens:
            self._predict([token], np.exp(self._experts.log_probs[token]))
        log_weights = self._learned.gate.log_weights(self._experts[:1])
        return logsumexp(log_weights + self._experts.log_probs)

    def _predict(self, tokens: Sequence[int], last_probs: Floats) -> None:
        """Find every expert's distribution after `tokens`, in the order that the gate knows."""
        learned = self._learned
        members = next_expert_outputs(learned.models, self._predictors, tokens)
        if learned.mixture_gate:
            members = replace(members, prior_logits=learned.mixture_gate.log_weights(members[:1]))
        text = np.array(self._predictors[0].tokens[1:])
        parts = [members, ngram_cache.next_outputs(text, len(members.log_probs))]
        if learned.context_mixer:
            nets = members.log_probs.T[np.array(learned.is_net)]
            parts.append(learned.context_mixer.next_outputs(text, nets))
        experts = ExpertOutputs.concatenate(parts)
        self._experts = replace(experts, features=np.c_[experts.features, last_probs[None]])

    def __deepcopy__(self, memo: dict[int, Any]) -> "AdaptedPredictor":
        """Copy the text and the models' states, and share what was learned."""
        other = copy.copy(self)
        other._predictors = copy.deepcopy(self._predictors, memo)
        return other
