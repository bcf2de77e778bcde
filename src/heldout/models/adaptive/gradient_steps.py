"""Dynamic evaluation (Krause et al., 2018): a net takes a gradient step on what it has scored."""

from array import array
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from heldout.models.adaptive import neural_cache
from heldout.models.adaptive.context_mixing.token_tree import TokenTree
from heldout.models.adaptive.outputs import STEP_TOKENS, MemberOutputs
from heldout.models.devices import cuda_hidden
from heldout.models.gate import ExpertOutputs, Floats
from heldout.models.precision import exact_float32
from heldout.nets.base import copy_module
from heldout.nets.head import CONFIDENCE_FEATURES, Copying
from heldout.nets.network import Network
from heldout.scoring.model import Ids, LogProbs
from heldout.scoring.scorer import require_no_nan, span_arrays
from heldout.scoring.windows import Spans, plan_spans
from heldout.support.terminal import ProgressMeter

_SMALL_VOCAB_SIZE = 512
# This is measured. Most of it is torch._dynamo, which building a torch optimizer imports.
_FIXED_BYTES = 120_000_000
# The learning rates are relative to each tensor's root mean square.
_LEARNING_RATE, _EMBEDDING_LEARNING_RATE = 0.005, 0.02


def with_empty_cache(net_outputs: LogProbs) -> MemberOutputs:
    """Return the net's outputs with an empty neural cache, as for a text too short for a step."""
    columns = np.full((len(net_outputs), neural_cache.COLUMNS), np.nan, np.float32)
    return MemberOutputs(net_outputs, _cache_outputs(columns))


def score_with_gradient_steps(
    saved: Network, tokens: Ids, start_id: int, window: int, stride: int, tree: TokenTree | None
) -> tuple[MemberOutputs, Network]:
    """Score `tokens` with a copy of the network that trains on each chunk after scoring it.

    Return that copy too. With a `tree`, the outputs include the log-odds of its decisions.
    """
    spans, done = plan_spans([len(tokens)], window, stride), 0
    # Keeping a small array from every step instead would fragment the heap, by 1 kB per token.
    net_outputs = np.full((len(tokens), 1 + CONFIDENCE_FEATURES), np.nan, np.float32)
    cache_columns = np.full((len(tokens), neural_cache.COLUMNS), np.nan, np.float32)
    decision_logits = array("f")
    cache = neural_cache.NeuralCache(saved.net.width, saved.head.bias.device)
    with (
        exact_float32(saved.head.bias.device),
        cuda_hidden(saved.head.bias.is_cpu),  # or Adam would start CUDA, even on an old driver
        torch.inference_mode(False),
        torch.enable_grad(),
        closing(ProgressMeter("Adapting", len(tokens))) as meter,
    ):
        network = copy_module(saved).eval().requires_grad_()
        for module in network.modules():
            if isinstance(module, torch.nn.RNNBase):  # cuDNN has no backward pass in eval mode
                module.train().dropout = 0.0
        optimizer = _optimizer(network)
        # A chunk is scored before the net has trained on it, and is later used only as context.
        for hidden, targets, copying in _chunks(network, tokens, spans, start_id, stride):
            rows, done = slice(done, done + len(targets)), done + len(targets)
            log_probs = network.head(hidden, targets, copying)
            features = network.head.confidence(hidden.detach(), copying)
            net_outputs[rows] = torch.cat([log_probs.detach()[:, None], features], 1).cpu().numpy()
            if not network.net.gives_logits:  # logits are too wide to cache
                cache_columns[rows] = cache.score_and_store(hidden, targets).cpu().numpy()
            if tree:
                with torch.no_grad():
                    distributions = network.head.distribution(hidden, copying).cpu().numpy()
                logits = tree.logits(distributions, tree.decisions(tokens[rows]))
                decision_logits.frombytes(logits.tobytes())
            (log_probs.sum() / -STEP_TOKENS).backward()
            optimizer.step()
            optimizer.zero_grad()
            meter.advance(len(targets))
    outputs = require_no_nan(net_outputs), _cache_outputs(cache_columns)
    return MemberOutputs(*outputs, np.array(decision_logits)), network


def bytes_needed(network: Network, window: int, stride: int) -> int:
    """Estimate the peak memory of `score_with_gradient_steps`, beyond that of its results."""
    net = network.net
    tokens = STEP_TOKENS if net.recurrent else window * max(1, STEP_TOKENS // stride)
    layer_outputs = sum(m.out_features for m in net.modules() if isinstance(m, torch.nn.Linear))
    activations = 3 * tokens * (layer_outputs + max(network.head.sizes))
    # The copy of the weights, their gradients and Adam's two moments.
    weights = 4 * sum(each.numel() for each in network.parameters())
    return 4 * (weights + activations) + _FIXED_BYTES


def _cache_outputs(columns: Floats) -> ExpertOutputs:
    columns[:STEP_TOKENS] = np.nan  # the first chunk has no cache, as in `with_empty_cache`
    return ExpertOutputs.from_cache_probs(*np.hsplit(columns, [len(neural_cache.EXPERTS)]))


def _optimizer(network: Network) -> torch.optim.Optimizer:
    """Return RMSprop, as Adam without momentum, with learning rates scaled to each tensor."""
    embeddings = {m.weight for m in network.modules() if isinstance(m, torch.nn.Embedding)}
    groups = []
    for each in network.parameters():
        rms = min(1.0, each.detach().square().mean().sqrt().item())
        relative_lr = _EMBEDDING_LEARNING_RATE if each in embeddings else _LEARNING_RATE
        groups.append({"params": [each], "lr": rms * relative_lr})
    # In a large vocabulary most rows have a tiny gradient, which Adam would scale to a full step.
    epsilon = 1e-3 if network.vocab_size > _SMALL_VOCAB_SIZE else 1e-8
    return torch.optim.Adam(groups, betas=(0.0, 0.999), eps=epsilon, fused=True)


def _chunks(
    network: Network, tokens: Ids, spans: Spans, start_id: int, stride: int
) -> Iterator[tuple[Tensor, Tensor, Copying | None]]:
    """Yield the head's inputs for each chunk, computed with the weights of that moment."""
    net, device = network.net, network.head.bias.device
    spans_per_step = 1 if net.recurrent else max(1, STEP_TOKENS // stride)
    for index in range(0, len(spans), spans_per_step):
        arrays = span_arrays(tokens, spans[index : index + spans_per_step], start_id)[1:]
        inputs, targets, scored = (torch.from_numpy(each).to(device) for each in arrays)
        length, state = STEP_TOKENS if net.recurrent else inputs.shape[1], None
        for start in range(0, inputs.shape[1], length):
            part = slice(start, start + length)
            hidden, state = net(inputs[:, part], state)
            state = tuple(each.detach() for each in state) if net.recurrent else None
            if (chosen := scored[:, part]).any():
                copying = network.copying(hidden, inputs[:, part])
                yield hidden[chosen], targets[:, part][chosen], copying and copying.at(chosen)
