"""A pointer that lets the output layer copy a token from the window (Merity et al., 2016)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_SCORE_SCALE = 8.0  # the score of two equal hidden vectors at the start of training
_SENTINEL_BIAS = 7.0  # with this, the softmax starts with most of the probability
_RECENCY, _RECENCY_OFFSET = 0.5, 10.0  # a position starts with the weight (distance + 10) ** -0.5
_TINY = 1e-30  # keeps the gradient of a logarithm finite


class Copying(NamedTuple):
    """The pointer's share of the predictions at some positions. Each tensor is [..., time].

    `weights` sums to one over the window. Its first column is the weight of the softmax over the
    vocabulary. Each other column is the probability of copying that column of `tokens`.
    """

    weights: Tensor
    tokens: Tensor

    def at(self, index: Tensor | slice) -> "Copying":
        """Select positions, with the index that selects their hidden vectors."""
        return Copying(self.weights[index], self.tokens[index])

    def mix_targets(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        """Mix the softmax's log-probabilities [n] of `targets` [n] with those of copying them."""
        is_target = self.tokens == targets.view(*self.tokens.shape[:-1], 1)
        is_target[..., 0] = False
        copied = torch.where(is_target, self.weights, 0.0).sum(-1).flatten()
        return self._mix(log_probs[:, None], copied[:, None])[:, 0]

    def mix_distribution(self, log_probs: Tensor) -> Tensor:
        """Mix the softmax's log-probabilities [n, vocab_size] with those of copying."""
        weights, tokens = (each[..., 1:].flatten(0, -2) for each in self)
        return self._mix(log_probs, torch.zeros_like(log_probs).scatter_add(1, tokens, weights))

    def _mix(self, log_probs: Tensor, copied: Tensor) -> Tensor:
        softmax_weight = self.weights[..., :1].flatten(0, -2)
        return torch.logaddexp(log_probs + (softmax_weight + _TINY).log(), (copied + _TINY).log())


class Pointer(nn.Module):
    """Attends to the earlier hidden vectors in the window, and copies the token after each.

    A name or a rare word is likely to come again soon, and a small net cannot learn to repeat it
    through the softmax. The key for each token is the hidden vector before it. The window's first
    token has none, so a learned sentinel takes its place, whose weight goes to the softmax.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.eye(width))
        self.sentinel = nn.Parameter(torch.zeros(width))
        self.sentinel_bias = nn.Parameter(torch.tensor([_SENTINEL_BIAS]))
        self.recency = nn.Parameter(torch.tensor([_RECENCY]))

    def forward(self, hidden: Tensor, tokens: Tensor, first: int = 0) -> Copying:
        """Point from each position, starting at `first`, of a window that the net has read.

        `hidden` is [batch, time, width] and `tokens` is [batch, time]. The result is
        [batch, time - first, time].
        """
        batch, time, width = hidden.shape
        keys = torch.cat([self.sentinel.to(hidden.dtype).expand(batch, 1, -1), hidden[:, :-1]], 1)
        queries = nn.functional.linear(hidden[:, first:], self.query)
        positions = torch.arange(time, device=hidden.device)
        distance = positions[first:, None] - positions  # [queries, keys]
        bias = -self.recency * (distance.abs() + _RECENCY_OFFSET).log()
        bias = torch.where(positions == 0, self.sentinel_bias, bias)
        bias = bias.masked_fill(distance < 0, -torch.inf).to(queries.dtype)
        scores = torch.baddbmm(bias, queries, keys.mT, alpha=_SCORE_SCALE / width)
        return Copying(scores.softmax(-1, torch.float32), tokens[:, None].expand_as(scores))
