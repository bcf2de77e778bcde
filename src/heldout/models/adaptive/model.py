"""Dynamic evaluation (`--adapt`) of any model, in scoring and in generation."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np

from heldout.models.adaptive import STEP_TOKENS, MemberOutputs, ngram_cache
from heldout.models.gate import ExpertOutputs, Floats, fit_gate, mix_online
from heldout.models.mixture import (
    MixtureModel,
    expert_outputs_of,
    next_expert_outputs,
    output_columns,
    require_normalised,
)
from heldout.models.predictor import IncrementalPredictor
from heldout.scoring.model import Ids, LanguageModel, LogProbs, SpanModel
from heldout.scoring.scorer import score_by_spans
from heldout.support.errors import log
from heldout.support.machine import require_memory

if TYPE_CHECKING:  # these need torch, which an n-gram model does not
    from heldout.models.adaptive.context_mixer import ContextMixer, ContextModel
    from heldout.models.neural import NeuralModel

# These are measured peaks for each token: of the n-gram cache, of each net's cache and log-odds,
# and of each log-probability or gate feature from the models.
_NGRAM_CACHE_BYTES, _BYTES_PER_NET, _BYTES_PER_OUTPUT = 1200, 140, 12
_CONTEXT_MIXING_BYTES = 250_000_000  # for the features of one block of text


class AdaptiveModel:
    """Mixes a model with caches of the text so far, through a gate that learns online.

    Every model gets an n-gram cache. A net also takes gradient steps and gets a neural cache. With
    a `context_model`, context mixing is one more expert. Each sequence starts from the saved model,
    with empty caches. `lacks_text` says that a `context_model` was wanted, and could not be made.
    """

    def __init__(
        self,
        model: LanguageModel,
        context_model: "ContextModel | None" = None,
        lacks_text: bool = False,
    ) -> None:
        self.saved, self.context_model, self._lacks_text = model, context_model, lacks_text
        self._tree = context_model.tree if context_model else None
        self._mixture = model if isinstance(model, MixtureModel) else None
        self._models = self._mixture.models if self._mixture else [cast(SpanModel, model)]
        require_normalised(self._models[0], "This model")
        self._nets = [each for each in self._models if _is_net(each)]
        self.tokenizer = model.tokenizer.for_adapting()
        self.window, self.stride, self.max_window = model.window, model.stride, model.max_window
        self.ignores_window = model.ignores_window
        self.starts_every_window = model.starts_every_window

    def protocol_fields(self, tokens: Ids) -> dict[str, Any]:
        # Saved scores are compared by these words. "Like states" stands for the neural cache.
        has_cache = any(not each.network.net.gives_logits for each in self._nets)
        cache = ", like states" if has_cache else ""
        counts = "context mixing, counts" if self.context_model else "counts"
        methods = f"{counts}{cache} and gradient steps" if self._nets else counts
        own = {"adapt": methods + ", without the training text" * self._lacks_text}
        return own | (self._mixture.protocol_fields(tokens) if self._mixture else {})

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]:
        self._require_memory([len(each) for each in sequences])
        windows = self._mixture.windows(window, stride) if self._mixture else [(window, stride)]
        member_outputs = [
            self._score(model, sequences, *spans, batch_size)
            for model, spans in zip(self._models, windows, strict=True)
        ]
        return [
            mix_online(self._experts(tokens, own)[0]) if len(tokens) else np.zeros(0, np.float32)
            for tokens, *own in zip(sequences, *member_outputs, strict=True)
        ]

    def _require_memory(self, lengths: Sequence[int]) -> None:
        outputs = _BYTES_PER_OUTPUT * output_columns(self._models)
        outputs += _BYTES_PER_NET * len(self._nets)
        # Only one sequence at a time has caches.
        caches = max(lengths) * _NGRAM_CACHE_BYTES + _CONTEXT_MIXING_BYTES * bool(self._tree)
        require_memory(
            sum(lengths) * outputs + caches,
            f"Dynamic evaluation of {max(lengths):,} tokens as one text",
            "Leave out --adapt, or score shorter texts: split the file, or use --per document.",
        )

    def _score(
        self,
        model: SpanModel,
        texts: Sequence[Ids],
        window: int,
        stride: int,
        batch_size: int | None,
    ) -> Iterable[MemberOutputs]:
        if _is_net(model):
            from heldout.models.adaptive.gradient_steps import score_each

            return score_each(model, texts, window, stride, self._tree)
        static = score_by_spans(model, texts, window, stride, batch_size, with_features=True)
        return map(MemberOutputs, static)

    def _experts(
        self, tokens: Ids, outputs: Sequence[MemberOutputs]
    ) -> tuple[ExpertOutputs, "ContextMixer | None"]:
        """Return what the gate mixes for one text, and the context mixer that has read it."""
        members, mixer = expert_outputs_of([each.own for each in outputs]), None
        if self._mixture:
            members = replace(members, prior_logits=self._mixture.log_weights(members, tokens))
        parts = [members, *(each.neural_cache for each in outputs if each.neural_cache)]
        parts.append(ngram_cache.expert_outputs(tokens))
        if self.context_model and len(tokens) > STEP_TOKENS:
            from heldout.models.adaptive.context_mixer import ContextMixer

            nets = [each.decision_logits for each in outputs if each.decision_logits is not None]
            mixer = ContextMixer(self.context_model, len(nets), self.tokenizer.start_id)
            parts.append(mixer.expert_outputs(tokens, nets))
        elif self.context_model:
            parts.append(ExpertOutputs.left_out(len(tokens), experts=1, features=0))
        experts = ExpertOutputs.concatenate(parts)
        # One more gate feature for each expert is the probability that it gave the previous token.
        previous = np.pad(np.exp(experts.log_probs[:-1]), ((1, 0), (0, 0)))
        return replace(experts, features=np.c_[experts.features, previous]), mixer

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        """The first call's one row is the prompt, from which the model learns.

        The state has a predictor for each row, since the caches are not batched.
        """
        if state is None and tokens.size <= 1 + STEP_TOKENS:
            if tokens.size > 1:  # more than the start token, with which callers probe a model
                log.info("A prompt of up to %d tokens is too short to adapt to.", STEP_TOKENS)
            state = [IncrementalPredictor(self.saved)]
        elif state is None:
            state, tokens = [self._learn_from_prompt(tokens[0].tolist())], tokens[:, :0]
        pairs = zip(state, tokens, strict=True)
        return np.concatenate([each.feed(row[None]) for each, row in pairs]), state

    def select_rows(self, state: Any, rows: list[int]) -> Any:
        return [state[row].select([0]) for row in rows]

    def _learn_from_prompt(self, prompt: Sequence[int]) -> "AdaptedPredictor":
        """Adapt as in scoring, but with no neural cache, and with a gate fitted to all tokens."""
        tokens, models, outputs = np.array(prompt[1:]), [], []
        for model in self._models:
            if _is_net(model):
                from heldout.models.adaptive.gradient_steps import learn_from

                own, model = learn_from(model, tokens, model.window, model.stride, self._tree)
            else:
                [own] = self._score(model, [tokens], model.window, model.stride, None)
            models.append(model)
            outputs.append(own._replace(neural_cache=None))
        return AdaptedPredictor(prompt, models, self._mixture, *self._experts(tokens, outputs))


class AdaptedPredictor:
    """Continues a prompt with what it has trained. No weights change while text is generated."""

    def __init__(
        self,
        prompt: Sequence[int],
        models: Sequence[SpanModel],
        mixture: MixtureModel | None,
        on_prompt: ExpertOutputs,
        context_mixer: "ContextMixer | None",
    ) -> None:
        self._predictors = [IncrementalPredictor(model) for model in models]
        self._is_net = np.array([_is_net(model) for model in models])
        self._mixture, self._context_mixer, self._gate = mixture, context_mixer, fit_gate(on_prompt)
        self.tokens: list[int] = []  # the first is the start token
        self._predict(prompt, on_prompt.log_probs[-1])

    def feed(self, tokens: Ids) -> LogProbs:
        """Append tokens [1, time], and return the next one's log-probabilities [1, vocabulary]."""
        for token in tokens[0].tolist():
            self._predict([token], self._experts.log_probs[token])
        return self._gate.mix(self._experts)[None]

    def _predict(self, tokens: Sequence[int], last_log_probs: Floats) -> None:
        """Find every expert's distribution after `tokens`, in the order that the gate knows."""
        self.tokens = [*self.tokens, *tokens]
        members = next_expert_outputs(self._predictors, np.array([tokens]))
        members = replace(members, log_probs=members.log_probs[:, 0])
        text = np.array(self.tokens[1:])
        if self._mixture:
            members = replace(members, prior_logits=self._mixture.gates.whole.log_weights(members))
        parts = [members, ngram_cache.next_outputs(text, len(members.log_probs))]
        if self._context_mixer:
            parts.append(self._context_mixer.next_outputs(text, members.log_probs.T[self._is_net]))
        experts, previous = ExpertOutputs.concatenate(parts), np.exp(last_log_probs)[None]
        self._experts = replace(experts, features=np.c_[experts.features, previous])

    def select(self, rows: list[int]) -> "AdaptedPredictor":
        """Copy the models' states, and share what was learned."""
        other = copy.copy(self)
        other._predictors = [each.select(rows) for each in self._predictors]
        return other


def _is_net(model: SpanModel) -> TypeGuard["NeuralModel"]:
    """Tell whether a model takes gradient steps, without importing torch."""
    return hasattr(model, "network")
