"""Times a few real training steps of a net, to learn what this machine can afford."""

import time

import numpy as np
import torch

from heldout.data.tokenizers.base import Ids
from heldout.nets.network import Network
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.loss import loss_function
from heldout.training.optim.muon import MuonAdamW
from heldout.training.trainer import Hardware

_STEPS = 3
_HALF_TYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
# Lightning's own work in a step, as a share of ours and in seconds.
_OVERHEAD, _OVERHEAD_SECONDS = 1.05, 0.002


def seconds_per_step(
    network: Network,
    text: Ids,
    sequences: int,
    hardware: Hardware,
    device: torch.device,
    uses_muon: bool,
) -> float:
    """It spoils the network's weights."""
    half = _HALF_TYPES.get(hardware.precision)
    rates = OptimizerSettings("muon" if uses_muon else "adamw")
    loss_of = loss_function(network.to(device), compile=False)
    optimizer, times = MuonAdamW(network, rates, hardware.precision), []
    ids = np.resize(text[: 1 << 20], (sequences, network.net.context + 1)).astype(np.int64)
    tokens = torch.from_numpy(ids).to(device)
    for _ in range(1 + _STEPS):
        start = time.perf_counter()
        with torch.autocast(device.type, half, enabled=half is not None):
            loss = loss_of(network, rates, tokens, None)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        network.head.bias[0].item()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:])) * _OVERHEAD + _OVERHEAD_SECONDS
