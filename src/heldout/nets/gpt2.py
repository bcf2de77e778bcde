"""GPT-2 (Radford et al., 2019): pre-norm with LayerNorm, learned positions, GELU, a tied head.

To experiment, copy this file, edit it, and train it with `model=gpt2
model._target_=MODULE.GPT2`.
"""

from functools import partial

import torch.nn.functional as F
from torch import nn

from heldout.nets.decoder import PLAIN_HEAD, Decoder, Positions
from heldout.nets.layers import MLP, Attention, NormKind, make_norm, normal_init
from heldout.nets.parts import PartConfig


class GPT2(Decoder):
    """With its defaults and the same weights, it gives the logits of transformers' GPT2."""

    family = "gpt2"
    head_defaults = PLAIN_HEAD | {"tied": True}

    def __init__(
        self,
        vocab_size: int,
        layers: int = 2,
        width: int = 96,
        heads: int = 3,
        mlp_ratio: float = 4,
        context: int = 256,
        kv_heads: int | None = None,
        positions: Positions = "learned",
        rope_base: float = 10_000,
        norm: NormKind = "layer",
        post_norm: bool = False,
        qk_norm: bool = False,
        bias: bool = True,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        attention: PartConfig | None = None,
        mlp: PartConfig | None = None,
        block: PartConfig | None = None,
    ) -> None:
        super().__init__(layers, width, context, dropout)
        self.keep_arguments(locals())
        new_norm = partial(make_norm, norm, width, bias)
        new_attention = partial(
            Attention,
            width,
            heads,
            attention_dropout,
            kv_heads=kv_heads,
            qk_norm=qk_norm,
            rope_base=rope_base if positions == "rope" else None,
            bias=bias,
        )
        gelu = partial(F.gelu, approximate="tanh")
        new_mlp = partial(MLP, width, mlp_ratio, activation=gelu, bias=bias)
        with normal_init(std=0.02):
            self.embedding = nn.Embedding(vocab_size, width)
            self.blocks = self.build_blocks(
                new_attention, new_mlp, new_norm, new_norm, post_norm=post_norm
            )
            self.positions = nn.Embedding(context, width) if positions == "learned" else None
        self.last_norm = new_norm()
        # The layers that write to the residual stream start smaller, since their outputs add up.
        for name, weight in self.blocks.named_parameters():
            if name.endswith((".out.weight", ".down.weight")):
                weight.detach().mul_((2 * layers) ** -0.5)
