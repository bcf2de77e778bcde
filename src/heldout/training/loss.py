"""The training loss, as functions: `torch.compile` on a module changes its state_dict keys."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.config import OptimizerSettings
from heldout.nets.embedding import locked_dropout
from heldout.nets.head import Clusters, Head
from heldout.nets.network import Network
from heldout.nets.tensors import on_host, product_dtype
from heldout.support.errors import require
from heldout.support.importing import instantiate

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

# Takes a network, the optimizer's settings, tokens [rows, context + 1] and a recurrent state.
# Returns the mean cross-entropy, what the training loss adds to that, and the new state.
LossFunction = Callable[[Network, OptimizerSettings, Tensor, Any], tuple[Tensor, Any, Any]]


def make_loss(section: Mapping[str, Any] | None, vocab_size: int) -> nn.Module | None:
    """Build the user's own loss, from logits [tokens, vocab_size] and targets [tokens]."""
    if not section or isinstance(section.get("_target_"), nn.Module):
        return section["_target_"] if section else None
    return instantiate(section, "loss", nn.Module, offered={"vocab_size": vocab_size})


def loss_function(
    network: Network, compile: bool | str, own_loss: nn.Module | None = None
) -> LossFunction:
    head_loss: Callable[..., tuple[Tensor, Any]] = partial(_head_loss, own_loss)
    network_loss: Callable[..., tuple[Tensor, Any, Any]] = _network_loss
    compiled = partial(torch.compile, dynamic=False, mode=None if compile is True else compile)
    if compile and network.net.recurrent:  # it would unroll the net over time, and lose cuDNN
        head_loss = compiled(head_loss)
    elif compile:
        network_loss = compiled(network_loss)
    return partial(_with_clusters, partial(network_loss, head_loss), compile, own_loss is None)


def _with_clusters(
    network_loss: Callable[..., tuple[Tensor, Any, Any]],
    compile: bool | str,
    scores_targets: bool,
    network: Network,
    settings: OptimizerSettings,
    tokens: Tensor,
    state: Any,
) -> tuple[Tensor, Any, Any]:
    """Pick an adaptive softmax's rows on the host, with no sync and outside the compiled graph."""
    head, clusters = network.head, None
    if scores_targets and isinstance(head, Head) and len(head.sizes) > 1:
        is_fixed = compile == "reduce-overhead"  # a CUDA graph is recorded for each shape
        clusters = head.clusters(on_host(tokens)[:, 1:].flatten(), is_fixed)
        for each in [*clusters.rows, *clusters.within] if compile and not is_fixed else []:
            torch._dynamo.mark_dynamic(each, 0)
    return network_loss(network, settings, tokens, state, clusters)


def _head_loss(
    own_loss: nn.Module | None,
    network: Network,
    settings: OptimizerSettings,
    hidden: Tensor,
    tokens: Tensor,
    clusters: Clusters | None,
) -> tuple[Tensor, Any]:
    if not network.net.gives_logits:  # cast once, and not for each product
        hidden = hidden.to(product_dtype(hidden))
    copying = network.copying(hidden, tokens[:, :-1])
    dropped = locked_dropout(hidden, network.head_settings.dropout, training=True)
    targets = tokens[:, 1:].flatten()
    penalty: Tensor | float = 0.0
    if own_loss is None:
        loss = -network.head(dropped.flatten(0, 1), targets, copying, clusters).mean()
    else:
        logits = network.head.logits(dropped.flatten(0, 1), copying)  # [tokens, vocab_size]
        loss, own = F.cross_entropy(logits.detach(), targets), own_loss(logits, targets)
        require(
            isinstance(own, Tensor) and own.ndim == 0 and own.requires_grad,
            "The loss must return one number, as a tensor with a gradient: the mean over tokens.",
        )
        penalty = own - loss  # so that cross-entropy is reported, and only `own` is trained on
    # AWD-LSTM's activation regularisation (AR), and its temporal form (TAR).
    if settings.activation_penalty:
        penalty += settings.activation_penalty * dropped.square().mean()
    if settings.temporal_penalty and hidden.shape[1] > 1:
        penalty += settings.temporal_penalty * hidden.diff(dim=1).square().mean()
    return loss, penalty


def _network_loss(
    head_loss: Callable[..., tuple[Tensor, Any]],
    network: Network,
    settings: OptimizerSettings,
    tokens: Tensor,
    state: Any,
    clusters: Clusters | None,
) -> tuple[Tensor, Any, Any]:
    hidden, state = network.net(tokens[:, :-1], state)  # [rows, context, width]
    loss, penalty = head_loss(network, settings, hidden, tokens, clusters)
    penalty = penalty + network.net.auxiliary_loss()
    return loss, penalty, state if network.net.recurrent else None
