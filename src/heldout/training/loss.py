"""The training loss, as plain functions: compiling a module would rename its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from heldout.nets.dropout import locked_dropout
from heldout.nets.network import Network
from heldout.training.config.optimizer import OptimizerSettings

# From a network, its settings, tokens [rows, context + 1] and a state: loss, penalty and state.
Loss = Callable[[Network, OptimizerSettings, Tensor, Any], tuple[Tensor, Any, Any]]


def loss_function(network: Network, compile: bool | str) -> Loss:
    if not compile:
        return _whole
    compiled = partial(torch.compile, dynamic=False, mode=None if compile is True else compile)
    if network.net.recurrent:  # the compiler would unroll the net over time, and lose cuDNN
        return partial(_whole, after_net=compiled(_after_net))
    whole: Loss = compiled(_whole)
    return whole


def _after_net(
    network: Network, settings: OptimizerSettings, hidden: Tensor, targets: Tensor
) -> tuple[Tensor, Any]:
    dropped = locked_dropout(hidden, network.head_settings.dropout, training=True)
    loss = -network.head(dropped.flatten(0, 1), targets.flatten()).mean()
    penalty: Tensor | float = 0.0
    if settings.activation_penalty:
        penalty += settings.activation_penalty * dropped.square().mean()
    if settings.temporal_penalty and hidden.shape[1] > 1:
        penalty += settings.temporal_penalty * hidden.diff(dim=1).square().mean()
    return loss, penalty


def _whole(
    network: Network,
    settings: OptimizerSettings,
    tokens: Tensor,
    state: Any,
    after_net: Callable[..., tuple[Tensor, Any]] = _after_net,
) -> tuple[Tensor, Any, Any]:
    hidden, state = network.net(tokens[:, :-1], state)  # [rows, context, width]
    loss, penalty = after_net(network, settings, hidden, tokens[:, 1:])
    return loss, penalty, state if network.net.recurrent else None
