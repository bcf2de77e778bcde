"""The training loss, as functions: `torch.compile` on a module changes its state_dict keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from heldout.config import OptimizerSettings
from heldout.nets.embedding import locked_dropout
from heldout.nets.network import Network

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

# Takes a network, the optimizer's settings, tokens [rows, context + 1] and a recurrent state.
# Returns the mean cross-entropy, the penalties with the net's auxiliary loss, and the new state.
LossFunction = Callable[[Network, OptimizerSettings, Tensor, Any], tuple[Tensor, Any, Any]]


def loss_function(network: Network, compile: bool | str) -> LossFunction:
    if not compile:
        return _network_loss
    compiled = partial(torch.compile, dynamic=False, mode=None if compile is True else compile)
    if network.net.recurrent:  # the compiler would unroll the net over time, and lose cuDNN
        return partial(_network_loss, head_loss=compiled(_head_loss))
    compiled_loss: LossFunction = compiled(_network_loss)
    return compiled_loss


def _head_loss(
    network: Network, settings: OptimizerSettings, hidden: Tensor, tokens: Tensor
) -> tuple[Tensor, Any]:
    copying = network.copying(hidden, tokens[:, :-1])
    dropped = locked_dropout(hidden, network.head_settings.dropout, training=True)
    loss = -network.head(dropped.flatten(0, 1), tokens[:, 1:].flatten(), copying).mean()
    penalty: Tensor | float = 0.0
    # AWD-LSTM's activation regularisation (AR), and its temporal form (TAR).
    if settings.activation_penalty:
        penalty += settings.activation_penalty * dropped.square().mean()
    if settings.temporal_penalty and hidden.shape[1] > 1:
        penalty += settings.temporal_penalty * hidden.diff(dim=1).square().mean()
    return loss, penalty


def _network_loss(
    network: Network,
    settings: OptimizerSettings,
    tokens: Tensor,
    state: Any,
    head_loss: Callable[..., tuple[Tensor, Any]] = _head_loss,
) -> tuple[Tensor, Any, Any]:
    hidden, state = network.net(tokens[:, :-1], state)  # [rows, context, width]
    loss, penalty = head_loss(network, settings, hidden, tokens)
    penalty = penalty + network.net.auxiliary_loss()
    return loss, penalty, state if network.net.recurrent else None
