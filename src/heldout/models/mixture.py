"""A mixture of trained models: each scores the text in its own windows, and a gate weights them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Any, cast

import numpy as np

from heldout.models.gate import ExpertOutputs, Floats, Gate, fit_gate, logsumexp
from heldout.models.ngram import NgramModel
from heldout.models.predictor import IncrementalPredictor
from heldout.scoring.model import Ids, LogProbs, Mask, SpanModel
from heldout.scoring.scorer import score_by_spans
from heldout.support import array_files
from heldout.support.errors import require
from heldout.support.files import sha256
from heldout.support.machine import require_memory

# Mixing holds about four float32 copies of each member's outputs. This is its measured peak.
_BYTES_PER_OUTPUT = 18
_NET_COLUMNS, _TYPICAL_COLUMNS = 4, 7
_GATE_NAMES = "whole", "first", "second"


@dataclass(frozen=True)
class Member:
    """One model of a mixture, with the contents of its model.json and model.safetensors."""

    name: str
    model: SpanModel
    description: Mapping[str, Any]
    weights: bytes


@dataclass(frozen=True)
class Gates:
    """A mixture's gates, fitted on the whole validation text and on each of its halves.

    With several sources, a half consists of that half of every source. A source would otherwise be
    scored by a gate that has seen only other sources, and look worse than it is.
    """

    whole: Gate
    first: Gate
    second: Gate
    cuts: Sequence[int] = ()  # the validation tokens at which one half gives way to the other

    @staticmethod
    def fit(outputs: ExpertOutputs, counted: Mask, source_ends: Sequence[int] = ()) -> "Gates":
        """Fit the gates on the tokens that count, of which each half of a source gets half."""
        positions = np.flatnonzero(counted)
        ends = np.searchsorted(positions, source_ends).tolist()
        # Sources of one token each would leave the first half empty.
        ends = ends if np.diff([0, *ends]).max(initial=0) > 1 else [len(positions)]
        cuts = [cut for start, end in pairwise([0, *ends]) for cut in ((start + end) // 2, end)]
        spans = [slice(start, end) for start, end in pairwise([0, *cuts])]
        first, second = (fit_gate(outputs[positions[np.r_[tuple(spans[h::2])]]]) for h in (0, 1))
        whole = fit_gate(outputs if counted.all() else outputs[positions])
        return Gates(whole, first, second, np.append(positions, len(counted))[cuts[:-1]].tolist())

    def half_spans(self, tokens: int) -> list[slice]:
        """Return the validation text's spans, which belong to the first and second half in turn."""
        return [slice(*each) for each in pairwise([0, *(self.cuts or [tokens // 2]), tokens])]

    def cross_fitted_log_weights(self, outputs: ExpertOutputs) -> Floats:
        """Return cross-fitted log-weights: each half of the text gets the other half's gate."""
        pairs = zip(cycle([self.second, self.first]), self.half_spans(len(outputs)))
        return np.concatenate([gate.log_weights(outputs[span]) for gate, span in pairs])


def expert_outputs_of(member_outputs: Sequence[LogProbs]) -> ExpertOutputs:
    """Combine the members' results from `log_probs_and_features`, each [tokens, 1 + features]."""
    log_probs = np.stack([each[:, 0] for each in member_outputs], axis=1)
    features = np.concatenate([each[:, 1:] for each in member_outputs], axis=1)
    return ExpertOutputs(log_probs, features, np.broadcast_to(np.float32(0), log_probs.shape))


def tokens_sha256(tokens: Ids) -> str:
    return sha256(tokens.astype("<u4").tobytes())


def require_normalised(model: SpanModel, name: str) -> None:
    """Refuse a model whose probabilities do not sum to one after every context."""
    require(
        not (isinstance(model, NgramModel) and model.settings.smoothing == "mle"),
        f"{name} has model.smoothing=mle, and so predicts nothing after a context that it never "
        "saw. Mixing and adapting need kneser-ney or add-k.",
    )


class MixtureModel:
    """Mixes its members' probabilities. `fitted_on` is the hash of the validation tokens."""

    starts_every_window: bool | None = None

    def __init__(self, members: Sequence[Member], gates: Gates, fitted_on: str) -> None:
        self.members, self.gates, self.fitted_on = members, gates, fitted_on
        self.models = [member.model for member in members]
        self.tokenizer = self.models[0].tokenizer
        windowed = [model for model in self.models if not model.ignores_window]
        widest = max(windowed or self.models, key=lambda model: model.window)
        self.window, self.stride, self.ignores_window = widest.window, widest.stride, not windowed
        limits = [model.max_window or 0 for model in windowed]
        self.max_window = max(limits) if limits and all(limits) else None

    @staticmethod
    def load(
        description: Mapping[str, Any],
        weights: bytes,
        load_member: Callable[[Mapping[str, Any], bytes], SpanModel],
    ) -> "MixtureModel":
        arrays, members = array_files.views_of(weights), []
        for index, each in enumerate(description["members"]):
            own = arrays.pop(f"member.{index}").tobytes()
            model = load_member(each["model"], own)
            members.append(Member(each["name"], model, each["model"], own))
        arrays = {name: each.copy() for name, each in arrays.items()}  # so that `weights` is freed
        whole, first, second = (
            Gate(arrays[f"{name}.hidden"], arrays[f"{name}.output"]) for name in _GATE_NAMES
        )
        gates = Gates(whole, first, second, description.get("cuts", ()))
        return MixtureModel(members, gates, description["fitted_on"])

    def description(self) -> dict[str, Any]:
        members = [{"name": each.name, "model": each.description} for each in self.members]
        fitting = {"fitted_on": self.fitted_on, "cuts": list(self.gates.cuts)}
        return {"kind": "mixture", "members": members, **fitting}

    def weights(self) -> bytes:
        arrays: dict[str, Any] = {
            f"{name}.{layer}": values
            for name in _GATE_NAMES
            for layer, values in vars(getattr(self.gates, name)).items()
        }
        for index, member in enumerate(self.members):
            arrays[f"member.{index}"] = np.frombuffer(member.weights, np.uint8)
        return b"".join(array_files.parts_of(arrays))

    def protocol_fields(self, tokens: Ids) -> dict[str, Any]:
        is_validation = tokens_sha256(tokens) == self.fitted_on
        return {"mixing": "cross-fitted" if is_validation else "fitted on validation"}

    def cross_fitted_halves(self) -> list["MixtureModel"]:
        """Return a mixture for each half of the validation text, with the other half's gate."""
        gates = (Gates(each, each, each) for each in (self.gates.second, self.gates.first))
        return [MixtureModel(self.members, each, "") for each in gates]

    def windows(self, window: int, stride: int) -> list[tuple[int, int]]:
        """Return each member's window and stride, given those that were asked of the mixture.

        By default each keeps its own. Any other window applies to all members that allow it.
        """
        if (window, stride) == (self.window, self.stride):
            return [(model.window, model.stride) for model in self.models]
        return [
            (model.window, model.stride)
            if model.ignores_window or window > (model.max_window or window)
            else (window, stride)
            for model in self.models
        ]

    def log_weights(self, outputs: ExpertOutputs, tokens: Ids) -> Floats:
        """Return the members' log-weights, which are cross-fitted on the validation text."""
        if tokens_sha256(tokens) == self.fitted_on:
            return self.gates.cross_fitted_log_weights(outputs)
        return self.gates.whole.log_weights(outputs)

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]:
        if not (total := sum(map(len, sequences))):
            return [np.zeros(0, np.float32) for _ in sequences]
        require_mixing_memory(total, len(self.models), output_columns(self.models))
        member_outputs = [
            score_by_spans(model, sequences, *spans, batch_size, with_features=True)
            for model, spans in zip(self.models, self.windows(window, stride), strict=True)
        ]
        results = []
        for tokens, *own in zip(sequences, *member_outputs, strict=True):
            outputs = expert_outputs_of(own)
            results.append(logsumexp(self.log_weights(outputs, tokens) + outputs.log_probs))
        return results

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        predictors = state or [IncrementalPredictor(model) for model in self.models]
        return self.gates.whole.mix(next_expert_outputs(predictors, tokens)).T, predictors

    def select_rows(self, state: Any, rows: list[int]) -> Any:
        return [each.select(rows) for each in state]


def next_expert_outputs(predictors: Sequence[IncrementalPredictor], tokens: Ids) -> ExpertOutputs:
    """Feed tokens [rows, time] to each member's predictor, and return their outputs."""
    log_probs = np.stack([each.feed(tokens) for each in predictors], dtype=np.float32)
    features = [cast(SpanModel, e.model).next_features(e.log_probs, e.state) for e in predictors]
    priors = np.zeros((len(tokens), len(predictors)), np.float32)
    return ExpertOutputs(log_probs.T, np.concatenate(features, 1, dtype=np.float32), priors)


def output_columns(models: Sequence[SpanModel]) -> int:
    """Return how many log-probabilities and gate features these models give for each token."""
    return sum(
        1 + model.settings.order if isinstance(model, NgramModel) else _NET_COLUMNS
        for model in models
    )


def require_mixing_memory(tokens: int, members: int, columns: int | None = None) -> None:
    """`columns` is the members' `output_columns`, where they have been trained already."""
    require_memory(
        tokens * (columns or members * _TYPICAL_COLUMNS) * _BYTES_PER_OUTPUT,
        f"Mixing the predictions of {members} models for {tokens:,} tokens",
        "Use a smaller validation split, or score the text in parts with --per document.",
    )
