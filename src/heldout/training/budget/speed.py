"""Times a few real steps of training and of scoring, to learn what this machine can afford."""

import time

import numpy as np
import torch

from heldout.data.tokenizers.base import Ids
from heldout.models.neural import NeuralModel
from heldout.nets.network import Network
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.loss import loss_function
from heldout.training.optim.muon import MuonAdamW
from heldout.training.precision import AUTOCAST_DTYPES

_TIMED_STEPS = 3
_SCORED_ROWS, _SCORED_ROW_TOKENS = 64, 256
_SCORED_BATCHES = 4  # at most the tokens of so many training batches
# Lightning's own work in each step: a factor on the measured time, and a fixed time.
_OVERHEAD_FACTOR, _OVERHEAD_SECONDS = 1.05, 0.002


def seconds_per_step(
    network: Network, text: Ids, sequences: int, precision: str, uses_muon: bool
) -> float:
    """Take a few training steps, which change the weights, and return their median time."""
    dtype, device = AUTOCAST_DTYPES.get(precision), next(network.parameters()).device
    settings = OptimizerSettings.of({"kind": "muon" if uses_muon else "adamw"})
    compute_loss = loss_function(network, compile=False)
    optimizer, times = MuonAdamW(network, settings, precision), []
    ids = np.resize(text[: 1 << 20], (sequences, network.net.context + 1)).astype(np.int64)
    tokens = torch.from_numpy(ids).to(device)
    for _ in range(1 + _TIMED_STEPS):  # the first step warms up
        start = time.perf_counter()
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss = compute_loss(network, settings, tokens, None)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        network.head.bias[0].item()  # waits for a GPU to finish
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:])) * _OVERHEAD_FACTOR + _OVERHEAD_SECONDS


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
