"""Turns any net's hidden vectors into an exactly normalised distribution over the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from heldout.support.errors import require, require_fraction

# The most logits that training holds at once: half a gigabyte in float32, and about three times
# that with their gradients.
LOGITS_AT_ONCE = 1 << 27
# The most scores [batch, time, time] that the pointer holds at once on a CPU, where larger arrays
# are slower too. A GPU holds LOGITS_AT_ONCE of them.
SCORES_AT_ONCE = 1 << 22
CONFIDENCE_FEATURES = 3  # the number of columns of `confidence_features`
_ROW_MULTIPLE = 64
_SCORE_SCALE = 8.0  # the score of two equal hidden vectors at the start of training
_SENTINEL_BIAS = 7.0  # with this, the softmax starts with most of the probability
_RECENCY, _RECENCY_OFFSET = 0.5, 10.0  # a position starts with the weight (distance + 10) ** -0.5
_PLAIN_STD = 0.02
_TINY = 1e-30  # keeps the gradient of a logarithm finite


@dataclass(frozen=True)
class HeadSettings:
    """The keys of `model.head`."""

    tied: bool = False
    cutoffs: Sequence[int] = (512, 1000, 2000, 4000, 8000, 16000, 24000)
    dropout: float = 0.0
    pointer: bool | Literal["auto"] = "auto"  # "auto" is true for a net that is not recurrent
    bias: bool = True  # without one, an untied weight starts at random, as in GPT-2

    def __post_init__(self) -> None:
        require_fraction("model.head.", dropout=self.dropout)
        require(
            all(low < high for low, high in pairwise([0, *self.cutoffs])),
            f"model.head.cutoffs must rise from above 0, as [500,2000] does: {self.cutoffs}.",
        )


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


class _ChunkedCopying(NamedTuple):
    """The same for windows whose weights are too many to hold. It makes them a chunk at a time."""

    pointer: "Pointer"
    queries: Tensor  # [batch, time, width], or fewer positions that end where the window does
    keys: Tensor  # [batch, time, width]
    tokens: Tensor  # [batch, time]
    barred: Tensor | None  # [batch, time]: the tokens that are not copied
    selected: Tensor  # rising indices into `tokens.flatten()`

    def at(self, index: Tensor | slice) -> "_ChunkedCopying":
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
            positions, visible = indices % time, (slice(row, row + 1), slice(last + 1))
            queries = self.queries[row, positions - time][None]
            barred = None if self.barred is None else self.barred[visible]
            whole = self.pointer.attend(
                queries, positions, self.keys[visible], self.tokens[visible], barred
            )
            return mix(whole, *own)

        # A chunk lies within one window, and needs only the keys up to its own end.
        length = max(1, scores_at_once(self.keys) // 4 // time)
        chunk_ids = selected - selected % time % length
        sizes = chunk_ids.unique_consecutive(return_counts=True)[1].tolist()
        return _joined(mix_chunk, sizes, selected, *arguments)


Copying = _WholeCopying | _ChunkedCopying


def scores_at_once(like: Tensor) -> int:
    return LOGITS_AT_ONCE if like.is_cuda else SCORES_AT_ONCE


def _joined(function: Callable[..., Tensor], sizes: int | list[int], *rows: Tensor) -> Tensor:
    """Apply `function` to chunks of the rows. The backward pass computes each chunk again."""
    if torch.is_grad_enabled():
        function = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([*map(function, *(each.split(sizes) for each in rows))])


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
        queries = F.linear(hidden[:, first:], self.query)
        positions = torch.arange(first, time, device=hidden.device)
        barred = None
        if self.uncopied_id is not None and not self.training:
            barred = F.pad(tokens[:, 1:] == self.uncopied_id, (1, 0))  # never the sentinel
        if batch * (time - first) * time <= scores_at_once(hidden):
            return self.attend(queries, positions, keys, tokens, barred)
        selected = torch.arange(batch, device=hidden.device)[:, None] * time + positions
        return _ChunkedCopying(self, queries, keys, tokens, barred, selected)

    def attend(
        self, queries: Tensor, at: Tensor, keys: Tensor, tokens: Tensor, barred: Tensor | None
    ) -> _WholeCopying:
        """Return the weights [batch, n, time] of the queries at the positions `at` [n]."""
        positions = torch.arange(keys.shape[1], dtype=torch.float32, device=keys.device)
        distance = at[:, None] - positions  # [queries, keys]
        bias = -self.recency * (distance.abs() + _RECENCY_OFFSET).log()
        bias = torch.where(positions == 0, self.sentinel_bias, bias)
        bias = bias.masked_fill(distance < 0, -torch.inf).to(queries.dtype)
        bias = bias if barred is None else torch.where(barred[:, None], -torch.inf, bias)
        scores = torch.baddbmm(bias, queries, keys.mT, alpha=_SCORE_SCALE / keys.shape[2])
        return _WholeCopying(scores.softmax(-1, torch.float32), tokens[:, None].expand_as(scores))


class Head(nn.Module):
    """The output layer: a softmax, or with cutoffs an adaptive softmax (Grave et al., 2017).

    Ids run from frequent to rare, and the cutoffs divide them into clusters. The first softmax
    chooses among the first cluster's tokens and the other clusters; a second chooses within the
    cluster. Most targets need only the first, so a large vocabulary costs little. Every token keeps
    a full-width vector, which lets the head be tied to the embedding. Where a tokenizer's ids have
    another order, `ranks` maps each id to its frequency rank, by which the head's rows are ordered.
    `gate_weight` and `gate_bias` give the first softmax's logits for the other clusters.

    A head with a `pointer` can also copy a token from the window. The caller, which has the whole
    window, runs the pointer and passes its result as `copying`. `transform` maps the logits of each
    softmax to new ones, as a soft cap does.
    """

    ranks: Tensor | None
    bias: Tensor

    def __init__(
        self,
        embedding: nn.Embedding,
        width: int,
        settings: HeadSettings,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("ranks", None)
        self.tied, self.has_bias, self.transform = settings.tied, settings.bias, transform
        vocab_size = embedding.num_embeddings
        require(
            not settings.tied or embedding.embedding_dim == width,
            "model.head.tied needs a net whose output is as wide as its embedding.",
        )
        self.cutoffs = [0, *(each for each in settings.cutoffs if each < vocab_size), vocab_size]
        self.sizes = [high - low for low, high in pairwise(self.cutoffs)]
        tails = len(self.sizes) - 1
        self.weight = embedding.weight
        if not settings.tied:
            self.weight = nn.Parameter(torch.zeros(vocab_size, width))
            if not settings.bias:
                nn.init.normal_(self.weight, std=_PLAIN_STD)
        if settings.bias:
            self.bias = nn.Parameter(torch.zeros(vocab_size))
        else:  # callers read the network's device from it
            self.register_buffer("bias", torch.zeros(vocab_size), persistent=False)
        self.gate_weight = nn.Parameter(torch.zeros(tails, width)) if tails else None
        self.gate_bias = nn.Parameter(torch.zeros(tails)) if tails else None
        self.pointer = Pointer(width) if settings.pointer else None

    @torch.no_grad()
    def init_from_unigram_counts(self, counts: Tensor, are_ranked: bool = True) -> None:
        """Set the biases to the unigram model, which would take hundreds of steps to learn.

        `are_ranked` says whether the ids already run from frequent to rare.
        """
        if not are_ranked and self.gate_bias is not None:
            counts, order = counts.sort(descending=True, stable=True)
            self.ranks = order.argsort()
        if not self.has_bias:
            return
        unigram = (counts + 1.0) / (counts + 1.0).sum()
        self.bias.copy_(unigram.log())
        if self.gate_bias is not None:
            shares = torch.stack([cluster.sum() for cluster in unigram.split(self.sizes)])
            self.gate_bias.copy_(shares[1:].log())

    def table(self) -> Tensor:
        """Return the output embeddings [vocab_size, width], ordered from frequent to rare."""
        if self.ranks is None or not self.tied:
            return self.weight
        # A tied weight is the input embedding, which is ordered by id.
        ids = torch.arange(len(self.ranks), device=self.ranks.device)
        return self.weight.index_select(0, ids.scatter(0, self.ranks, ids))

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return the weight and the bias of the first softmax, and then of each tail cluster's."""
        bias = self.bias if self.has_bias else torch.zeros_like(self.bias)
        if self.gate_weight is None or self.gate_bias is None:
            return [(self.weight, bias)]
        first, *tails = zip(self.table().split(self.sizes), bias.split(self.sizes), strict=True)
        gates = self.gate_weight, self.gate_bias
        return [(torch.cat([first[0], gates[0]]), torch.cat([first[1], gates[1]])), *tails]

    def _logits(self, hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        logits = F.linear(hidden, weight, bias)
        return self.transform(logits) if self.transform else logits

    def logits(self, hidden: Tensor, copying: Copying | None = None) -> Tensor:
        """Return logits [n, vocab_size] whose softmax is `distribution`, for a user's loss.

        With clusters or a pointer, their log-sum-exp is that of the first softmax.
        """
        first = self._logits(hidden, *self._layers()[0]).float()
        if self.gate_weight is None and not copying:
            return first
        return self.distribution(hidden, copying) + first.logsumexp(-1, keepdim=True)

    def distribution(self, hidden: Tensor, copying: Copying | None = None) -> Tensor:
        """Return log-probabilities [n, vocab_size] from hidden vectors [n, width]."""
        first, *tails = (self._logits(hidden, *e).float().log_softmax(-1) for e in self._layers())
        gates = first[:, self.sizes[0] :].unbind(1)
        parts = [gate[:, None] + tail for gate, tail in zip(gates, tails, strict=True)]
        log_probs = torch.cat([first[:, : self.sizes[0]], *parts], 1)
        log_probs = log_probs if self.ranks is None else log_probs[:, self.ranks]
        return copying.mix_distribution(log_probs) if copying else log_probs

    @torch.no_grad()
    def confidence(self, hidden: Tensor, copying: Copying | None = None) -> Tensor:
        """Return `confidence_features` of the first softmax, which is cheap in any vocabulary."""
        size, logits = self.sizes[0], self._logits(hidden, *self._layers()[0])
        if not copying:
            return confidence_features(logits.float().softmax(-1), size)
        _, entries, _ = self._locate(copying.tokens)
        copying = copying._replace(tokens=entries)
        log_probs = copying.mix_distribution(logits.float().log_softmax(-1))
        return confidence_features(log_probs.exp(), size)

    def forward(self, hidden: Tensor, targets: Tensor, copying: Copying | None = None) -> Tensor:
        """Return the log-probabilities [n] of targets [n], from hidden vectors [n, width]."""
        # Selecting each cluster's rows would synchronise the GPU, or break the compiled graph.
        static_shapes = hidden.is_cuda or torch.compiler.is_compiling()
        rows = max(1, LOGITS_AT_ONCE // (self.cutoffs[-1] if static_shapes else max(self.sizes)))
        score = partial(self._target_log_probs, static_shapes=static_shapes)
        is_small = len(hidden) <= rows
        log_probs = score(hidden, targets) if is_small else _joined(score, rows, hidden, targets)
        return copying.mix_targets(log_probs, targets) if copying else log_probs

    def _target_log_probs(self, hidden: Tensor, targets: Tensor, static_shapes: bool) -> Tensor:
        layers = self._layers()
        if self.gate_weight is None:
            return _log_probs(self._logits(hidden, *layers[0]), targets)
        ranks, entries, clusters = self._locate(targets)
        first = _log_probs(self._logits(hidden, *layers[0]), entries)
        tails = range(1, len(self.sizes))

        def within(tail: int, hidden: Tensor, ranks: Tensor) -> Tensor:
            entries = (ranks - self.cutoffs[tail]).clamp(0, self.sizes[tail] - 1)
            if static_shapes or not torch.is_autocast_enabled("cpu"):
                return _log_probs(self._logits(hidden, *layers[tail]), entries)
            # In half precision a CPU caches a kernel for each shape, which would come to gigabytes.
            extra = -len(hidden) % _ROW_MULTIPLE
            logits = self._logits(F.pad(hidden, (0, 0, 0, extra)), *layers[tail])
            return _log_probs(logits, F.pad(entries, (0, extra)))[: len(hidden)]

        if static_shapes:  # every row passes through every tail cluster
            masked = [within(tail, hidden, ranks) * (clusters == tail) for tail in tails]
            return first + torch.stack(masked).sum(0)
        in_first, *counts = torch.bincount(clusters, minlength=len(self.sizes)).tolist()
        rows = clusters.argsort(stable=True)[in_first:]
        parts = map(within, tails, hidden[rows].split(counts), ranks[rows].split(counts))
        return first.index_add(0, rows, torch.cat(list(parts)))

    def _locate(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's rank, its entry in the first softmax, and its cluster's number."""
        ranks = tokens if self.ranks is None else self.ranks[tokens]
        clusters = sum((ranks >= cutoff for cutoff in self.cutoffs[1:-1]), torch.zeros_like(ranks))
        return ranks, torch.where(clusters == 0, ranks, self.sizes[0] + clusters - 1), clusters


class LogitsHead(nn.Module):
    """The head of a net that outputs logits itself. It has `Head`'s methods, and no weights."""

    bias: Tensor
    weight = ranks = pointer = None

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.sizes = [vocab_size]
        # Callers read the network's device from the head's bias.
        self.register_buffer("bias", torch.zeros(1), persistent=False)

    def logits(self, logits: Tensor, copying: Copying | None = None) -> Tensor:
        return logits.float()

    def distribution(self, logits: Tensor, copying: Copying | None = None) -> Tensor:
        return logits.float().log_softmax(-1)

    def confidence(self, logits: Tensor, copying: Copying | None = None) -> Tensor:
        return confidence_features(logits.detach().float().softmax(-1), self.sizes[0])

    def forward(self, logits: Tensor, targets: Tensor, copying: Copying | None = None) -> Tensor:
        return _log_probs(logits, targets)


def confidence_features(probs: Tensor, tokens: int) -> Tensor:
    """Return a net's gate features [n, 3] for a mixture, from probabilities [n, tokens + clusters].

    They are the highest probability, the square root of the entropy, and the tail clusters' mass.
    """
    entropy = torch.special.entr(probs).sum(-1)
    return torch.stack([probs.amax(-1), entropy.sqrt(), probs[:, tokens:].sum(-1)], -1)


def _log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float(), targets, reduction="none")
