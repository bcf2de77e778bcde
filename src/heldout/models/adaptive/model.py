"""Dynamic evaluation (`--adapt`) of any model, in scoring and in generation."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from heldout.models.adaptive import STEP_TOKENS, MemberOutputs, ngram_cache
from heldout.models.gate import ExpertOutputs, Floats, Gate, fit_gate, logsumexp, mix_online
from heldout.models.mixture import (
    MixtureModel,
    expert_outputs_of,
    hash_index_bytes,
    next_expert_outputs,
    output_columns,
    require_normalised,
)
from heldout.models.sampling import IncrementalPredictor
from heldout.scoring.model import CompositeModel, Ids, LanguageModel, LogProbs, SpanModel
from heldout.scoring.scorer import score_by_spans
from heldout.support.errors import log
from heldout.support.machine import require_memory

if TYPE_CHECKING:  # these need torch, which an n-gram model does not
    from heldout.models.adaptive.context_mixer import ContextMixer, ContextModel
    from heldout.models.neural import NeuralModel

# These are measured peaks for each token: of the n-gram cache, of each neural cache, and of each
# log-probability or gate feature from the models.
_NGRAM_CACHE_BYTES, _NEURAL_CACHE_BYTES, _BYTES_PER_OUTPUT = 1200, 80, 12
# Context mixing holds the features of one block of text, and each net's log-odds for every token.
_CONTEXT_MIXING_BYTES, _DECISION_BYTES = 250_000_000, 60


class AdaptiveModel:
    """Mixes a model with caches of the text so far, through a gate that learns online.

    Every model gets an n-gram cache. A net also takes gradient steps and gets a neural cache. With
    a `context_model`, context mixing is one more expert. Each sequence starts from the saved model,
    with empty caches.
    """

    def __init__(self, model: LanguageModel, context_model: "ContextModel | None" = None) -> None:
        self.context_model = context_model
        self._tree = context_model.tree if context_model else None
        self._learned: LearnedFromPrompt | None = None  # kept for further samples of one prompt
        self._mixture = model if isinstance(model, MixtureModel) else None
        self._models: Sequence[SpanModel]
        if isinstance(model, CompositeModel):
            assert self._mixture is not None
            self._models = self._mixture.models
        else:
            require_normalised(model, "This model")
            self._models = [model]
        self._nets = [each for each in self._models if _is_net(each)]
        self.tokenizer, self.precision = model.tokenizer, model.precision
        self.window, self.stride, self.max_window = model.window, model.stride, model.max_window
        self.starts_every_window = model.starts_every_window
        self.ignores_window, self.saved = model.ignores_window, model

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        """The tokens of the first call are the prompt, from which the model learns."""
        if state is None and len(tokens) <= 1 + STEP_TOKENS:
            if len(tokens) > 1:  # more than the start token, with which callers probe a model
                log.info("A prompt of up to %d tokens is too short to adapt to.", STEP_TOKENS)
            state = IncrementalPredictor(self.saved)
        elif state is None:
            if not (self._learned and self._learned.prompt == list(tokens)):
                self._learned = self._learn_from_prompt(list(tokens))
            state, tokens = AdaptedPredictor(self._learned), []
        return state.feed(tokens), state

    def _learn_from_prompt(self, prompt: list[int]) -> "LearnedFromPrompt":
        """Adapt as in scoring, but with no neural cache, and with a gate fitted to all tokens."""
        tokens, models, outputs = np.array(prompt[1:]), [], []
        adapted: SpanModel
        for model in self._models:
            if _is_net(model):
                from heldout.models.adaptive.gradient_steps import learn_from

                own, adapted = learn_from(model, tokens, model.window, model.stride, self._tree)
            else:
                [own], adapted = self._score(model, [tokens], model.window, model.stride), model
            models.append(adapted)
            outputs.append(own._replace(neural_cache=None))
        experts, context_mixer = self._experts(tokens, outputs)
        return LearnedFromPrompt(
            prompt,
            models,
            mixture_gate=self._mixture.gates.whole if self._mixture else None,
            context_mixer=context_mixer,
            gate=fit_gate(experts),
            last_probs=np.exp(experts.log_probs[-1]),
        )

    def protocol_fields(self, tokens: Ids) -> dict[str, Any]:
        # Saved scores are compared by these words. "Like states" stands for the neural cache.
        has_cache = any(not each.network.net.gives_logits for each in self._nets)
        cache = ", like states" if has_cache else ""
        counts = "context mixing, counts" if self.context_model else "counts"
        own = {"adapt": f"{counts}{cache} and gradient steps" if self._nets else counts}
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
            self._score(model, sequences, *spans, batch_size)
            for model, spans in zip(self._models, windows, strict=True)
        ]
        return [
            mix_online(self._experts(tokens, own)[0]) if len(tokens) else np.zeros(0, np.float32)
            for tokens, *own in zip(sequences, *member_outputs, strict=True)
        ]

    def bytes_needed(self, lengths: Sequence[int], windows: Sequence[tuple[int, int]]) -> int:
        """Estimate the peak memory for sequences of these lengths, and each model's windows."""
        outputs = _BYTES_PER_OUTPUT * output_columns(self._models)
        outputs += (_NEURAL_CACHE_BYTES + _DECISION_BYTES * bool(self._tree)) * len(self._nets)
        # One net takes gradient steps at a time, and one sequence at a time has an n-gram cache.
        learning = _CONTEXT_MIXING_BYTES * bool(self._tree)
        for model, own in zip(self._models, windows, strict=True):
            if _is_net(model):
                from heldout.models.adaptive.gradient_steps import bytes_needed

                learning = max(learning, bytes_needed(model, max(lengths), *own))
        return (
            sum(lengths) * outputs
            + max(lengths) * _NGRAM_CACHE_BYTES
            + learning
            + hash_index_bytes(self._models, sum(lengths))
        )

    def _score(
        self,
        model: SpanModel,
        sequences: Sequence[Ids],
        window: int,
        stride: int,
        batch_size: int | None = None,
    ) -> Sequence[MemberOutputs]:
        if _is_net(model):
            from heldout.models.adaptive.gradient_steps import score_each

            return score_each(model, sequences, window, stride, self._tree)
        static = score_by_spans(model, sequences, window, stride, batch_size, with_features=True)
        return [MemberOutputs(each) for each in static]

    def _experts(
        self, tokens: Ids, outputs: Sequence[MemberOutputs]
    ) -> tuple[ExpertOutputs, "ContextMixer | None"]:
        """Return what the gate mixes for one text, and the context mixer that has read it."""
        members = expert_outputs_of([each.own for each in outputs])
        if self._mixture:
            members = replace(members, prior_logits=self._mixture.log_weights(members, tokens))
        parts = [members, *(each.neural_cache for each in outputs if each.neural_cache)]
        parts.append(ngram_cache.expert_outputs(tokens))
        context_mixer = None
        if self.context_model:
            from heldout.models.adaptive.context_mixer import ContextMixer, left_out

            if len(tokens) > STEP_TOKENS:
                nets = [e.decision_logits for e in outputs if e.decision_logits is not None]
                context_mixer = ContextMixer(self.context_model, len(nets), self.tokenizer.start_id)
                parts.append(context_mixer.expert_outputs(tokens, nets))
            else:
                parts.append(left_out(len(tokens)))
        return _with_previous_probs(ExpertOutputs.concatenate(parts)), context_mixer


@dataclass(frozen=True)
class LearnedFromPrompt:
    """What a prompt has trained. None of these weights change while text is generated."""

    prompt: Sequence[int]  # it begins with the start token
    models: Sequence[SpanModel]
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
            nets = members.log_probs.T[np.array([_is_net(each) for each in learned.models])]
            parts.append(learned.context_mixer.next_outputs(text, nets))
        experts = ExpertOutputs.concatenate(parts)
        self._experts = replace(experts, features=np.c_[experts.features, last_probs[None]])

    def __deepcopy__(self, memo: dict[int, Any]) -> "AdaptedPredictor":
        """Copy the text and the models' states, and share what was learned."""
        other = copy.copy(self)
        other._predictors = copy.deepcopy(self._predictors, memo)
        return other


def _is_net(model: SpanModel) -> TypeGuard["NeuralModel"]:
    """Tell whether a model takes gradient steps, without importing torch."""
    return hasattr(model, "network")


def _with_previous_probs(outputs: ExpertOutputs) -> ExpertOutputs:
    """Add one gate feature for each expert: the probability that it gave to the previous token."""
    before = np.pad(outputs.log_probs[:-1], ((1, 0), (0, 0)), constant_values=-np.inf)
    return replace(outputs, features=np.concatenate([outputs.features, np.exp(before)], axis=1))
