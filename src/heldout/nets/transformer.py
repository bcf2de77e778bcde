"""A small causal transformer: pre-norm, rotary position embeddings (RoPE), squared ReLU.

To experiment, copy this file, edit it, and train it with `model._target_=MODULE.Transformer`.
"""

from collections.abc import Iterator
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.base import Net
from heldout.nets.embedding import NgramRows, TokenEmbedding, locked_dropout
from heldout.nets.head import SCORES_AT_ONCE
from heldout.nets.parts import PartConfig, build_part
from heldout.support.errors import require, require_fraction, require_positive

# What one block remembers of earlier tokens, so that generation runs only the new ones through it:
# the attention's "keys" and "values", and the last input of each token shift. It starts empty, and
# the block updates it in place.
KVCache = dict[str, Tensor]
# The last few tokens and each block's KV cache. A net that keeps no caches has all tokens so far.
State = tuple[Tensor, list[KVCache]]


def norm(x: Tensor) -> Tensor:
    # Not rms_norm, which has no fused kernel on CPU.
    return F.layer_norm(x, x.shape[-1:])


class RotaryEmbedding(nn.Module):
    """Rotates each pair of channels by an angle that grows with its position (Su et al., 2021)."""

    def __init__(self, base: float = 1000) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Tensor, start: int = 0) -> Tensor:
        """Rotate queries or keys [batch, heads, time, head_width], from position `start`."""
        end, head_width = start + x.shape[2], x.shape[3]
        pairs = x.transpose(1, 2).contiguous().float().unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # Inductor fuses these, and has no complex tensors
            cos, sin = _cos_sin(end, head_width, self.base, x.device)[start:].unbind(-1)
            real, imaginary = pairs.unbind(-1)
            rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
        else:  # a complex product does the same in one kernel
            turns = _rotations(1 << end.bit_length(), head_width, self.base, x.device)[start:end]
            rotated = torch.view_as_real(torch.view_as_complex(pairs) * turns)
        return rotated.flatten(-2).to(x.dtype).transpose(1, 2)


def _cos_sin(length: int, head_width: int, base: float, device: torch.device) -> Tensor:
    """Return the cosines and sines [length, 1, head_width / 2, 2] of the first positions."""
    frequencies = base ** (torch.arange(0, head_width, 2, device=device) / -head_width)
    angles = torch.arange(length, device=device)[:, None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1)


@lru_cache
@torch.inference_mode(False)  # training may use a table that validation has made
def _rotations(length: int, head_width: int, base: float, device: torch.device) -> Tensor:
    return torch.view_as_complex(_cos_sin(length, head_width, base, device))


class Attention(nn.Module):
    """Causal multi-head self-attention with rotary position embeddings.

    Only this class itself is given a KV cache. A subclass always gets the whole window, so its
    methods need take neither `cache` nor `start`.
    """

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        require_positive("model.", heads=heads)
        require_fraction("model.", attention_dropout=attention_dropout)
        require(
            width % (2 * heads) == 0,
            f"model.heads={heads} must divide model.width={width} into even parts. Try "
            f"model.width={max(1, round(width / (2 * heads))) * 2 * heads}.",
        )
        self.heads, self.attention_dropout = heads, attention_dropout
        self.query_key = nn.Linear(width, 2 * width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.rotary: nn.Module = RotaryEmbedding()

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        """Map [batch, time, width] to the same."""
        if cache and "keys" in cache:
            queries, keys, values = self.project(x, start=cache["keys"].shape[2])
            keys = torch.cat([cache["keys"], keys], dim=2)
            values = torch.cat([cache["values"], values], dim=2)
        else:
            queries, keys, values = self.project(x)
        if cache is not None:
            cache["keys"], cache["values"] = keys, values
        output: Tensor = self.out(self.attend(queries, keys, values).transpose(1, 2).flatten(2))
        return output

    def project(self, x: Tensor, start: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Return rotated queries and keys, and values, each [batch, heads, time, head_width]."""
        # There is no QK norm: at these sizes it gains about 0.002 nats.
        values = self.value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        both = self.query_key(x).unflatten(-1, (2 * self.heads, -1)).transpose(1, 2)
        queries, keys = (self.rotary(both, start) if start else self.rotary(both)).chunk(2, dim=1)
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return each position's weighted mean of the values [batch, heads, time, head_width]."""
        dropout = self.attention_dropout if self.training else 0.0
        time, cached = queries.shape[2], keys.shape[2] - queries.shape[2]
        is_short = len(queries) * time * keys.shape[2] <= SCORES_AT_ONCE
        if queries.is_cpu and queries.dtype == torch.bfloat16 and is_short:
            # On a CPU, the fused kernel's backward pass in bfloat16 takes several times as long.
            # Long windows need that kernel all the same, since it does not hold the scores.
            mask = queries.new_full((time, cached + time), -torch.inf).triu(cached + 1)
            scale = queries.shape[-1] ** -0.5
            scores = torch.baddbmm(mask, queries.flatten(0, 1), keys.flatten(0, 1).mT, alpha=scale)
            weights = F.dropout(scores.softmax(-1), dropout)  # [batch * heads, time, cached + time]
            return weights.view(*queries.shape[:3], -1) @ values
        # After a cache, is_causal would align the new queries with the oldest keys.
        visible = None  # a single new token sees every key
        if cached and time > 1:
            visible = queries.new_ones(time, cached + time, dtype=torch.bool).tril(cached)
        return F.scaled_dot_product_attention(
            queries, keys, values, visible, dropout, is_causal=not cached
        )


class MLP(nn.Module):
    """Two linear layers with a squared ReLU between them."""

    def __init__(self, width: int, mlp_ratio: float) -> None:
        super().__init__()
        require_positive("model.", mlp_ratio=mlp_ratio)
        self.up = nn.Linear(width, round(mlp_ratio * width), bias=False)
        self.down = nn.Linear(self.up.out_features, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self.activation(self.up(x)))
        return output

    def activation(self, hidden: Tensor) -> Tensor:
        hidden = F.relu(hidden)
        return hidden * hidden


class TokenShift(nn.Module):
    """Adds a learned share of the previous token to each channel, as cheap local context."""

    def __init__(self, width: int, cache_key: str) -> None:
        super().__init__()
        self.share, self.cache_key = nn.Parameter(torch.zeros(width)), cache_key

    def forward(self, x: Tensor, cache: KVCache | None) -> Tensor:
        """Map [batch, time, width] to the same."""
        before = cache.get(self.cache_key) if cache else None
        before = torch.zeros_like(x[:, :1]) if before is None else before
        if cache is not None:
            cache[self.cache_key] = x[:, -1:]
        return torch.addcmul(x, torch.cat([before, x[:, :-1]], dim=1), self.share)


class Block(nn.Module):
    """Attention and then an MLP, each with a norm, a token shift and a residual connection."""

    def __init__(self, width: int, attention: nn.Module, mlp: nn.Module, dropout: float) -> None:
        super().__init__()
        self.attention_shift = TokenShift(width, "attention_input")
        self.mlp_shift = TokenShift(width, "mlp_input")
        self.attention, self.mlp, self.dropout = attention, mlp, dropout

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        hidden = self.attention_shift(norm(x), cache)
        hidden = self.attention(hidden) if cache is None else self.attention(hidden, cache)
        x = x + F.dropout(hidden, self.dropout, self.training)
        hidden = self.mlp_shift(norm(x), cache)
        return x + F.dropout(self.mlp(hidden), self.dropout, self.training)


class Transformer(Net):
    """A decoder-only transformer. `attention` and `mlp` replace that part of each block."""

    embedding: TokenEmbedding

    def __init__(
        self,
        vocab_size: int,
        layers: int = 2,
        width: int = 96,
        heads: int = 3,
        mlp_ratio: int = 3,
        context: int = 256,
        ngram_rows: NgramRows = "auto",
        dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention: PartConfig | None = None,
        mlp: PartConfig | None = None,
        word_rows: NgramRows = "auto",
        ngram_dropout: float = 0.0,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.keep_arguments(locals())
        require_positive("model.", layers=layers, width=width, context=context)
        require_fraction("model.", dropout=dropout, input_dropout=input_dropout)
        self.width, self.context = width, context
        self.dropout, self.input_dropout = dropout, input_dropout
        self.embedding = TokenEmbedding(
            vocab_size, width, embedding_dropout, ngram_rows, word_rows, ngram_dropout
        )
        stock_attention = partial(Attention, width, heads, attention_dropout)
        stock_mlp = partial(MLP, width, mlp_ratio)
        self.blocks = nn.ModuleList(
            Block(
                width,
                build_part("attention", attention, stock_attention, self.preset_arguments, index),
                build_part("mlp", mlp, stock_mlp, self.preset_arguments, index),
                dropout,
            )
            for index in range(layers)
        )

    def forward(
        self, tokens: Tensor, state: State | None = None, *, use_cache: bool = True
    ) -> tuple[Tensor, State | None]:
        """With `use_cache=False`, no KV cache is kept and the state is None."""
        earlier, caches = state or (None, [])
        first_new = 0
        # A replaced part knows nothing of a cache, and even an MLP may look at earlier positions,
        # as a causal convolution or a router with a capacity does. No test on sample inputs can
        # rule that out, so such a net rereads the whole window.
        rereads = any(self.replaced_parts())
        if rereads and earlier is not None:
            first_new = earlier.shape[1]
            tokens, earlier = torch.cat([earlier, tokens], dim=1), None
        elif not rereads and (use_cache or caches):
            # Copies, so that the caller's state can be continued more than once.
            caches = [dict(each) for each in caches] or [{} for _ in self.blocks]

        x, last_tokens = self.embedding.embed(tokens, earlier)
        x = F.dropout(x, self.dropout, self.training)
        x = locked_dropout(x, self.input_dropout, self.training)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index] if caches else None)
        state = (tokens if rereads else last_tokens, caches)
        return norm(x)[:, first_new:], state if use_cache else None

    def replaced_parts(self) -> Iterator[tuple[str, nn.Module]]:
        for block in self.blocks:
            for key, stock in ("attention", Attention), ("mlp", MLP):
                if type(part := getattr(block, key)) is not stock:
                    yield key, part
