"""The weights with which a mixture adds up its experts' probabilities, token by token.

They are a softmax over a small net's reading of cues, such as how sure each expert is. No cue
depends on the token that is being predicted, so the mixture sums to one as its experts do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

_HIDDEN = 32
_SLICE = 1 << 16  # tokens at once, to bound the temporary arrays
_PRIOR = 1.0  # the precision of a normal prior on the gate's numbers
_TALLY_PRIOR = -3.0  # the logit with which a tally starts, beside a trained model's 0
_STEPS, _BATCH, _RATE = 400, 512, 0.02
# Online, each step takes the newest tokens and a draw of older ones.
_NEWEST, _OLDER, _ONLINE_RATE = 32, 160, 0.015


@dataclass(frozen=True)
class ExpertOutputs:
    log_probs: Floats  # [tokens, experts], of the tokens that came
    cues: Floats  # [tokens, cues], each of a size near 1
    # [tokens, experts], added to the gate's logits. Minus infinity leaves an expert out.
    priors: Floats

    def __len__(self) -> int:
        return len(self.log_probs)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "ExpertOutputs":
        return ExpertOutputs(self.log_probs[rows], self.cues[rows], self.priors[rows])

    @staticmethod
    def of_shares(shares: Floats, cues: Floats) -> "ExpertOutputs":
        """Of experts that tally earlier tokens. A share is NaN where the tally is empty."""
        with np.errstate(divide="ignore"):
            log_probs = np.log(np.nan_to_num(shares))
        priors = np.where(np.isnan(shares), -np.inf, _TALLY_PRIOR).astype(np.float32)
        return ExpertOutputs(log_probs, np.nan_to_num(cues), priors)

    @staticmethod
    def side_by_side(parts: Sequence["ExpertOutputs"]) -> "ExpertOutputs":
        arrays = zip(*(vars(each).values() for each in parts), strict=True)
        return ExpertOutputs(*(np.concatenate(each, axis=1) for each in arrays))


@dataclass(frozen=True)
class Gate:
    hidden: Floats  # [1 + cues, hidden]
    output: Floats  # [1 + cues + hidden, experts]

    @staticmethod
    def untrained(evidence: ExpertOutputs) -> "Gate":
        inputs, experts = 1 + evidence.cues.shape[1], evidence.log_probs.shape[1]
        hidden = np.random.default_rng(0).normal(0, inputs**-0.5, (inputs, _HIDDEN))
        return Gate(hidden.astype(np.float32), np.zeros((inputs + _HIDDEN, experts), np.float32))

    def log_weights(self, evidence: ExpertOutputs) -> Floats:
        starts = range(0, len(evidence) or 1, _SLICE)
        return np.concatenate([self._forward(evidence[at : at + _SLICE])[0] for at in starts])

    def _forward(self, evidence: ExpertOutputs) -> tuple[Floats, Floats]:
        inputs = np.concatenate([np.ones((len(evidence), 1), np.float32), evidence.cues], axis=1)
        features = np.concatenate([inputs, np.maximum(inputs @ self.hidden, 0)], axis=1)
        logits = features @ self.output + evidence.priors
        return logits - log_sum(logits)[:, None], features

    def gradients(self, evidence: ExpertOutputs) -> tuple[Floats, Floats]:
        """Of the mixture's mean loss, for `hidden` and `output`."""
        log_weights, features = self._forward(evidence)
        joint, inputs = log_weights + evidence.log_probs, len(self.hidden)
        # A logit's gradient is its expert's weight, less its share of the token's probability.
        errors = (np.exp(log_weights) - np.exp(joint - log_sum(joint)[:, None])) / len(evidence)
        behind = (errors @ self.output[inputs:].T) * (features[:, inputs:] > 0)
        return features[:, :inputs].T @ behind, features.T @ errors


def log_sum(values: Floats) -> Floats:
    """The logarithm of the sum of the exponentials, along the last axis."""
    largest = values.max(-1)
    return np.asarray(largest + np.log(np.exp(values - largest[..., None]).sum(-1)))


class _Learner:
    """Adam, with a normal prior on the gate's numbers, so that a short text cannot overfit it."""

    def __init__(self, gate: Gate) -> None:
        self.gate, self._steps = gate, 0
        self._moments = [np.zeros((2, *each.shape), np.float32) for each in vars(gate).values()]

    def step(self, batch: ExpertOutputs, rate: float, tokens_seen: int) -> None:
        self._steps += 1
        rate *= (1 - 0.999**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        parts = zip(
            vars(self.gate).values(), self.gate.gradients(batch), self._moments, strict=True
        )
        for values, gradient, (mean, square) in parts:
            gradient[1:] += values[1:] * (_PRIOR / tokens_seen)  # the first row holds biases
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            values -= rate * mean / (np.sqrt(square) + 1e-6)


def fit_gate(evidence: ExpertOutputs) -> Gate:
    learner, random = _Learner(Gate.untrained(evidence)), np.random.default_rng(0)
    for step in range(_STEPS):
        batch = evidence[random.integers(len(evidence), size=_BATCH)]
        learner.step(batch, _RATE * (1 - step / _STEPS), len(evidence))
    return learner.gate


def mix_online(evidence: ExpertOutputs) -> Floats:
    """The mixture's log-probabilities, by a gate that learns from each stretch after scoring it."""
    learner, random = _Learner(Gate.untrained(evidence)), np.random.default_rng(0)
    result = np.empty(len(evidence), np.float32)
    for start in range(0, len(evidence), _NEWEST):
        if start:
            newest, older = np.arange(start - _NEWEST, start), random.integers(start, size=_OLDER)
            batch = evidence[np.concatenate([newest, older])]
            learner.step(batch, _ONLINE_RATE / (1 + start / 2000) ** 0.5, start)
        stretch = evidence[start : start + _NEWEST]
        result[start : start + _NEWEST] = log_sum(
            learner.gate.log_weights(stretch) + stretch.log_probs
        )
    return result
