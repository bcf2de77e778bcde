"""heldout's own small transformer: pre-norm, RoPE, squared ReLU, token shift and hashed tables.

To experiment, copy this file, edit it, and train it with `model._target_=MODULE.Transformer`.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.decoder import Decoder
from heldout.nets.embedding import NgramRows, TokenEmbedding, locked_dropout
from heldout.nets.fused import add_previous
from heldout.nets.layers import MLP, Attention, KVCache
from heldout.nets.parts import PartConfig
from heldout.nets.tensors import product_dtype
from heldout.support.errors import require_fraction


class ShiftedNorm(nn.Module):
    """Normalises, and adds a learned share of the previous token, as cheap local context.

    If it `feeds_linear` layers alone, its output is already in autocast's precision.
    """

    takes_cache = True

    def __init__(self, width: int, cache_key: str, feeds_linear: bool = False) -> None:
        super().__init__()
        self.share = nn.Parameter(torch.zeros(width))
        self.cache_key, self.feeds_linear = cache_key, feeds_linear

    def forward(self, x: Tensor, cache: KVCache | None = None) -> Tensor:
        """Map [batch, time, width] to the same."""
        x = torch.layer_norm(x, x.shape[-1:])
        if cache is not None:
            before, is_single = cache.get(self.cache_key), x.shape[1] == 1
            cache[self.cache_key] = x if is_single else x[:, -1:]
            if before is not None:
                before = before if is_single else torch.cat([before, x[:, :-1]], dim=1)
                return torch.addcmul(x, before, self.share)
        return add_previous(x, self.share, product_dtype(x) if self.feeds_linear else x.dtype)


class Transformer(Decoder):
    """`attention`, `mlp` and `block` replace that part of each block, or all of it."""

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
        token_shift: bool = True,
        block: PartConfig | None = None,
    ) -> None:
        super().__init__(layers, width, context, dropout)
        self.keep_arguments(locals())
        require_fraction("model.", input_dropout=input_dropout)
        self.input_dropout = input_dropout
        self.embedding = TokenEmbedding(
            vocab_size, width, embedding_dropout, ngram_rows, word_rows, ngram_dropout
        )
        # Not RMSNorm, which has no fused kernel on a CPU.
        norm = partial(nn.LayerNorm, width, elementwise_affine=False)
        shifted = partial(ShiftedNorm, width, feeds_linear=not (attention or mlp or block))
        self.blocks = self.build_blocks(
            # There is no QK norm: at these sizes it gains about 0.002 nats.
            attention=partial(Attention, width, heads, attention_dropout),
            mlp=partial(MLP, width, mlp_ratio),
            attention_norm=partial(shifted, "attention_input") if token_shift else norm,
            mlp_norm=partial(shifted, "mlp_input") if token_shift else norm,
        )
        self.last_norm = norm()

    def input_vectors(self, tokens: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        x, last_tokens = self.embedding.embed(tokens, earlier)
        if self.training:
            x = locked_dropout(F.dropout(x, self.dropout), self.input_dropout, training=True)
        return x, last_tokens
