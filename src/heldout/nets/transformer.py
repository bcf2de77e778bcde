"""A small causal transformer: pre-norm, rotary positions, squared ReLU."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.base import Net
from heldout.nets.embedding import NgramRows, TokenEmbedding
from heldout.nets.presets import TRANSFORMER_PRESETS
from heldout.support.errors import require, require_fraction, require_positive


class KVCache(NamedTuple):
    """What one block keeps of the tokens that it has read, so that generation need not reread."""

    keys: Tensor  # [batch, heads, time, head_width]
    values: Tensor
    attention_input: Tensor  # [batch, 1, width], at the last token
    mlp_input: Tensor


State = tuple[Tensor, list[KVCache]]


def norm(x: Tensor) -> Tensor:
    # Not rms_norm, which has no fused kernel on CPU.
    return F.layer_norm(x, x.shape[-1:])


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each pair of channels of [batch, time, heads, head_width] by its position's angle."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # it fuses these, and makes no code for complex numbers
        (real, imaginary), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
        return torch.stack(turned, -1).flatten(-2)
    product = torch.view_as_complex(pairs) * torch.view_as_complex(turns)  # the same in one kernel
    return torch.view_as_real(product).flatten(-2)


class MixPrevious(nn.Module):
    """Adds a learned share of the previous token to each channel, for free local context."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, before: Tensor | None) -> Tensor:
        before = torch.zeros_like(x[:, :1]) if before is None else before
        return torch.addcmul(x, torch.cat([before, x[:, :-1]], dim=1), self.share)


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, mlp_width: int, dropout: float, attention_dropout: float
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.attention_dropout = heads, dropout, attention_dropout
        self.attention_mix, self.mlp_mix = MixPrevious(width), MixPrevious(width)
        self.query_key = nn.Linear(width, 2 * width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_in = nn.Linear(width, mlp_width, bias=False)
        self.mlp_out = nn.Linear(mlp_width, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor, past: KVCache | None) -> tuple[Tensor, KVCache]:
        attention_input = norm(x)
        mixed = self.attention_mix(attention_input, past.attention_input if past else None)
        attended, keys, values = self.attend(mixed, turns, past)
        x = x + F.dropout(self.attention_out(attended), self.dropout, self.training)

        mlp_input = norm(x)
        hidden = F.relu(self.mlp_in(self.mlp_mix(mlp_input, past.mlp_input if past else None)))
        x = x + F.dropout(self.mlp_out(hidden * hidden), self.dropout, self.training)
        return x, KVCache(keys, values, attention_input[:, -1:], mlp_input[:, -1:])

    def attend(
        self, x: Tensor, turns: Tensor, past: KVCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        # Queries and keys are not normalised: at these sizes that gains about 0.002 nats.
        values = self.value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        both = rotate(self.query_key(x).unflatten(-1, (2 * self.heads, -1)), turns)
        queries, keys = both.to(values.dtype).transpose(1, 2).chunk(2, dim=1)
        mask = None
        if past:
            keys, values = torch.cat([past.keys, keys], 2), torch.cat([past.values, values], 2)
            mask = x.new_ones(x.shape[1], keys.shape[2], dtype=torch.bool).tril(past.keys.shape[2])
        dropout = self.attention_dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(
            queries, keys, values, mask, dropout, is_causal=mask is None
        )
        return attended.transpose(1, 2).flatten(2), keys, values


class Transformer(Net):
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
    ) -> None:
        super().__init__()
        require_positive(
            "model.", layers=layers, width=width, heads=heads, mlp_ratio=mlp_ratio, context=context
        )
        require_fraction("model.", dropout=dropout, embedding_dropout=embedding_dropout)
        require_fraction("model.", attention_dropout=attention_dropout)
        require(
            width % (2 * heads) == 0,
            f"model.heads={heads} must divide model.width={width} into even parts. Try "
            f"model.width={max(1, round(width / (2 * heads))) * 2 * heads}.",
        )
        self.width, self.context, self.dropout = width, context, dropout
        self.head_width = width // heads
        self.embedding = TokenEmbedding(vocab_size, width, embedding_dropout, ngram_rows)
        self.blocks = nn.ModuleList(
            Block(width, heads, mlp_ratio * width, dropout, attention_dropout)
            for _ in range(layers)
        )

    def forward(self, tokens: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        x, recent = self.embedding.read(tokens, state[0] if state else None)
        x = F.dropout(x, self.dropout, self.training)
        turns = self.turns(state[1][0].keys.shape[2] if state else 0, tokens)
        pasts = []
        for index, block in enumerate(self.blocks):
            x, past = block(x, turns, state[1][index] if state else None)
            pasts.append(past)
        return norm(x), (recent, pasts)

    def turns(self, offset: int, tokens: Tensor) -> Tensor:
        """Cosines and sines [time, 1, head_width / 2, 2], from fast-turning pairs to slow."""
        positions = torch.arange(offset, offset + tokens.shape[1], device=tokens.device)
        speeds = 1000 ** (
            torch.arange(0, self.head_width, 2, device=tokens.device) / -self.head_width
        )
        angles = positions[:, None, None] * speeds
        return torch.stack([angles.cos(), angles.sin()], -1)
