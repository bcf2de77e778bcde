"""Dynamic evaluation (`--adapt`) of any model. It changes no saved weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from heldout.models.adaptive import ngram_cache
from heldout.models.adaptive.context_mixing.token_tree import TokenTree
from heldout.models.adaptive.outputs import STEP_TOKENS, MemberOutputs
from heldout.models.adaptive.prompt import AdaptedPredictor, LearnedFromPrompt
from heldout.models.gate import ExpertOutputs, fit_gate, mix_online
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
from heldout.support.errors import log
from heldout.support.machine import require_memory

if TYPE_CHECKING:  # these need torch, which an n-gram model does not
    from heldout.models.adaptive.context_mixing.context_model import ContextModel
    from heldout.models.adaptive.context_mixing.mixer import ContextMixer

# These are measured peaks for each token: of the n-gram cache, of each neural cache, and of each
# log-probability or gate feature from the models.
_NGRAM_CACHE_BYTES, _NEURAL_CACHE_BYTES, _BYTES_PER_OUTPUT = 1200, 80, 12
# Context mixing holds the features of one block of text, and each net's log-odds for every token.
_CONTEXT_MIXING_BYTES, _DECISION_BYTES = 250_000_000, 60


@runtime_checkable
class TakesGradientSteps(Protocol):
    """A model whose weights can be trained during scoring."""

    @property
    def has_neural_cache(self) -> bool: ...

    def score_adaptively(
        self, sequences: Sequence[Ids], window: int, stride: int, tree: TokenTree | None
    ) -> Sequence[MemberOutputs]: ...

    def learn_from(
        self, tokens: Ids, window: int, stride: int, tree: TokenTree | None
    ) -> tuple[MemberOutputs, SpanModel]: ...

    def bytes_to_adapt(self, tokens: int, window: int, stride: int) -> int: ...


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
        self._nets = [each for each in self._models if isinstance(each, TakesGradientSteps)]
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

    def _learn_from_prompt(self, prompt: list[int]) -> LearnedFromPrompt:
        """Adapt as in scoring, but with no neural cache, and with a gate fitted to all tokens."""
        tokens, models, outputs = np.array(prompt[1:]), [], []
        for model in self._models:
            if isinstance(model, TakesGradientSteps):
                own, adapted = model.learn_from(tokens, model.window, model.stride, self._tree)
            else:
                [own], adapted = self._score(model, [tokens], model.window, model.stride), model
            models.append(adapted)
            outputs.append(own._replace(neural_cache=None))
        experts, context_mixer = self._experts(tokens, outputs)
        return LearnedFromPrompt(
            prompt,
            models,
            is_net=[isinstance(model, TakesGradientSteps) for model in models],
            mixture_gate=self._mixture.gates.whole if self._mixture else None,
            context_mixer=context_mixer,
            gate=fit_gate(experts),
            last_probs=np.exp(experts.log_probs[-1]),
        )

    def protocol_fields(self, tokens: Ids) -> dict[str, Any]:
        # Saved scores are compared by these words. "Like states" stands for the neural cache.
        cache = ", like states" if any(net.has_neural_cache for net in self._nets) else ""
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
        gradient_steps = [
            model.bytes_to_adapt(max(lengths), *own)
            for model, own in zip(self._models, windows, strict=True)
            if isinstance(model, TakesGradientSteps)
        ]
        return (
            sum(lengths) * outputs
            + max(lengths) * _NGRAM_CACHE_BYTES
            + max([*gradient_steps, _CONTEXT_MIXING_BYTES * bool(self._tree)])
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
        if isinstance(model, TakesGradientSteps):
            return model.score_adaptively(sequences, window, stride, self._tree)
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
            from heldout.models.adaptive.context_mixing.mixer import ContextMixer, left_out

            if len(tokens) > STEP_TOKENS:
                nets = [e.decision_logits for e in outputs if e.decision_logits is not None]
                context_mixer = ContextMixer(self.context_model, len(nets), self.tokenizer.start_id)
                parts.append(context_mixer.expert_outputs(tokens, nets))
            else:
                parts.append(left_out(len(tokens)))
        return _with_previous_probs(ExpertOutputs.concatenate(parts)), context_mixer


def _with_previous_probs(outputs: ExpertOutputs) -> ExpertOutputs:
    """Add one gate feature for each expert: the probability that it gave to the previous token."""
    before = np.pad(outputs.log_probs[:-1], ((1, 0), (0, 0)), constant_values=-np.inf)
    return replace(outputs, features=np.concatenate([outputs.features, np.exp(before)], axis=1))
