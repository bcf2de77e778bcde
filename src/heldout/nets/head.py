"""Turns any net's hidden vectors into an exactly normalised distribution over the vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.pointer import Copying, Pointer
from heldout.nets.tensors import LOGITS_AT_ONCE, in_chunks, product_dtype, to_device
from heldout.support.errors import require, require_fraction

CONFIDENCE_FEATURES = 3  # the number of columns of `confidence_features`
_ALIGNMENT = 8  # a GPU's fast half-precision products need rows of a multiple of this length
# In training, each cluster's rows are padded to a positive multiple of this. A CPU keeps a kernel
# for each shape, and the compiler would make another graph for a cluster of no row or one.
_ROW_MULTIPLE = 16
_PLAIN_STD = 0.02
_PADDING = -100  # the target that cross_entropy ignores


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


class Clusters(NamedTuple):
    """Where the targets [n] lie in an adaptive softmax."""

    entries: Tensor  # [n]: each target's entry in the first softmax
    rows: list[Tensor]  # for each tail cluster, the indices of the targets that are in it
    within: list[Tensor]  # and their entries in its own softmax
    is_fixed: bool  # whether each cluster is padded to n rows, so that its shape never changes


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
        self._ranks_on_host: Tensor | None = None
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
            self.ranks, self._ranks_on_host = order.argsort(), None
        if not self.has_bias:
            return
        unigram = (counts + 1.0) / (counts + 1.0).sum()
        self.bias.copy_(unigram.log())
        if self.gate_bias is not None:
            shares = torch.stack([cluster.sum() for cluster in unigram.split(self.sizes)])
            self.gate_bias.copy_(shares[1:].log())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        weights, prefix, *_ = args
        if f"{prefix}ranks" in weights:  # only a buffer that exists is loaded
            self.ranks = torch.arange(len(self.bias), device=self.bias.device)
        super()._load_from_state_dict(*args, **kwargs)
        self._ranks_on_host = None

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
        log_probs, *tails = [
            self._logits(hidden, *layer).log_softmax(-1, torch.float32) for layer in self._layers()
        ]
        if tails:
            first, *gates = log_probs.split([self.sizes[0], *[1] * len(tails)], 1)
            log_probs = torch.cat([first, *map(torch.add, gates, tails)], 1)
        log_probs = log_probs if self.ranks is None else log_probs[:, self.ranks]
        return copying.mix_distribution(log_probs) if copying else log_probs

    @torch.no_grad()
    def confidence(self, hidden: Tensor, copying: Copying | None = None) -> Tensor:
        """Return `confidence_features` of the first softmax, which is cheap in any vocabulary."""
        size, logits = self.sizes[0], self._logits(hidden, *self._layers()[0])
        if not copying:
            return confidence_features(logits.float().softmax(-1), size)
        _, entries, _ = self._locate(copying.tokens, self.ranks)
        copying = copying._replace(tokens=entries)
        log_probs = copying.mix_distribution(logits.float().log_softmax(-1))
        return confidence_features(log_probs.exp(), size)

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        copying: Copying | None = None,
        clusters: Clusters | None = None,
    ) -> Tensor:
        """Return the log-probabilities [n] of targets [n], from hidden vectors [n, width].

        Without `clusters`, an adaptive softmax waits for the GPU to read the targets.
        """
        first, *tails = self._layers()
        if not tails:
            log_probs = self._score(hidden, targets, *first)
        else:
            entries, rows, within, is_fixed = clusters or self.clusters(targets.cpu())
            indices = torch.cat(rows)
            parts = hidden.index_select(0, indices).split([each.shape[0] for each in rows])
            # The compiler would make a graph for each number of chunks.
            whole = torch.compiler.is_compiling() and not is_fixed
            scores = [
                self._score(part, own, *layer, whole=whole)
                for part, own, layer in zip(parts, within, tails, strict=True)
            ]
            log_probs = self._score(hidden, entries, *first).index_add(
                0, indices, torch.cat(scores)
            )
        return copying.mix_targets(log_probs, targets) if copying else log_probs

    def _score(
        self, hidden: Tensor, targets: Tensor, weight: Tensor, bias: Tensor, whole: bool = False
    ) -> Tensor:
        """Return the log-probabilities [n] of the targets in one softmax."""
        size, is_half = len(weight), product_dtype(hidden).itemsize == 2
        if is_half and (padding := -size % _ALIGNMENT):  # whose logits of -inf take no probability
            weight = F.pad(weight, (0, 0, 0, padding))
            bias = F.pad(bias, (0, padding), value=-torch.inf)

        def score(hidden: Tensor, targets: Tensor) -> Tensor:
            logits = F.linear(hidden, weight, bias)
            return _log_probs(
                self.transform(logits[:, :size]) if self.transform else logits, targets
            )

        rows = max(1, LOGITS_AT_ONCE * (2 if is_half else 1) // size)
        if whole or hidden.shape[0] <= rows:
            return score(hidden, targets)
        return in_chunks(score, rows, hidden, targets)

    def clusters(self, targets: Tensor, is_fixed: bool = False) -> Clusters:
        """Sort targets [n] that are on the host into clusters, and send those to the device."""
        if self.ranks is not None and self._ranks_on_host is None:
            self._ranks_on_host = self.ranks.cpu()
        ranks, entries, numbers = self._locate(targets, self._ranks_on_host)
        rows, within = [], []
        for number, cutoff in enumerate(self.cutoffs[1:-1], 1):
            own = (numbers == number).nonzero()[:, 0]
            padding = _ROW_MULTIPLE - len(own) % _ROW_MULTIPLE if self.training else 0
            padding = len(targets) - len(own) if is_fixed else padding
            rows.append(torch.cat([own, torch.arange(padding, device="cpu") % len(targets)]))
            within.append(F.pad(ranks[own] - cutoff, (0, padding), value=_PADDING))
        device = self.bias.device
        rows, within = ([to_device(each, device) for each in group] for group in (rows, within))
        return Clusters(to_device(entries, device), rows, within, is_fixed)

    def _locate(self, tokens: Tensor, all_ranks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Return each token's rank, its entry in the first softmax, and its cluster's number."""
        ranks = tokens if all_ranks is None else all_ranks[tokens]
        numbers = sum((ranks >= cutoff for cutoff in self.cutoffs[1:-1]), torch.zeros_like(ranks))
        return ranks, torch.where(numbers == 0, ranks, self.sizes[0] + numbers - 1), numbers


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

    def forward(self, logits: Tensor, targets: Tensor, *_: None) -> Tensor:
        return _log_probs(logits.float(), targets)


def confidence_features(probs: Tensor, tokens: int) -> Tensor:
    """Return a net's gate features [n, 3] for a mixture, from probabilities [n, tokens + clusters].

    They are the highest probability, the square root of the entropy, and the tail clusters' mass.
    """
    entropy = torch.special.entr(probs).sum(-1)
    return torch.stack([probs.amax(-1), entropy.sqrt(), probs[:, tokens:].sum(-1)], -1)


def _log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    # The softmax sums in float32 in any case. A float32 copy of the logits, which autocast would
    # make, only doubles the memory traffic.
    with torch.autocast(logits.device.type, enabled=False):
        return -F.cross_entropy(logits, targets, reduction="none", ignore_index=_PADDING).float()
