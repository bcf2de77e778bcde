"""The training loss, as functions: `torch.compile` on a module changes its state_dict keys."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.config import OptimizerSettings
from heldout.nets.embedding import locked_dropout
from heldout.nets.network import Network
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
    head_loss = partial(_head_loss, own_loss)
    if not compile:
        return partial(_network_loss, head_loss)
    compiled = partial(torch.compile, dynamic=False, mode=None if compile is True else compile)
    if network.net.recurrent:  # the compiler would unroll the net over time, and lose cuDNN
        return partial(_network_loss, compiled(head_loss))
    return partial(compiled(_network_loss), head_loss)


def _head_loss(
    own_loss: nn.Module | None,
    network: Network,
    settings: OptimizerSettings,
    hidden: Tensor,
    tokens: Tensor,
) -> tuple[Tensor, Any]:
    copying = network.copying(hidden, tokens[:, :-1])
    dropped = locked_dropout(hidden, network.head_settings.dropout, training=True)
    targets = tokens[:, 1:].flatten()
    penalty: Tensor | float = 0.0
    if own_loss is None:
        loss = -network.head(dropped.flatten(0, 1), targets, copying).mean()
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
) -> tuple[Tensor, Any, Any]:
    hidden, state = network.net(tokens[:, :-1], state)  # [rows, context, width]
    loss, penalty = head_loss(network, settings, hidden, tokens)
    penalty = penalty + network.net.auxiliary_loss()
    return loss, penalty, state if network.net.recurrent else None
