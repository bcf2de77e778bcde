"""A small causal transformer: pre-norm, rotary position embeddings (RoPE), squared ReLU."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.base import Net
from heldout.nets.dropout import locked_dropout
from heldout.nets.embedding import NgramRows, TokenEmbedding
from heldout.nets.parts import (
    PART_KEYS,
    PartConfig,
    PartFactory,
    build_replacement,
    causal_attention,
    part_factory,
)
from heldout.nets.presets import TRANSFORMER_PRESETS
from heldout.nets.rotary import apply_rotary_emb, rotary_cos_sin
from heldout.support.errors import require, require_fraction, require_positive


class KVCache(NamedTuple):
    """One block's KV cache, with which generation runs only the new tokens through the net."""

    keys: Tensor  # [batch, heads, time, head_width]
    values: Tensor
    # The token shifts need their inputs at the last token, each [batch, 1, width].
    attention_input: Tensor
    mlp_input: Tensor


# The last few tokens, for the embedding, and each block's KV cache. With a replaced part, it is all
# tokens so far and no caches.
State = tuple[Tensor, list[KVCache]]


def norm(x: Tensor) -> Tensor:
    # Not rms_norm, which has no fused kernel on CPU.
    return F.layer_norm(x, x.shape[-1:])


class TokenShift(nn.Module):
    """Adds a learned share of the previous token to each channel, as cheap local context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, previous: Tensor | None) -> Tensor:
        """Map [batch, time, width] to the same. `previous` [batch, 1, width] precedes `x`."""
        previous = torch.zeros_like(x[:, :1]) if previous is None else previous
        return torch.addcmul(x, torch.cat([previous, x[:, :-1]], dim=1), self.share)


class Block(nn.Module):
    """Causal self-attention and then an MLP, each with a token shift and a residual connection.

    `attention` and `mlp` build replacements for those parts. The default layers belong to the block
    itself, and not to an `Attention` and an `MLP`, because saved weights name them so.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        mlp_width: int,
        dropout: float,
        attention_dropout: float,
        attention: PartFactory | None = None,
        mlp: PartFactory | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.attention_dropout = heads, dropout, attention_dropout
        self.attention_mix, self.mlp_mix = TokenShift(width), TokenShift(width)

        rng_state = torch.get_rng_state()
        self.query_key = nn.Linear(width, 2 * width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.attention = build_replacement(attention, rng_state) if attention else None
        if attention:
            del self.query_key, self.value, self.attention_out

        rng_state = torch.get_rng_state()
        self.mlp_in = nn.Linear(width, mlp_width, bias=False)
        self.mlp_out = nn.Linear(mlp_width, width, bias=False)
        self.mlp = build_replacement(mlp, rng_state) if mlp else None
        if mlp:
            del self.mlp_in, self.mlp_out

    def forward(self, x: Tensor, cos_sin: Tensor, cache: KVCache | None) -> tuple[Tensor, KVCache]:
        attention_input = norm(x)
        shifted = self.attention_mix(attention_input, cache.attention_input if cache else None)
        if self.attention is None:
            attended, keys, values = self.attend(shifted, cos_sin, cache)
            attended = self.attention_out(attended)
        else:
            attended, keys, values = self.attention(shifted), x.new_empty(0), x.new_empty(0)
        x = x + F.dropout(attended, self.dropout, self.training)
        del shifted, attended  # without gradients, this frees them before the MLP's peak

        mlp_input = norm(x)
        hidden = self.mlp_mix(mlp_input, cache.mlp_input if cache else None)
        if self.mlp is None:
            hidden = F.relu(self.mlp_in(hidden))
            hidden = self.mlp_out(hidden * hidden)
        else:
            hidden = self.mlp(hidden)
        x = x + F.dropout(hidden, self.dropout, self.training)
        return x, KVCache(keys, values, attention_input[:, -1:], mlp_input[:, -1:])

    def attend(
        self, x: Tensor, cos_sin: Tensor, cache: KVCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the attention's output [batch, time, width], and all keys and values so far."""
        # There is no QK norm: at these sizes it gains about 0.002 nats.
        values = self.value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        both = apply_rotary_emb(self.query_key(x).unflatten(-1, (2 * self.heads, -1)), cos_sin)
        queries, keys = both.to(values.dtype).transpose(1, 2).chunk(2, dim=1)
        if cache:
            keys, values = torch.cat([cache.keys, keys], 2), torch.cat([cache.values, values], 2)
        dropout = self.attention_dropout if self.training else 0.0
        attended = causal_attention(queries, keys, values, dropout)
        return attended.transpose(1, 2).flatten(2), keys, values


class Transformer(Net):
    """A decoder-only transformer. Its state holds the KV cache.

    `attention` and `mlp` replace that part of each block (see parts.py). The defaults here never
    change, because saved runs rely on them. Those of `heldout train` are in transformer.yaml.
    """

    presets = TRANSFORMER_PRESETS
    embedding: TokenEmbedding

    def __init__(
        self,
        vocab_size: int,
        layers: int = 2,
        width: int = 96,
        heads: int = 3,
        mlp_ratio: int = 3,
        context: int = 64,
        ngram_rows: NgramRows = "auto",
        dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention: PartConfig | None = None,
        mlp: PartConfig | None = None,
        word_rows: NgramRows = 0,
        ngram_dropout: float = 0.0,
        input_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_positive(
            "model.", layers=layers, width=width, heads=heads, mlp_ratio=mlp_ratio, context=context
        )
        require_fraction("model.", dropout=dropout, embedding_dropout=embedding_dropout)
        require_fraction("model.", attention_dropout=attention_dropout, input_dropout=input_dropout)
        require(
            width % (2 * heads) == 0,
            f"model.heads={heads} must divide model.width={width} into even parts. Try "
            f"model.width={max(1, round(width / (2 * heads))) * 2 * heads}.",
        )
        self.width, self.context, self.dropout = width, context, dropout
        self.head_width, self.input_dropout = width // heads, input_dropout
        self.preset_arguments = {
            "layers": layers,
            "width": width,
            "heads": heads,
            "context": context,
            "ngram_rows": ngram_rows,
            "word_rows": word_rows,
            "dropout": dropout,
            "ngram_dropout": ngram_dropout,
            "input_dropout": input_dropout,
            "embedding_dropout": embedding_dropout,
        }
        self.embedding = TokenEmbedding(
            vocab_size, width, embedding_dropout, ngram_rows, word_rows, ngram_dropout
        )
        # A replaced part knows nothing of a cache, and even an MLP may look at earlier positions,
        # as a causal convolution or a router with a capacity does. No test on sample inputs can
        # rule that out, so generation gives every part the whole window.
        self._rereads = attention is not None or mlp is not None
        self.blocks = nn.ModuleList()
        for index in range(layers):
            offered = {
                "heads": heads,
                "mlp_ratio": mlp_ratio,
                "attention_dropout": attention_dropout,
                "context": context,
                "layers": layers,
                "layer_index": index,
            }
            parts = (
                part_factory("attention", attention, width, offered),
                part_factory("mlp", mlp, width, offered),
            )
            self.blocks.append(
                Block(width, heads, mlp_ratio * width, dropout, attention_dropout, *parts)
            )

    def forward(
        self, tokens: Tensor, state: State | None = None, *, use_cache: bool = True
    ) -> tuple[Tensor, State | None]:
        """With `use_cache=False`, each block's KV cache is freed at once and the state is None."""
        if not self._rereads:
            return self._read(tokens, state, use_cache)
        window = torch.cat([state[0], tokens], dim=1) if state else tokens
        hidden = self._read(window, None, use_cache=False)[0]
        return hidden[:, -tokens.shape[1] :], (window, []) if use_cache else None

    def _read(
        self, tokens: Tensor, state: State | None, use_cache: bool
    ) -> tuple[Tensor, State | None]:
        last_tokens, caches = state or (None, [])
        x, last_tokens = self.embedding.embed(tokens, last_tokens)
        x = F.dropout(x, self.dropout, self.training)
        x = locked_dropout(x, self.input_dropout, self.training)
        cos_sin = self.cos_sin(caches[0].keys.shape[2] if caches else 0, tokens)
        new_caches = []
        for index, block in enumerate(self.blocks):
            x, cache = block(x, cos_sin, caches[index] if caches else None)
            if use_cache:
                new_caches.append(cache)
            del cache  # or it would stay in memory while the next block runs
        return norm(x), (last_tokens, new_caches) if use_cache else None

    def replaced_parts(self) -> Iterator[tuple[str, nn.Module]]:
        if self._rereads:
            for block in self.blocks:
                yield from ((key, part) for key, part in block.named_children() if key in PART_KEYS)

    def cos_sin(self, offset: int, tokens: Tensor) -> Tensor:
        """Return RoPE's cosines and sines [time, 1, head_width / 2, 2], from position `offset`."""
        positions = torch.arange(offset, offset + tokens.shape[1], device=tokens.device)
        return rotary_cos_sin(positions, self.head_width)
