"""The gate of a mixture of experts, which weights the experts' probabilities token by token.

It is a small MLP with a softmax over the experts. Its inputs, the gate features, say such things as
how confident each expert is. No feature depends on the token that is being predicted, so the
mixture sums to one as its experts do. This module needs only NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

_HIDDEN_UNITS = 32
_TOKENS_AT_ONCE = 1 << 16  # this bounds the temporary arrays
_PRIOR_PRECISION = 1.0  # of a normal prior on the gate's weights
_CACHE_PRIOR_LOGIT = -3.0  # a cache expert's initial logit, where a trained model's is 0
_STEPS, _BATCH_SIZE, _LEARNING_RATE = 400, 512, 0.02
# Each step of online learning takes the newest tokens, and replays a sample of older ones.
_NEW_TOKENS, _REPLAYED_TOKENS, _ONLINE_LEARNING_RATE = 32, 160, 0.015


@dataclass(frozen=True)
class ExpertOutputs:
    """What the experts give for each token of a text, which is all that the gate sees.

    For a next token that is not known yet, `log_probs` has one more axis in front: the vocabulary.
    """

    log_probs: Floats  # [tokens, experts], of the target tokens
    features: Floats  # [tokens, features], scaled to about 1
    # [tokens, experts], added to the gate's logits. Minus infinity leaves an expert out.
    prior_logits: Floats

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | NDArray[np.integer]) -> "ExpertOutputs":
        return ExpertOutputs(self.log_probs[rows], self.features[rows], self.prior_logits[rows])

    @staticmethod
    def from_cache_probs(probs: Floats, features: Floats) -> "ExpertOutputs":
        """Wrap cache experts' probabilities [tokens, experts], which are NaN for an empty cache."""
        with np.errstate(divide="ignore"):
            log_probs = np.log(np.nan_to_num(probs))
        prior_logits = np.where(np.isnan(probs), -np.inf, _CACHE_PRIOR_LOGIT).astype(np.float32)
        return ExpertOutputs(log_probs, np.nan_to_num(features), prior_logits)

    @staticmethod
    def left_out(tokens: int, experts: int, features: int) -> "ExpertOutputs":
        """Return the outputs of experts that have not begun to predict."""
        probs = np.full((tokens, experts), np.nan, np.float32)
        return ExpertOutputs.from_cache_probs(probs, np.zeros((tokens, features), np.float32))

    @staticmethod
    def concatenate(parts: Sequence["ExpertOutputs"]) -> "ExpertOutputs":
        """Join the outputs of different experts for the same tokens."""
        arrays = zip(*(vars(each).values() for each in parts), strict=True)
        return ExpertOutputs(*(np.concatenate(each, axis=1) for each in arrays))


@dataclass(frozen=True)
class Gate:
    """An MLP with one hidden layer and a skip connection. Each matrix's first row is its bias."""

    hidden: Floats  # [1 + features, hidden]
    output: Floats  # [1 + features + hidden, experts]

    @staticmethod
    def untrained(outputs: ExpertOutputs) -> "Gate":
        inputs, experts = 1 + outputs.features.shape[1], outputs.log_probs.shape[1]
        hidden = np.random.default_rng(0).normal(0, inputs**-0.5, (inputs, _HIDDEN_UNITS))
        output = np.zeros((inputs + _HIDDEN_UNITS, experts), np.float32)
        return Gate(hidden.astype(np.float32), output)

    def log_weights(self, outputs: ExpertOutputs) -> Floats:
        """Return the logarithms of the experts' weights, [tokens, experts]."""
        starts = range(0, len(outputs) or 1, _TOKENS_AT_ONCE)
        parts = [self._forward(outputs[at : at + _TOKENS_AT_ONCE])[0] for at in starts]
        return np.concatenate(parts)

    def mix(self, outputs: ExpertOutputs) -> Floats:
        """Return the mixture's log-probability for each row of `outputs.log_probs`."""
        return logsumexp(self.log_weights(outputs) + outputs.log_probs)

    def _forward(self, outputs: ExpertOutputs) -> tuple[Floats, Floats]:
        inputs = np.concatenate([np.ones((len(outputs), 1), np.float32), outputs.features], axis=1)
        activations = np.concatenate([inputs, np.maximum(inputs @ self.hidden, 0)], axis=1)
        logits = activations @ self.output + outputs.prior_logits
        return logits - logsumexp(logits)[:, None], activations

    def gradients(self, outputs: ExpertOutputs) -> tuple[Floats, Floats]:
        """Return the gradients of the mixture's mean loss with respect to `hidden` and `output`."""
        log_weights, activations = self._forward(outputs)
        joint, inputs = log_weights + outputs.log_probs, len(self.hidden)
        # A logit's gradient is its expert's weight, less its share of the token's probability.
        shares = np.exp(joint - logsumexp(joint)[:, None])
        logit_grads = (np.exp(log_weights) - shares) / len(outputs)
        hidden_grads = (logit_grads @ self.output[inputs:].T) * (activations[:, inputs:] > 0)
        return activations[:, :inputs].T @ hidden_grads, activations.T @ logit_grads


def logsumexp(values: Floats) -> Floats:
    """Return the logarithm of the sum of the exponentials, along the last axis."""
    largest = values.max(-1)
    return np.asarray(largest + np.log(np.exp(values - largest[..., None]).sum(-1)))


class _Adam:
    """Adam with an L2 penalty that fades as tokens are seen, so a short text cannot overfit."""

    def __init__(self, gate: Gate) -> None:
        self.gate, self._steps = gate, 0
        self._moments = [np.zeros((2, *each.shape), np.float32) for each in vars(gate).values()]

    def step(self, batch: ExpertOutputs, lr: float, tokens_seen: int) -> None:
        self._steps += 1
        # This is Adam's bias correction, for betas of 0.9 and 0.999.
        lr *= (1 - 0.999**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        layers, gradients = vars(self.gate).values(), self.gate.gradients(batch)
        for values, gradient, (mean, square) in zip(layers, gradients, self._moments, strict=True):
            # The biases, in the first row, have no penalty.
            gradient[1:] += values[1:] * (_PRIOR_PRECISION / tokens_seen)
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            values -= lr * mean / (np.sqrt(square) + 1e-6)


def fit_gate(outputs: ExpertOutputs) -> Gate:
    """Train a gate to minimise the mixture's loss on these tokens."""
    optimizer, random = _Adam(Gate.untrained(outputs)), np.random.default_rng(0)
    for step in range(_STEPS):
        batch = outputs[random.integers(len(outputs), size=_BATCH_SIZE)]
        optimizer.step(batch, _LEARNING_RATE * (1 - step / _STEPS), len(outputs))
    return optimizer.gate


def mix_online(outputs: ExpertOutputs) -> Floats:
    """Return the mixture's log-probabilities. The gate trains on each chunk after scoring it."""
    optimizer, random = _Adam(Gate.untrained(outputs)), np.random.default_rng(0)
    result = np.empty(len(outputs), np.float32)
    for start in range(0, len(outputs), _NEW_TOKENS):
        if start:
            newest = np.arange(start - _NEW_TOKENS, start)
            older = random.integers(start, size=_REPLAYED_TOKENS)
            batch = outputs[np.concatenate([newest, older])]
            optimizer.step(batch, _ONLINE_LEARNING_RATE / (1 + start / 2000) ** 0.5, start)
        chunk = slice(start, start + _NEW_TOKENS)
        result[chunk] = optimizer.gate.mix(outputs[chunk])
    return result
