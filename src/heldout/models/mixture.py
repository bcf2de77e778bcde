"""Several models as one: each reads the text by its own windows, and a gate weighs them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from heldout.models.gate import ExpertOutputs, Floats, Gate, fit_gate, log_sum
from heldout.models.sampling import IncrementalReader
from heldout.scoring.model import Ids, LogProbs, SpanModel
from heldout.scoring.scorer import score_by_spans
from heldout.support.errors import require
from heldout.support.files import sha256
from heldout.support.machine import require_memory

_BYTES_PER_TOKEN_AND_MEMBER = 120


@dataclass(frozen=True)
class Member:
    name: str
    model: SpanModel
    description: Mapping[str, Any]
    weights: bytes


@dataclass(frozen=True)
class Gates:
    whole: Gate
    # Fitted on one half of the validation text each, and used on the other half alone.
    first: Gate
    second: Gate

    @staticmethod
    def fit(evidence: ExpertOutputs) -> "Gates":
        half = len(evidence) // 2
        return Gates(*map(fit_gate, (evidence, evidence[:half], evidence[half:])))

    def crossed(self, evidence: ExpertOutputs) -> Floats:
        half = len(evidence) // 2
        return np.concatenate(
            [self.second.log_weights(evidence[:half]), self.first.log_weights(evidence[half:])]
        )


def expert_outputs_of(readings: Sequence[LogProbs]) -> ExpertOutputs:
    """From each member's `log_probs_and_features`."""
    log_probs = np.stack([each[:, 0] for each in readings], axis=1)
    cues = np.concatenate([each[:, 1:] for each in readings], axis=1)
    return ExpertOutputs(log_probs, cues, np.broadcast_to(np.float32(0), log_probs.shape))


def tokens_sha256(tokens: Ids) -> str:
    return sha256(tokens.astype("<u4").tobytes())


def require_whole_distribution(model: SpanModel, name: str) -> None:
    require(
        getattr(getattr(model, "settings", None), "smoothing", None) != "mle",
        f"{name} has model.smoothing=mle, and so predicts nothing after a context that it never "
        "saw. Mixing and adapting need kneser-ney or add-k.",
    )


class MixtureModel:
    precision = "float32"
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
        arrays, members = safetensors.numpy.load(weights), []
        for index, each in enumerate(description["members"]):
            own = arrays.pop(f"member.{index}").tobytes()
            members.append(
                Member(each["name"], load_member(each["model"], own), each["model"], own)
            )
        gates = [
            Gate(arrays[f"{name}.hidden"], arrays[f"{name}.output"])
            for name in ("whole", "first", "second")
        ]
        return MixtureModel(members, Gates(*gates), description["fitted_on"])

    def description(self) -> dict[str, Any]:
        members = [{"name": each.name, "model": each.description} for each in self.members]
        return {"kind": "mixture", "members": members, "fitted_on": self.fitted_on}

    def weights(self) -> bytes:
        arrays: dict[str, Any] = {
            f"{name}.{layer}": values
            for name, gate in vars(self.gates).items()
            for layer, values in vars(gate).items()
        }
        for index, member in enumerate(self.members):
            arrays[f"member.{index}"] = np.frombuffer(member.weights, np.uint8)
        return safetensors.numpy.save(arrays)

    def conditions(self, tokens: Ids) -> dict[str, Any]:
        crossed = tokens_sha256(tokens) == self.fitted_on
        return {"mixing": "cross-fitted" if crossed else "fitted on validation"}

    def for_halves(self) -> list["MixtureModel"]:
        """For pieces of the validation text's first and second half: each has the other's gate."""
        gates = (Gates(each, each, each) for each in (self.gates.second, self.gates.first))
        return [MixtureModel(self.members, each, "") for each in gates]

    def windows(self, window: int, stride: int) -> list[tuple[int, int]]:
        """For each member. Any but the mixture's own holds for all that can see so far."""
        if (window, stride) == (self.window, self.stride):
            return [(model.window, model.stride) for model in self.models]
        return [
            (model.window, model.stride)
            if model.ignores_window or window > (model.max_window or window)
            else (window, stride)
            for model in self.models
        ]

    def log_weights(self, evidence: ExpertOutputs, tokens: Ids) -> Floats:
        if tokens_sha256(tokens) == self.fitted_on:
            return self.gates.crossed(evidence)
        return self.gates.whole.log_weights(evidence)

    def score_sequences(
        self, sequences: Sequence[Ids], window: int, stride: int, batch_size: int | None
    ) -> list[LogProbs]:
        require_mixing_memory(sum(map(len, sequences)), len(self.models))
        if not any(map(len, sequences)):
            return [np.zeros(0, np.float32) for _ in sequences]
        readings = [
            score_by_spans(model, sequences, *spans, batch_size, with_features=True)
            for model, spans in zip(self.models, self.windows(window, stride), strict=True)
        ]
        results = []
        for tokens, *own in zip(sequences, *readings, strict=True):
            evidence = expert_outputs_of(own)
            results.append(log_sum(self.log_weights(evidence, tokens) + evidence.log_probs))
        return results

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        readers = state or [IncrementalReader(model) for model in self.models]
        distributions = [reader.after(tokens) for reader in readers]
        readings = [
            np.concatenate([[0], model.next_features(log_probs, reader.state)], dtype=np.float32)[
                None
            ]
            for model, reader, log_probs in zip(self.models, readers, distributions, strict=True)
        ]
        log_weights = self.gates.whole.log_weights(expert_outputs_of(readings))  # [1, members]
        return log_sum(log_weights + np.stack(distributions, axis=1)), readers


def require_mixing_memory(tokens: int, experts: int) -> None:
    require_memory(
        tokens * experts * _BYTES_PER_TOKEN_AND_MEMBER,
        f"Mixing the predictions for {tokens:,} tokens",
        "Score the text in parts, as `heldout score --per document` does.",
    )
