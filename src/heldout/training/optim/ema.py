"""The exponential moving average (EMA) of a network's weights, for `optimizer.average`."""

import torch
from torch import nn

_WARM_UP_STEPS = 5


@torch.no_grad()
def update_ema(average: nn.Module, network: nn.Module, decay: float, steps_done: int) -> None:
    # The decay starts low, so that the untrained weights soon fade from the average.
    weight = max(1 - decay, min(1.0, _WARM_UP_STEPS / steps_done))
    torch._foreach_lerp_([*average.parameters()], [*network.parameters()], weight)
