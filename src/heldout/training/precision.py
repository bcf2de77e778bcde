"""Checks that mixed precision leaves a pretrained model's gradients usable.

Some models have logits in the thousands, where neighbouring bfloat16 values are 8 apart. Their
gradients are then unrelated to the true ones, and fine-tuning learns nothing.
"""

import torch
from torch import Tensor

from heldout.nets.network import Network
from heldout.support.errors import log

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_LOWEST_GOOD_COSINE = 0.9
_SAMPLE_TOKENS = 64
_LOSS_SCALE = 256.0  # keeps small float16 gradients from rounding to zero, as a GradScaler does


def warn_if_precision_ruins_gradients(network: Network, tokens: Tensor, precision: str) -> None:
    """Compare the gradient on a few of the `tokens` [rows, time] with the float32 one."""
    if (dtype := AUTOCAST_DTYPES.get(precision)) is None:
        return
    cosine = gradient_cosine(network, tokens[:1, : _SAMPLE_TOKENS + 1], dtype)
    if not cosine >= _LOWEST_GOOD_COSINE:  # NaN means that float16 overflowed
        log.warning(
            "In %s precision this model's gradient is far from the true one: their cosine is %.2f, "
            "where 1 is a match. Fine-tuning may learn little or nothing. Use "
            "trainer.precision=32-true.",
            *(precision, cosine),
        )


def gradient_cosine(network: Network, tokens: Tensor, dtype: torch.dtype) -> float:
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
