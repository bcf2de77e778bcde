"""Context mixing, as in the PAQ compressors, for the dynamic evaluation of character models.

Two small networks turn the statistics of context_counts.py and the nets' predictions into one
probability for each decision. A `ContextModel` has the counts of a run's training text, and a
`ContextMixer` goes on from them as it reads a new text.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.models.adaptive import STEP_TOKENS
from heldout.models.adaptive.context_counts import (
    MAX_COUNTED_TOKENS,
    CountTable,
    Decisions,
    Hashes,
    TokenTree,
    context_hashes,
    decision_statistics,
    token_log_probs,
)
from heldout.models.devices import gradients_enabled
from heldout.models.gate import ExpertOutputs, Floats
from heldout.scoring.model import Ids, LogProbs
from heldout.support import array_files
from heldout.support.terminal import ProgressMeter

_FEATURES_PER_CONTEXT = 5
_WIDTH, _HIDDEN, _MIXER_HIDDEN = 96, 32, 16
_INITIAL_WEIGHT = 0.1  # of each context's log-odds
BLOCK_TOKENS = 1 << 14  # the features of so many tokens are held at once
VERSION = 1
_BATCH_SIZE, _LEARNING_RATE, _WARMUP_STEPS, _WEIGHT_DECAY = 384, 0.007, 20, 0.1
_MAX_EPOCHS = 2
_TOKENS_PER_UPDATE = 32  # tokens scored between gradient steps
_COUNT_NET_LEARNING_RATE, _MIXER_LEARNING_RATE = 3e-4, 2e-3
_PRIOR_LOGIT = 2.0  # its initial logit in the gate, where a trained model's is 0


@contextmanager
def learning_on_cpu() -> Iterator[None]:
    """Allow gradients, with a fixed seed that leaves the caller's random state alone."""
    with gradients_enabled(torch.device("cpu")), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def count_features(statistics: Tensor) -> Tensor:
    """Return the features [5, decisions] of one context, from its `decision_statistics`."""
    counts, ages = statistics.split(2)
    left, right = (counts + 0.3).log()
    is_seen = counts.clamp(max=1)
    recency = (1 - (ages + 4).log() / 16).clamp(min=0)
    log_odds = (right - left) / 2  # `CountNet` expects this first
    total, latest = (counts[0] + counts[1] + 1).log() / 4, torch.maximum(recency[0], recency[1])
    return torch.stack([log_odds, is_seen[1] - is_seen[0], recency[1] - recency[0], total, latest])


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


@dataclass(frozen=True)
class ContextModel:
    texts: Sequence[str]  # of each token in the vocabulary
    tree: TokenTree
    tables: Sequence[CountTable]  # one for each kind of context
    net: CountNet

    @staticmethod
    def train(tokens: Ids, texts: Sequence[str], training_tokens: int) -> "ContextModel":
        """Count `tokens`, and train the net on about `training_tokens` from their end.

        The training is prequential: each token is predicted from the counts of those before it.
        """
        tree = TokenTree.build(texts, np.bincount(tokens, minlength=len(texts)))
        leaves = tree.leaf_of_token[tokens]
        contexts = context_hashes(np.append(tokens[0], tokens[:-1]), texts)
        first = max(len(tokens) - training_tokens, len(tokens) // 8)
        epochs = min(_MAX_EPOCHS, round(training_tokens / (len(tokens) - first)))
        with learning_on_cpu():
            tables = [CountTable.count(each[:first], leaves[:first]) for each in contexts]
            model = ContextModel(texts, tree, tables, CountNet(len(contexts), len(texts)))
            model._fit_net(contexts[:, first:], tokens[first:], epochs)
        return replace(model, tables=[CountTable.count(each, leaves) for each in contexts])

    def _fit_net(self, contexts: Hashes, tokens: Ids, epochs: int) -> None:
        optimizer = torch.optim.AdamW(
            self.net.parameters(), betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True
        )
        starts = [*range(0, len(tokens), BLOCK_TOKENS)] * epochs
        blocks = [self.tree.decisions(tokens[at : at + BLOCK_TOKENS]) for at in starts]
        step, steps = 0, sum(-(-len(each.nodes) // _BATCH_SIZE) for each in blocks)
        for start, decisions in zip(starts, blocks, strict=True):
            features = self.features(contexts, tokens[:start], decisions)
            nodes, targets = torch.tensor(decisions.nodes), torch.tensor(decisions.goes_right)
            for rows in torch.randperm(len(nodes)).split(_BATCH_SIZE):
                scale = min((step + 1) / _WARMUP_STEPS, 1 - step / steps)
                optimizer.param_groups[0]["lr"] = _LEARNING_RATE * scale
                logits, _ = self.net(features.index_select(0, rows), nodes[rows])
                F.binary_cross_entropy_with_logits(logits, targets[rows].float()).backward()
                optimizer.step()
                optimizer.zero_grad()
                step += 1

    def features(self, contexts: Hashes, before: Ids, decisions: Decisions) -> Tensor:
        """Return the net's input for a block of `decisions`, which follows the tokens `before`.

        `contexts` begins where `before` does. The counts cover the saved tables, those tokens and
        the block's earlier decisions.
        """
        start, rows = len(before), []
        recent = slice(max(0, start - MAX_COUNTED_TOKENS), start)
        leaves = self.tree.leaf_of_token[before[recent]]
        for own, saved in zip(contexts, self.tables, strict=True):
            earlier = [(saved, start), (CountTable.count(own[recent], leaves), 0)]
            statistics = decision_statistics(own[start:], decisions, self.tree, earlier)
            rows.append(count_features(torch.from_numpy(statistics)))
        return torch.cat(rows).T.contiguous()

    def to_bytes(self) -> list[memoryview]:
        description = json.dumps({"version": VERSION, "texts": list(self.texts)}).encode()
        return array_files.parts_of(
            {
                "description": np.frombuffer(description, np.uint8),
                "tree.leaf_of_token": self.tree.leaf_of_token,
                "tree.ranges": self.tree.ranges,
                **{f"counts.{at}": each.to_entries() for at, each in enumerate(self.tables)},
                **{f"net.{name}": each.numpy() for name, each in self.net.state_dict().items()},
            }
        )

    @staticmethod
    def from_bytes(content: bytes) -> "ContextModel":
        arrays = array_files.views_of(content)
        description = json.loads(arrays["description"].tobytes())
        if description["version"] != VERSION:
            raise ValueError("it is from a newer heldout")
        tree = TokenTree(arrays["tree.leaf_of_token"].copy(), arrays["tree.ranges"].copy())
        contexts = sum(name.startswith("counts.") for name in arrays)
        tables = [CountTable.from_entries(arrays[f"counts.{at}"]) for at in range(contexts)]
        with learning_on_cpu():
            net = CountNet(contexts, len(description["texts"]))
        net.load_state_dict({key: torch.tensor(arrays[f"net.{key}"]) for key in net.state_dict()})
        return ContextModel(description["texts"], tree, tables, net)


class ContextMixer:
    """Reads one text. It starts from the saved model, and learns from what it has scored."""

    def __init__(self, saved: ContextModel, nets: int, start_id: int) -> None:
        self._saved, self._start_id = saved, start_id
        with learning_on_cpu():
            self._count_net, self._mixer = copy.deepcopy(saved.net), LogitMixer(nets)
            groups = [
                {"params": self._count_net.parameters(), "lr": _COUNT_NET_LEARNING_RATE},
                {"params": self._mixer.parameters(), "lr": _MIXER_LEARNING_RATE},
            ]
            self._optimizer = torch.optim.Adam(groups, betas=(0.0, 0.999), fused=True)  # RMSprop

    def expert_outputs(self, tokens: Ids, net_logits: Sequence[Floats]) -> ExpertOutputs:
        """Score the tokens and learn from them, given each net's log-odds of their decisions."""
        saved, outputs, done = self._saved, ExpertOutputs.left_out(len(tokens), 1, 0), 0
        contexts = context_hashes(np.append(self._start_id, tokens[:-1]), saved.texts)
        with learning_on_cpu(), ProgressMeter("Mixing contexts", len(tokens)) as meter:
            for start in range(0, len(tokens), BLOCK_TOKENS):
                block = slice(start, start + BLOCK_TOKENS)
                decisions = saved.tree.decisions(tokens[block])
                rows, done = slice(done, done + len(decisions.nodes)), done + len(decisions.nodes)
                features = saved.features(contexts, tokens[:start], decisions)
                of_nets = _as_columns([each[rows] for each in net_logits], len(features))
                outputs.log_probs[block, 0] = self._read_block(features, of_nets, decisions)
                meter.advance(len(tokens[block]))
        outputs.log_probs[:STEP_TOKENS], outputs.prior_logits[STEP_TOKENS:] = -np.inf, _PRIOR_LOGIT
        return outputs

    def _read_block(self, features: Tensor, net_logits: Tensor, decisions: Decisions) -> LogProbs:
        nodes, targets = torch.tensor(decisions.nodes), torch.tensor(decisions.goes_right).float()
        steps = np.arange(0, decisions.positions[-1] + 1, _TOKENS_PER_UPDATE)
        logits = np.empty(len(nodes), np.float32)
        for first, end in pairwise([*np.searchsorted(decisions.positions, steps), len(nodes)]):
            rows = slice(first, end)
            of_counts, hidden = self._count_net(features[rows], nodes[rows])
            mixed = self._mixer(of_counts, hidden, net_logits[rows])
            logits[rows] = mixed.detach().numpy()
            # The count net keeps a loss of its own, so that it stays a predictor by itself.
            both = torch.stack([of_counts, mixed])
            F.binary_cross_entropy_with_logits(both, targets[rows].expand_as(both)).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()
        return token_log_probs(logits, decisions)

    @torch.no_grad()
    def next_outputs(self, tokens: Ids, net_log_probs: LogProbs) -> ExpertOutputs:
        """Return the outputs for the token after `tokens`, given the nets' [nets, vocab_size]."""
        saved, decisions = self._saved, self._saved.tree.every_node()
        contexts = context_hashes(np.append(self._start_id, tokens), saved.texts)
        features = saved.features(contexts, tokens, decisions)
        of_nets = [saved.tree.logits(each[None], decisions) for each in net_log_probs]
        of_counts, hidden = self._count_net(features, torch.tensor(decisions.nodes))
        mixed = self._mixer(of_counts, hidden, _as_columns(of_nets, len(features)))
        log_probs = saved.tree.distribution(mixed.numpy())[:, None]
        return ExpertOutputs(log_probs, np.zeros((1, 0), np.float32), np.full((1, 1), _PRIOR_LOGIT))


def _as_columns(columns: Sequence[Floats], rows: int) -> Tensor:
    return torch.tensor(np.array(columns, np.float32).reshape(len(columns), rows).T)
