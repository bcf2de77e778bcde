"""Counts a network's parameters, and the FLOPs that training spends on each token."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from heldout.data.tokenizers.base import Ids
from heldout.nets.network import Network
from heldout.support.errors import log

Shape = Sequence[int]

_SAMPLE_TOKENS = 256  # an adaptive softmax costs more for rare targets, so a few are not enough


def embedding_parameters(network: Network) -> int:
    """Count the weights in look-up tables and in the output embedding, a tied one once."""
    tables = [m.weight for m in network.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    # A pretrained model's output embedding is inside it.
    inner = [m for m in network.modules() if hasattr(m, "get_output_embeddings")]
    heads: list[Any] = [network.head, *(each.get_output_embeddings() for each in inner[:1])]  # type: ignore[operator]
    counted = {id(each) for each in tables} | {id(getattr(h, "weight", None)) for h in heads}
    return sum(each.numel() for each in network.parameters() if id(each) in counted)


def flops_per_token(network: Network, text: Ids) -> float | None:
    """Return three times the FLOPs of a forward pass, per token, or None if it cannot be run.

    The backward pass costs twice the forward one. As is usual, only matrix products, convolutions
    and attention count, and attention counts in full although half of it is masked.
    """
    context, device = network.net.context, network.head.bias.device
    starts = np.linspace(0, len(text), max(1, _SAMPLE_TOKENS // context), endpoint=False, dtype=int)
    ids = text[(starts[:, None] + np.arange(context + 1)) % len(text)].astype(np.int64)
    tokens = torch.from_numpy(ids).to(device)  # [rows, context + 1]
    counter = FlopCounterMode(display=False, custom_mapping=_fused_kernels())
    try:
        with isolate_rng(include_cuda=device.type == "cuda"), torch.no_grad():
            # A pass in training mode may change a net's buffers. A pretrained one is too large to
            # copy, and has no such state.
            probe = network if network.net.gives_logits else copy.deepcopy(network).train()
            with counter:
                hidden = probe.hidden_states(tokens[:, :-1])
                copying = probe.copying(hidden, tokens[:, :-1])
                probe.head(hidden.flatten(0, 1), tokens[:, 1:].flatten(), copying)
    except Exception as error:  # a user's net may do anything, and its cost must not stop training
        log.warning("The FLOPs of this net could not be counted: %s", error)
        return None
    return 3 * counter.get_total_flops() / tokens[:, 1:].numel()


def _fused_kernels() -> dict[Any, Callable[..., int]]:
    """Return formulas, from the shapes of the arguments, for kernels that torch does not count."""

    def attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
        return 2 * int(np.prod(query[:-1])) * key[-2] * (query[-1] + value[-1])

    def recurrent(inputs: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
        matrices = sum(int(np.prod(each)) for each in weights if len(each) == 2)
        return 2 * int(np.prod(inputs[:-1])) * matrices

    aten = torch.ops.aten
    return {
        aten._scaled_dot_product_flash_attention_for_cpu: attention,
        aten._scaled_dot_product_attention_math_for_mps: attention,
        aten.mkldnn_rnn_layer: lambda inputs, *rest, **_: recurrent(inputs, rest[:2]),
        aten._cudnn_rnn: recurrent,
        aten.miopen_rnn: recurrent,
        aten._lstm_mps: lambda inputs, _, weights, *__, **___: recurrent(inputs, weights),
    }
