"""The head's pointer, which copies a token from the window."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.tensors import constant, in_chunks, scores_at_once, to_device

_SCORE_SCALE = 8.0  # the score of two equal hidden vectors at the start of training
_SENTINEL_BIAS = 7.0  # with this, the softmax starts with most of the probability
_RECENCY, _RECENCY_OFFSET = 0.5, 10.0  # a position starts with the weight (distance + 10) ** -0.5
_TINY = 1e-30  # keeps the gradient of a logarithm finite


class _WholeCopying(NamedTuple):
    """The pointer's share of the predictions at some positions. Each tensor is [..., time].

    `weights` sums to one over the window. Its first column is the weight of the softmax over the
    vocabulary. Each other column is the probability of copying that column of `tokens`.
    """

    weights: Tensor
    tokens: Tensor

    def at(self, index: Tensor | slice) -> "_WholeCopying":
        """Select positions, with the index that selects their hidden vectors."""
        return _WholeCopying(self.weights[index], self.tokens[index])

    def mix_targets(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        """Mix the softmax's log-probabilities [n] of `targets` [n] with those of copying them."""
        softmax_weight, weights = self.weights.split([1, self.weights.shape[-1] - 1], -1)
        is_target = self.tokens[..., 1:] == targets.view(softmax_weight.shape)
        copied = (weights * is_target).sum(-1).flatten()
        return torch.log(softmax_weight.flatten() * log_probs.exp() + copied + _TINY)

    def mix_distribution(self, log_probs: Tensor) -> Tensor:
        """Mix the softmax's log-probabilities [n, vocab_size] with those of copying."""
        weights, tokens = self.weights.flatten(0, -2), self.tokens.flatten(0, -2)
        softmax_weight, weights = weights.tensor_split([1], 1)
        probs = (softmax_weight * log_probs.exp()).scatter_add_(1, tokens[:, 1:], weights)
        return probs.add_(_TINY).log()


class _ChunkedCopying(NamedTuple):
    """The same for windows whose weights are too many to hold. It makes them a chunk at a time."""

    pointer: "Pointer"
    queries: Tensor  # [batch, time, width], or fewer positions that end where the window does
    keys: Tensor  # [batch, time, width]
    tokens: Tensor  # [batch, time]
    barred: Tensor | None  # [batch, time]: the tokens that are not copied
    selected: Tensor  # rising indices into `tokens.flatten()`, on the host, which cuts the chunks

    def at(self, index: Tensor | slice) -> "_ChunkedCopying":
        index = index.cpu() if isinstance(index, Tensor) else index
        return self._replace(selected=self.selected[index])

    def mix_targets(self, log_probs: Tensor, targets: Tensor) -> Tensor:
        return self._in_chunks(_WholeCopying.mix_targets, log_probs, targets)

    def mix_distribution(self, log_probs: Tensor) -> Tensor:
        return self._in_chunks(_WholeCopying.mix_distribution, log_probs)

    def _in_chunks(self, mix: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # it would compile each chunk's shape anew
            result: Tensor = torch.compiler.disable(self._in_chunks)(mix, *arguments)
            return result
        time, selected = self.tokens.shape[1], self.selected.flatten()

        def mix_chunk(indices: Tensor, *own: Tensor) -> Tensor:
            row, last = divmod(int(indices[-1]), time)
            positions = to_device(indices % time, self.keys.device)
            visible = slice(row, row + 1), slice(last + 1)
            queries = self.queries[row, positions - time][None]
            barred = None if self.barred is None else self.barred[visible]
            keys, tokens = self.keys[visible], self.tokens[visible]
            distances = _Distances.of(positions, last + 1)
            return mix(self.pointer.attend(queries, keys, tokens, distances, barred), *own)

        # A chunk lies within one window, and needs only the keys up to its own end.
        length = max(1, scores_at_once(self.keys) // 4 // time)
        chunk_ids = selected - selected % time % length
        sizes = chunk_ids.unique_consecutive(return_counts=True)[1].tolist()
        return in_chunks(mix_chunk, sizes, selected, *arguments)


Copying = _WholeCopying | _ChunkedCopying


class Pointer(nn.Module):
    """Attends to the earlier hidden vectors in the window, and copies the token after each.

    A name or a rare word is likely to come again soon, and a small net cannot learn to repeat it
    through the softmax (Merity et al., 2016). The key for each token is the hidden vector before
    it. The window's first token has none, so a learned sentinel takes its place, whose weight goes
    to the softmax.
    """

    uncopied_id: int | None = None  # a token that is never copied, which the tokenizer names

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.eye(width))
        self.sentinel = nn.Parameter(torch.zeros(width))
        self.sentinel_bias = nn.Parameter(torch.tensor([_SENTINEL_BIAS]))
        self.recency = nn.Parameter(torch.tensor([_RECENCY]))

    def forward(self, hidden: Tensor, tokens: Tensor, first: int = 0) -> Copying:
        """Point from each position, starting at `first`, of a window that the net has read.

        `hidden` is [batch, time, width] and `tokens` is [batch, time]. The result has the
        positions [batch, time - first].
        """
        batch, time = tokens.shape
        keys = torch.cat([self.sentinel.to(hidden.dtype).expand(batch, 1, -1), hidden[:, :-1]], 1)
        queries = F.linear(hidden[:, first:], self.query) * (_SCORE_SCALE / hidden.shape[2])
        barred = None
        if self.uncopied_id is not None and not self.training:
            barred = F.pad(tokens[:, 1:] == self.uncopied_id, (1, 0))  # never the sentinel
        if batch * (time - first) * time <= scores_at_once(hidden):
            distances = _window_distances(first, time, hidden.device)
            return self.attend(queries, keys, tokens, distances, barred)
        selected = torch.arange(batch * time, device="cpu").view(batch, time)[:, first:]
        return _ChunkedCopying(self, queries, keys, tokens, barred, selected)

    def at_end(self, hidden: Tensor, tokens: Tensor) -> _WholeCopying:
        """Point from the last position alone, as generation does, without copying the keys."""
        _, time, width = hidden.shape
        keys, last = hidden.split_with_sizes([time - 1, 1], 1)
        query, scale = F.linear(last, self.query), _SCORE_SCALE / width  # [batch, 1, width]
        length = 1 << time.bit_length()  # a power of two, so that few tables are needed
        nearness = _window_distances(length - 1, length, hidden.device).features
        bias = self.recency * nearness.narrow(2, length - time + 1, time - 1)[0]
        if self.uncopied_id is not None:
            bias = torch.where(tokens[:, None, 1:] == self.uncopied_id, -torch.inf, bias)
        scores = torch.baddbmm(bias, query, keys.mT, alpha=scale)
        sentinel = torch.add(self.sentinel_bias, query @ self.sentinel, alpha=scale)
        return _WholeCopying(torch.cat([sentinel, scores.squeeze(1)], 1).softmax(1), tokens)

    def attend(
        self, queries: Tensor, keys: Tensor, tokens: Tensor, at: "_Distances", barred: Tensor | None
    ) -> _WholeCopying:
        """Return the weights [batch, n, time] of n queries."""
        factors = torch.cat([self.recency, self.sentinel_bias])[:, None, None]
        bias = ((factors * at.features).sum(0) + at.mask).to(queries.dtype)
        bias = bias if barred is None else torch.where(barred[:, None], -torch.inf, bias)
        scores = torch.baddbmm(bias, queries, keys.mT)
        return _WholeCopying(scores.softmax(-1, torch.float32), tokens[:, None].expand_as(scores))


class _Distances(NamedTuple):
    """What the scores [queries, keys] take from their positions alone."""

    # [2, queries, keys]: minus the logarithm of the distance, and a 1 in its place at the sentinel.
    features: Tensor
    mask: Tensor  # minus infinity for a later key, and otherwise 0

    @staticmethod
    def of(queries: Tensor, keys: int) -> "_Distances":
        positions = torch.arange(keys, dtype=torch.float32, device=queries.device)
        distance, is_sentinel = queries[:, None] - positions, (positions == 0).float()
        nearness = (distance.abs() + _RECENCY_OFFSET).log() * (is_sentinel - 1)
        features = torch.stack([nearness, is_sentinel.expand_as(nearness)])
        return _Distances(features, torch.where(distance < 0, -torch.inf, 0.0))


@constant
def _window_distances(first: int, time: int, device: torch.device) -> _Distances:
    return _Distances.of(torch.arange(first, time, device=device), time)
