"""The two small networks of context mixing. Each weights predictions in the logit domain."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.models.devices import cuda_hidden

_FEATURES_PER_CONTEXT = 5
_WIDTH, _HIDDEN, _MIXER_HIDDEN = 96, 32, 16
_INITIAL_WEIGHT = 0.1  # of each context's log-odds


@contextmanager
def learning_on_cpu() -> Iterator[None]:
    """Allow gradients, with a fixed seed that leaves the caller's random state alone."""
    with (
        cuda_hidden(True),  # or Adam would start CUDA, even on an old driver
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def count_features(statistics: Tensor) -> Tensor:
    """Return the features [5, decisions] of one context, from its `decision_statistics`."""
    counts, ages = statistics.split(2)
    left, right = (counts + 0.3).log()
    is_seen = counts.clamp(max=1)
    recency = (1 - (ages + 4).log() / 16).clamp(min=0)
    return torch.stack(
        [
            (right - left) / 2,  # the log-odds come first
            is_seen[1] - is_seen[0],
            recency[1] - recency[0],
            (counts[0] + counts[1] + 1).log() / 4,
            torch.maximum(recency[0], recency[1]),
        ]
    )


class CountNet(nn.Module):
    """An MLP that reads the counts of all contexts, and gives each context's log-odds a weight."""

    def __init__(self, contexts: int, vocab_size: int) -> None:
        super().__init__()
        self.input = nn.Linear(contexts * _FEATURES_PER_CONTEXT, _WIDTH)
        self.node_embedding = nn.Parameter(torch.zeros(vocab_size - 1, _WIDTH))
        self.hidden = nn.Linear(_WIDTH, _HIDDEN)
        self.output = _zero_linear(_HIDDEN, 1 + contexts)

    def forward(self, features: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds [n] and a hidden state, from features [n, contexts * 5]."""
        hidden = self.input(features) + F.embedding(nodes, self.node_embedding)
        hidden = self.hidden(hidden.relu()).relu()
        bias, weights = self.output(hidden).tensor_split([1], dim=1)
        terms = (weights + _INITIAL_WEIGHT) * features[:, ::_FEATURES_PER_CONTEXT]
        return bias[:, 0] + terms.sum(1), hidden


class LogitMixer(nn.Module):
    """Mixes the log-odds of a `CountNet` with those of the language model's nets.

    It begins halfway between the two. It cannot be trained on the training text, which the nets
    have partly memorised.
    """

    def __init__(self, nets: int) -> None:
        super().__init__()
        inputs = 2 + nets
        self.hidden = nn.Linear(_HIDDEN + 2 * inputs, _MIXER_HIDDEN)
        self.output = _zero_linear(_MIXER_HIDDEN, inputs)

    def forward(self, count_logits: Tensor, count_hidden: Tensor, net_logits: Tensor) -> Tensor:
        """Return the log-odds [n], from the `CountNet`'s results and the nets' [n, nets]."""
        own = count_logits[:, None]
        mean = net_logits.mean(1, keepdim=True) if net_logits.shape[1] else own
        inputs = torch.cat([own / 4, own - mean, net_logits / 4], 1)
        hidden = self.hidden(torch.cat([count_hidden, inputs / 3, inputs.abs() / 3], 1)).relu()
        logits: Tensor = (own + mean)[:, 0] / 2 + (self.output(hidden) * inputs).sum(1)
        return logits


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    for each in layer.parameters():
        nn.init.zeros_(each)
    return layer
