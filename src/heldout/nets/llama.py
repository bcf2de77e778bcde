"""Llama (Touvron et al., 2023): pre-norm with RMSNorm, RoPE, SwiGLU, and no biases.

To experiment, copy this file, edit it, and train it with `model=llama
model._target_=MODULE.Llama`.
"""

from functools import partial

import torch.nn.functional as F
from torch import nn

from heldout.nets.decoder import PLAIN_HEAD, Decoder, Positions
from heldout.nets.layers import MLP, Attention, NormKind, make_norm, normal_init
from heldout.nets.parts import PartConfig


class Llama(Decoder):
    """With its defaults and the same weights, it gives the logits of transformers' Llama."""

    family = "llama"
    head_defaults = PLAIN_HEAD | {"tied": False}

    def __init__(
        self,
        vocab_size: int,
        layers: int = 2,
        width: int = 96,
        heads: int = 3,
        mlp_ratio: float = 2.67,
        context: int = 256,
        kv_heads: int | None = None,
        positions: Positions = "rope",
        rope_base: float = 10_000,
        norm: NormKind = "rms",
        post_norm: bool = False,
        qk_norm: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention: PartConfig | None = None,
        mlp: PartConfig | None = None,
        block: PartConfig | None = None,
    ) -> None:
        super().__init__(layers, width, context, dropout)
        self.keep_arguments(locals())
        new_norm = partial(make_norm, norm, width)
        new_attention = partial(
            Attention,
            width,
            heads,
            attention_dropout,
            kv_heads=kv_heads,
            qk_norm=qk_norm,
            rope_base=rope_base if positions == "rope" else None,
        )
        new_mlp = partial(MLP, width, mlp_ratio, activation=F.silu, gated=True)
        with normal_init(std=0.02):
            self.embedding = nn.Embedding(vocab_size, width)
            self.blocks = self.build_blocks(
                new_attention, new_mlp, new_norm, new_norm, post_norm=post_norm
            )
            self.positions = nn.Embedding(context, width) if positions == "learned" else None
        self.last_norm = new_norm()
