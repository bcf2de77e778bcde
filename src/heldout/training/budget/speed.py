"""Times a few real steps of training and of scoring, to learn what this machine can afford."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from heldout.data.tokenizers.base import Ids
from heldout.models.neural import NeuralModel
from heldout.nets.network import Network
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.loss import loss_function
from heldout.training.optim.muon import MuonAdamW
from heldout.training.precision import AUTOCAST_DTYPES

_FEWEST_STEPS, _MOST_STEPS = 5, 40
_SCORED_ROWS, _SCORED_ROW_TOKENS = 64, 256
_SCORED_BATCHES = 4  # at most the tokens of so many training batches
# Lightning's own work in each step: a factor on the measured time, and a fixed time.
_OVERHEAD_FACTOR, _OVERHEAD_SECONDS = 1.05, 0.002


def seconds_per_step(
    network: Network,
    text: Ids,
    sequences: int,
    precisions: Sequence[str],
    uses_muon: bool,
    seconds_each: float,
) -> list[float]:
    """Train for about `seconds_each` in each precision, and return the time of a step in each.

    The precisions take turns, so that a machine whose speed drifts treats them alike. The first
    half of the steps do not count: they allocate memory and compile kernels, and so run slowly.
    """
    device = next(network.parameters()).device
    settings = OptimizerSettings.of({"kind": "muon" if uses_muon else "adamw"})
    compute_loss = loss_function(network, compile=False)
    optimizers = [MuonAdamW(network, settings, precision) for precision in precisions]
    for optimizer in optimizers[1:]:
        optimizer.state = optimizers[0].state  # so that the moments are in memory only once
    ids = np.resize(text[: 1 << 20], (sequences, network.net.context + 1)).astype(np.int64)
    tokens = torch.from_numpy(ids).to(device)

    def time_step(precision: str, optimizer: MuonAdamW) -> float:
        start, dtype = time.perf_counter(), AUTOCAST_DTYPES.get(precision)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = compute_loss(network, settings, tokens, None)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        network.head.bias[0].item()  # waits for a GPU to finish
        return time.perf_counter() - start

    times: list[list[float]] = []  # [steps, precisions]
    while len(times) < _FEWEST_STEPS or (
        len(times) < _MOST_STEPS and np.sum(times[1:]) < seconds_each * len(precisions)
    ):
        times.append([time_step(*pair) for pair in zip(precisions, optimizers, strict=True)])
    medians = np.median(times[len(times) // 2 :], axis=0)
    return [float(each) * _OVERHEAD_FACTOR + _OVERHEAD_SECONDS for each in medians]


def seconds_per_token_read(
    model: NeuralModel, text: Ids, sequences: int, with_features: bool
) -> float:
    """Score a batch, and return the time for each token in its windows.

    `sequences` is the size of a training batch, which bounds the time that this takes. A mixture's
    member also has to compute the gate's features.
    """
    length = min(model.window, _SCORED_ROW_TOKENS)
    tokens = min(model.batch_tokens, _SCORED_BATCHES * sequences * model.network.net.context)
    rows = max(1, min(_SCORED_ROWS, tokens // length))
    ids = np.resize(text[: 1 << 20], (rows, length + 1)).astype(np.int64)
    scored, times = np.zeros((rows, length), bool), []
    scored[:, -max(1, length * model.stride // model.window) :] = True
    score = model.log_probs_and_features if with_features else model.log_probs
    for _ in range(2):  # the first pass warms up
        start = time.perf_counter()
        score(ids[:, :-1].copy(), ids[:, 1:].copy(), scored)
        times.append(time.perf_counter() - start)
    return min(times) / scored.size
