"""Dynamic evaluation (Krause et al., 2018): a net takes a gradient step on what it has scored.

The same pass fills the neural cache of Grave, Joulin and Usunier (2017), whose experts predict the
tokens that followed earlier hidden states similar to the present one, and prefer the latest.
"""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from heldout.models.adaptive import STEP_TOKENS, MemberOutputs
from heldout.models.adaptive.context_counts import TokenTree
from heldout.models.devices import exact_float32, gradients_enabled
from heldout.models.gate import ExpertOutputs
from heldout.models.neural import NeuralModel, head_inputs
from heldout.nets.base import copy_module
from heldout.nets.head import CONFIDENCE_FEATURES
from heldout.nets.network import Network
from heldout.nets.pointer import Copying
from heldout.scoring.model import Ids
from heldout.scoring.scorer import plan_spans, require_no_nan, score_by_spans, span_arrays
from heldout.support.machine import require_memory
from heldout.support.terminal import ProgressMeter

CACHE_SIZE = 2048  # in tokens
# An earlier token's weight is exp(sharpness * cosine) / (distance + DISTANCE_OFFSET) ** decay.
CACHE_EXPERTS = ((12.0, 1.0), (30.0, 0.6))  # each expert's sharpness and decay
DISTANCE_OFFSET = 20
_CACHE_FEATURES = 1 + len(CACHE_EXPERTS)  # the highest cosine, and each expert's highest weight
_ROWS_AT_ONCE = 128  # so that memory does not grow with the window
_SMALL_VOCAB_SIZE = 512
# The learning rates are relative to each tensor's root mean square.
_LEARNING_RATE, _EMBEDDING_LEARNING_RATE = 0.005, 0.02


class NeuralCache:
    """Stores the latest hidden states, each with the token that followed it."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._states = torch.zeros(0, width, device=device)
        self._tokens = torch.zeros(0, dtype=torch.int64, device=device)

    @torch.no_grad()
    def score_and_store(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return [n, experts + features]: the targets' probabilities, and then gate features.

        A row uses only the rows before it, so a text's first row is NaN.
        """
        slices = zip(hidden.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([self._score_and_store(*each) for each in slices])

    def _score_and_store(self, hidden: Tensor, targets: Tensor) -> Tensor:
        queries = F.normalize(hidden, dim=1)
        self._states = torch.cat([self._states[-CACHE_SIZE:], queries])
        self._tokens = torch.cat([self._tokens[-CACHE_SIZE:], targets])
        positions = torch.arange(len(self._tokens), device=queries.device, dtype=queries.dtype)
        distances = positions[-len(queries) :, None] - positions  # [n, cached + n]
        cosines = (queries @ self._states.T).masked_fill_(distances <= 0, -torch.inf)
        log_distances = distances.clamp_(min=0).add_(DISTANCE_OFFSET).log_()
        is_target = targets[:, None] == self._tokens
        probs, features = [], [5 * (cosines.amax(1).clamp(min=0) - 0.7)]  # scaled to about 1
        for sharpness, decay in CACHE_EXPERTS:
            weights = (sharpness * cosines).sub_(log_distances, alpha=decay).softmax(1)
            probs.append((weights * is_target).sum(1))
            features.append(weights.amax(1))
        return torch.stack([*probs, *features], 1)


def score_each(
    model: NeuralModel, sequences: Sequence[Ids], window: int, stride: int, tree: TokenTree | None
) -> Iterator[MemberOutputs]:
    """Score each sequence by dynamic evaluation, starting from the saved weights."""
    # Sequences that end before the first gradient step share batches, and get an empty cache.
    limit = min(window, STEP_TOKENS)
    short = [each for each in sequences if len(each) <= limit]
    static = iter(score_by_spans(model, short, window, stride, with_features=True) if short else [])
    for tokens in sequences:
        if len(tokens) > limit:
            yield learn_from(model, tokens, window, stride, tree)[0]
        else:
            no_cache = ExpertOutputs.left_out(len(tokens), len(CACHE_EXPERTS), _CACHE_FEATURES)
            yield MemberOutputs(next(static), no_cache)


def learn_from(
    model: NeuralModel, tokens: Ids, window: int, stride: int, tree: TokenTree | None
) -> tuple[MemberOutputs, NeuralModel]:
    """Score `tokens` with a copy of the model that trains on each chunk after scoring it.

    Return that copy too. With a `tree`, the outputs include the log-odds of its decisions.
    """
    if model.device.type == "cpu":
        _require_memory(model.network, max(1, STEP_TOKENS // stride), min(window, len(tokens)))
    # Keeping a small array from every step instead would fragment the heap, by 1 kB per token.
    net_outputs = np.empty((len(tokens), 1 + CONFIDENCE_FEATURES), np.float32)
    cached = np.full((len(tokens), len(CACHE_EXPERTS) + _CACHE_FEATURES), np.nan, np.float32)
    decision_logits, done = array("f"), 0
    cache = NeuralCache(model.network.net.width, model.device)
    with (
        exact_float32(model.device),
        gradients_enabled(model.device),
        ProgressMeter("Adapting", len(tokens)) as meter,
    ):
        network = copy_module(model.network).eval().requires_grad_()
        for module in network.modules():
            if isinstance(module, torch.nn.RNNBase):  # cuDNN has no backward pass in eval mode
                module.train().dropout = 0.0
        adapted, optimizer = NeuralModel(network, model.tokenizer), _optimizer(network)
        # A chunk is scored before the net has trained on it, and is later used only as context.
        for hidden, targets, copying in _chunks(adapted, tokens, window, stride):
            rows, done = slice(done, done + len(targets)), done + len(targets)
            log_probs = network.head(hidden, targets, copying)
            features = network.head.confidence(hidden.detach(), copying)
            net_outputs[rows] = torch.cat([log_probs.detach()[:, None], features], 1).cpu().numpy()
            if not network.net.gives_logits:  # logits are too wide to cache
                cached[rows] = cache.score_and_store(hidden, targets).cpu().numpy()
            if tree:
                with torch.no_grad():
                    distributions = network.head.distribution(hidden, copying).cpu().numpy()
                logits = tree.logits(distributions, tree.decisions(tokens[rows]))
                decision_logits.frombytes(logits.tobytes())
            (log_probs.sum() / -STEP_TOKENS).backward()
            optimizer.step()
            optimizer.zero_grad()
            meter.advance(len(targets))
    cached[:STEP_TOKENS] = np.nan  # the first chunk has no cache, however long the text is
    of_cache = ExpertOutputs.from_cache_probs(*np.hsplit(cached, [len(CACHE_EXPERTS)]))
    return MemberOutputs(require_no_nan(net_outputs), of_cache, np.array(decision_logits)), adapted


def _require_memory(network: Network, windows: int, window: int) -> None:
    shape = (1, STEP_TOKENS) if network.net.recurrent else (windows, window)
    activations = 3 * network.activations(*shape, on_cpu=True)
    # The copy of the weights, their gradients and Adam's two moments.
    weights = 4 * sum(each.numel() for each in network.parameters())
    require_memory(4 * (weights + activations), "Adapting this net", "Leave out --adapt.")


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
    model: NeuralModel, tokens: Ids, window: int, stride: int
) -> Iterator[tuple[Tensor, Tensor, Copying | None]]:
    """Yield the head's inputs for each gradient step."""
    spans, start_id = plan_spans([len(tokens)], window, stride), model.tokenizer.start_id
    spans_per_step = 1 if model.network.net.recurrent else max(1, STEP_TOKENS // stride)
    for index in range(0, len(spans), spans_per_step):
        arrays = span_arrays(tokens, spans[index : index + spans_per_step], start_id)[1:]
        inputs, targets, scored = (torch.from_numpy(each).to(model.device) for each in arrays)
        for part, hidden, copying in head_inputs(model.network, inputs, scored, STEP_TOKENS):
            yield hidden, targets[:, part][scored[:, part]], copying
