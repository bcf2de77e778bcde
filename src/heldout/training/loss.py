"""The training loss, as functions: `torch.compile` on a module changes its state_dict keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from heldout.config import OptimizerSettings
from heldout.nets.embedding import locked_dropout
from heldout.nets.network import Network
from heldout.support.errors import log

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_LOWEST_GOOD_COSINE = 0.9
_SAMPLE_TOKENS = 64
_LOSS_SCALE = 256.0  # keeps small float16 gradients from rounding to zero, as a GradScaler does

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


def warn_if_precision_ruins_gradients(network: Network, tokens: Tensor, precision: str) -> None:
    """Compare the gradient on a few of the `tokens` [rows, time] with the float32 one.

    Some pretrained models have logits in the thousands, where neighbouring bfloat16 values are 8
    apart. Their gradients are then unrelated to the true ones, and fine-tuning learns nothing.
    """
    if (dtype := AUTOCAST_DTYPES.get(precision)) is None:
        return
    cosine = _gradient_cosine(network, tokens[:1, : _SAMPLE_TOKENS + 1], dtype)
    if not cosine >= _LOWEST_GOOD_COSINE:  # NaN means that float16 overflowed
        log.warning(
            "In %s precision this model's gradient is far from the true one: their cosine is %.2f, "
            "where 1 is a match. Fine-tuning may learn little or nothing. Use "
            "trainer.precision=32-true.",
            *(precision, cosine),
        )


def _gradient_cosine(network: Network, tokens: Tensor, dtype: torch.dtype) -> float:
    """Return the cosine between the loss's gradient under autocast and its gradient in float32."""
    parameters = [each for each in network.parameters() if each.requires_grad]

    def gradients(autocast: bool) -> tuple[Tensor, ...]:
        with torch.autocast(tokens.device.type, dtype, autocast, cache_enabled=False):
            log_probs = network(tokens[:, :-1]).gather(2, tokens[:, 1:, None])
        with torch.autocast(tokens.device.type, enabled=False):
            loss = -log_probs.mean() * _LOSS_SCALE
            return torch.autograd.grad(loss, parameters, materialize_grads=True)

    training = [module for module in network.modules() if module.training]
    network.eval()  # dropout would draw other masks for the two passes
    try:
        exact, rounded = gradients(autocast=False), gradients(autocast=True)
    finally:
        for module in training:
            module.training = True
    product = torch.stack([(a * b).sum() for a, b in zip(exact, rounded, strict=True)]).sum()
    norms = torch.nn.utils.get_total_norm(exact) * torch.nn.utils.get_total_norm(rounded)
    return float(product / norms)
