"""Dynamic evaluation (Krause et al., 2018): a net takes a gradient step on what it has scored."""

import copy
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from heldout.models.adaptive import neural_cache
from heldout.models.gate import ExpertOutputs, Floats
from heldout.models.precision import exact_float32
from heldout.nets.network import Network
from heldout.scoring.model import Ids, LogProbs
from heldout.scoring.scorer import require_numbers, span_arrays
from heldout.scoring.windows import Spans, plan_spans
from heldout.support.terminal import ProgressMeter

STEP_TOKENS = 128
_FEW_TOKENS = 512
_RATE, _TABLE_RATE = 0.005, 0.02  # as shares of a tensor's root mean square


# What `log_probs_and_features` gives, and the experts that go by the likeness of the net's states.
Learned = tuple[LogProbs, ExpertOutputs]


def unlearned(reading: LogProbs) -> Learned:
    """For a text that ends before the first step."""
    return reading, _experts(np.full((len(reading), neural_cache.COLUMNS), np.nan, np.float32))


def read_and_learn(saved: Network, tokens: Ids, start_id: int, window: int, stride: int) -> Learned:
    """From a copy of the network that learns as it goes."""
    spans, results, alike = plan_spans([len(tokens)], window, stride), [], []
    memory = neural_cache.NeuralCache(saved.net.width, saved.head.bias.device)
    with (
        exact_float32(saved.head.bias.device),
        torch.inference_mode(False),
        torch.enable_grad(),
        closing(ProgressMeter("Adapting", len(tokens))) as meter,
    ):
        network = copy.deepcopy(saved).eval().requires_grad_()
        for module in network.modules():
            if isinstance(module, torch.nn.RNNBase):  # cuDNN has no backward pass in eval mode
                module.train().dropout = 0.0
        optimizer = _optimizer(network)
        # A stretch is scored before the net has learned from it, and read again only as context.
        for hidden, targets in _stretches(network, tokens, spans, start_id, stride):
            log_probs = network.head(hidden, targets)
            cues = network.head.confidence(hidden.detach())
            results.append(torch.cat([log_probs.detach()[:, None], cues], 1).cpu().numpy())
            if not network.net.gives_logits:  # those are as wide as the vocabulary
                alike.append(memory.read(hidden, targets).cpu().numpy())
            (log_probs.sum() / -STEP_TOKENS).backward()
            optimizer.step()
            optimizer.zero_grad()
            meter.advance(len(targets))
    reading = require_numbers(np.concatenate(results))
    return (reading, _experts(np.concatenate(alike))) if alike else unlearned(reading)


def _experts(columns: Floats) -> ExpertOutputs:
    columns[:STEP_TOKENS] = np.nan  # so that a text begins as it would score if it ended there
    return ExpertOutputs.of_shares(*np.hsplit(columns, [len(neural_cache.EXPERTS)]))


def _optimizer(network: Network) -> torch.optim.Optimizer:
    """Each tensor's rate follows its size, so that one setting suits nets of any scale."""
    tables = {m.weight for m in network.modules() if isinstance(m, torch.nn.Embedding)}
    groups = []
    for each in network.parameters():
        size = min(1.0, each.detach().square().mean().sqrt().item())
        groups.append({"params": [each], "lr": size * (_TABLE_RATE if each in tables else _RATE)})
    # Among words most rows have next to no gradient, which Adam would blow up to a full step.
    epsilon = 1e-3 if network.vocab_size > _FEW_TOKENS else 1e-8
    return torch.optim.Adam(groups, betas=(0.0, 0.999), eps=epsilon, fused=True)


def _stretches(
    network: Network, tokens: Ids, spans: Spans, start_id: int, stride: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Hidden vectors and their targets, in the order of the text, by the weights of the moment."""
    net, device = network.net, network.head.bias.device
    together = 1 if net.recurrent else max(1, STEP_TOKENS // stride)
    for index in range(0, len(spans), together):
        arrays = span_arrays(tokens, spans[index : index + together], start_id)[1:]
        inputs, targets, scored = (torch.from_numpy(each).to(device) for each in arrays)
        length, state = STEP_TOKENS if net.recurrent else inputs.shape[1], None
        for start in range(0, inputs.shape[1], length):
            part = slice(start, start + length)
            hidden, state = net(inputs[:, part], state)
            state = tuple(each.detach() for each in state) if net.recurrent else None
            if (chosen := scored[:, part]).any():
                yield hidden[chosen], targets[:, part][chosen]
