"""The layers from which the transformer, Llama and GPT-2 are built."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Literal, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.fused import rotate, squared_relu
from heldout.nets.tensors import SCORES_AT_ONCE, constant, extended, uses_onednn
from heldout.support.errors import require, require_fraction, require_positive

# What one block remembers of earlier tokens, so that generation runs only the new ones through it,
# such as the attention's "keys" and "values". It starts empty, and the block updates it in place.
KVCache = dict[str, Tensor]
NormKind = Literal["rms", "layer"]
Constructor = TypeVar("Constructor", bound=Callable[..., None])


def make_norm(kind: NormKind, width: int, bias: bool = False) -> nn.Module:
    """Return a norm with a learned gain. Its epsilon is transformers' for Llama or for GPT-2."""
    return nn.RMSNorm(width, 1e-6) if kind == "rms" else nn.LayerNorm(width, 1e-5, bias=bias)


@contextmanager
def normal_init(std: float) -> Iterator[None]:
    """Let new linear layers and embeddings start from N(0, std), with biases of zero.

    Unlike a pass over the finished net, this leaves alone a part that initialises itself.
    """

    def reset(layer: nn.Linear | nn.Embedding) -> None:
        nn.init.normal_(layer.weight, std=std)
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            nn.init.zeros_(layer.bias)

    linear, embedding = cast(Any, (nn.Linear, nn.Embedding))
    usual = linear.reset_parameters, embedding.reset_parameters
    linear.reset_parameters = embedding.reset_parameters = reset
    try:
        yield
    finally:
        linear.reset_parameters, embedding.reset_parameters = usual


def _with_switches(constructor: Constructor) -> Constructor:
    """Add the net's switches that a subclass does not pass on, which `build_part` has attached."""

    @wraps(constructor)
    def construct(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
        constructor(self, *arguments, **vars(self).pop("net_switches", {}) | keywords)

    return cast(Constructor, construct)


class RotaryEmbedding(nn.Module):
    """Rotates each pair of channels by an angle that grows with its position (Su et al., 2021).

    The pairs are neighbours, as in Meta's Llama and in GGUF. transformers pairs the two halves of a
    head instead, which is the same after a permutation of the rows of the queries and keys.
    With a `base` of None, nothing is rotated.
    """

    def __init__(self, base: float | None = 1000) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        """Rotate queries or keys [batch, heads, time, head_width], from position `start`."""
        if self.base is None:
            return x
        end, head_width = start + x.shape[2], x.shape[3]
        # The length is a power of two, so that generation needs few tables.
        table = 1 << (end - 1).bit_length(), head_width, self.base, x.device
        if start and x.dtype == torch.float32 and not x.requires_grad:  # fewest calls, to generate
            return (x.view(torch.complex64) * _turns(*table)[start:end]).view(torch.float32)
        pairs = x.transpose(1, 2).unflatten(-1, (-1, 2))
        return rotate(pairs, _rotations(*table)[start:end]).flatten(-2).transpose(1, 2)


@constant
def _rotations(length: int, head_width: int, base: float, device: torch.device) -> Tensor:
    """Return the rotation matrices [length, 1, head_width / 2, 2, 2] of the first positions."""
    frequencies = base ** (torch.arange(0, head_width, 2, device=device) / -head_width)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([torch.stack([cos, sin], -1), torch.stack([-sin, cos], -1)]).movedim(0, -2)


@constant
def _turns(*table: Any) -> Tensor:
    """Return the same rotations as complex numbers, [length, head_width / 2]."""
    return torch.view_as_complex(_rotations(*table)[:, 0, :, 0].contiguous())


class Attention(nn.Module):
    """Causal multi-head self-attention, by default with rotary position embeddings.

    With `kv_heads`, groups of query heads share a head of keys and values (Ainslie et al., 2023).
    `qk_norm` applies an RMSNorm to each head's queries and keys before they are rotated.

    Only this class itself is given a KV cache. A subclass always gets the whole window, so its
    methods need take neither `cache` nor `start`.
    """

    takes_cache = True

    @_with_switches
    def __init__(
        self,
        width: int,
        heads: int,
        attention_dropout: float,
        *,
        kv_heads: int | None = None,
        qk_norm: bool = False,
        rope_base: float | None = 1000,
        bias: bool = False,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        require_positive("model.", heads=heads, kv_heads=kv_heads)
        require_fraction("model.", attention_dropout=attention_dropout)
        require(rope_base is None or rope_base > 1, "model.rope_base must be above 1.")
        require(
            width % (2 * heads) == 0,
            f"model.heads={heads} must divide model.width={width} into even parts. Try "
            f"model.width={max(1, round(width / (2 * heads))) * 2 * heads}.",
        )
        require(
            heads % kv_heads == 0,
            f"model.kv_heads={kv_heads} must divide model.heads={heads}. Set both, as in "
            f"model.heads={2 * kv_heads} model.kv_heads={kv_heads}.",
        )
        self.heads, self.attention_dropout = heads, attention_dropout
        self._kv_heads, self._has_qk_norm, head_width = kv_heads, qk_norm, width // heads
        self.query_key = nn.Linear(width, width + kv_heads * head_width, bias)
        self.value = nn.Linear(width, kv_heads * head_width, bias)
        self.out = nn.Linear(width, width, bias)
        self.rotary: nn.Module = RotaryEmbedding(rope_base)
        if qk_norm:
            self.query_norm, self.key_norm = (make_norm("rms", head_width) for _ in range(2))

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        """Map [batch, time, width] to the same."""
        if cache and "keys" in cache:
            queries, keys, values = self.project(x, start=cache["keys"].shape[2])
            keys, values = extended(cache["keys"], keys), extended(cache["values"], values)
        else:
            queries, keys, values = self.project(x)
        if cache is not None:
            cache["keys"], cache["values"] = keys, values
        if (group := self.heads // self._kv_heads) > 1:
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        output: Tensor = self.out(self.attend(queries, keys, values).transpose(1, 2).flatten(2))
        return output

    def project(self, x: Tensor, start: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Return rotated queries and keys, and values: [batch, heads or kv_heads, time, width]."""
        counts = [self.heads, self._kv_heads]
        values, both = _by_head(self.value(x), counts[1]), _by_head(self.query_key(x), sum(counts))
        if self._has_qk_norm:  # autocast would give the norms another dtype than their gains have
            queries, keys = both.type_as(self.query_key.weight).split(counts, 1)
            both = torch.cat([self.query_norm(queries), self.key_norm(keys)], 1).type_as(both)
        if start:
            queries, keys = self.rotary(both, start).split_with_sizes(counts, 1)
            return queries, keys, values
        # Splitting in the order of memory spares the backward pass a copy.
        queries, keys = self.rotary(both).transpose(1, 2).split(counts, 2)
        return queries.transpose(1, 2), keys.transpose(1, 2), values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return each position's weighted mean of the values [batch, heads, time, head_width]."""
        dropout = self.attention_dropout if self.training else 0.0
        time, cached = queries.shape[2], keys.shape[2] - queries.shape[2]
        if cached and time == 1:  # a single new token sees every key
            return F.scaled_dot_product_attention(queries, keys, values, None, dropout)
        is_short = len(queries) * time * keys.shape[2] <= SCORES_AT_ONCE
        if is_short and uses_onednn(queries):
            # The fused kernel makes many small products, at which oneDNN is slow. Long windows need
            # that kernel all the same, since it does not hold the scores.
            mask = _causal_mask(time, cached, queries.dtype)
            scaled = (queries * queries.shape[-1] ** -0.5).flatten(0, 1)
            scores = torch.bmm(scaled, keys.flatten(0, 1).mT).add_(mask)
            weights = F.dropout(scores.softmax(-1), dropout)  # [batch * heads, time, cached + time]
            return weights.view(*queries.shape[:3], -1) @ values
        # After a cache, is_causal would align the new queries with the oldest keys.
        visible = None
        if cached:
            visible = queries.new_ones(time, cached + time, dtype=torch.bool).tril(cached)
        return F.scaled_dot_product_attention(
            queries, keys, values, visible, dropout, is_causal=not cached
        )


def _by_head(x: Tensor, heads: int) -> Tensor:
    """View [batch, time, width] as [batch, heads, time, head_width]."""
    batch, time, _ = x.shape
    return (
        x.view(batch, heads, 1, -1) if time == 1 else x.view(batch, time, heads, -1).transpose(1, 2)
    )


@constant
def _causal_mask(time: int, cached: int, dtype: torch.dtype) -> Tensor:
    return torch.full((time, cached + time), -torch.inf, dtype=dtype, device="cpu").triu(cached + 1)


class MLP(nn.Module):
    """Two linear layers with an activation between them.

    If it is `gated`, the activation of a third layer multiplies the first's output (Shazeer, 2020).
    """

    takes_cache = False

    @_with_switches
    def __init__(
        self,
        width: int,
        mlp_ratio: float,
        *,
        activation: Callable[[Tensor], Tensor] = squared_relu,
        gated: bool = False,
        bias: bool = False,
    ) -> None:
        super().__init__()
        require_positive("model.", mlp_ratio=mlp_ratio)
        # A gated MLP's usual ratio is 8/3, and a GPU's fast kernels need multiples of 8.
        step = 8 if gated else 1
        hidden = step * max(1, round(mlp_ratio * width / step))
        self._activation, self._is_gated = activation, gated
        if gated:
            self.gate = nn.Linear(width, hidden, bias)
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        hidden = (
            self.activation(self.gate(x)) * hidden if self._is_gated else self.activation(hidden)
        )
        output: Tensor = self.down(hidden)
        return output

    def activation(self, hidden: Tensor) -> Tensor:
        return self._activation(hidden)


class Block(nn.Module):
    """Attention and then an MLP, each with a norm and a residual connection.

    The net builds the four modules, and the attention and the MLP come with its dropout on their
    outputs. Only this class itself is given a KV cache, so a subclass defines `forward(self, x)`.
    """

    @_with_switches
    def __init__(
        self,
        width: int,
        attention: nn.Module,
        mlp: nn.Module,
        attention_norm: nn.Module,
        mlp_norm: nn.Module,
        *,
        post_norm: bool = False,
    ) -> None:
        super().__init__()
        self.width, self.post_norm = width, post_norm
        self.attention_norm, self.mlp_norm = attention_norm, mlp_norm
        self.attention, self.mlp = attention, mlp

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        """Map [batch, time, width] to the same."""
        for norm, part in (self.attention_norm, self.attention), (self.mlp_norm, self.mlp):
            if self.post_norm:
                x = _run(norm, x + _run(part, x, cache), cache)
            else:
                x = x + _run(part, _run(norm, x, cache), cache)
        return x


def _run(module: nn.Module, x: Tensor, cache: KVCache | None) -> Tensor:
    has_cache = cache is not None and getattr(module, "takes_cache", False)
    output: Tensor = module(x, cache) if has_cache else module(x)
    return output
