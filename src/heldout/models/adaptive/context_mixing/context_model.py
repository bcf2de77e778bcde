"""What a run saves for context mixing: counts of its training text, and a net that reads counts."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from heldout.models.adaptive.context_mixing.contexts import Hashes, context_hashes
from heldout.models.adaptive.context_mixing.counts import (
    CountTable,
    count_contexts,
    decision_statistics,
)
from heldout.models.adaptive.context_mixing.networks import (
    CountNet,
    count_features,
    learning_on_cpu,
)
from heldout.models.adaptive.context_mixing.token_tree import Decisions, TokenTree
from heldout.scoring.model import Ids
from heldout.support import array_files

MAX_COUNTED_TOKENS = 1 << 20
BLOCK_TOKENS = 1 << 14  # the features of so many tokens are held at once
_VERSION = 1
_BATCH_SIZE, _LEARNING_RATE, _WARMUP_STEPS, _WEIGHT_DECAY = 384, 0.007, 20, 0.1
_MAX_EPOCHS = 2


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
        contexts = context_hashes(np.append(tokens[0], tokens[:-1]), texts)
        first = max(len(tokens) - training_tokens, len(tokens) // 8)
        epochs = min(_MAX_EPOCHS, round(training_tokens / (len(tokens) - first)))
        starts = [*range(first, len(tokens), BLOCK_TOKENS)] * epochs
        with learning_on_cpu():
            tables = count_contexts(contexts[:, :first], tokens[:first], tree)
            model = ContextModel(texts, tree, tables, CountNet(len(contexts), len(texts)))
            model._fit_net(contexts[:, first:], tokens[first:], [at - first for at in starts])
        return ContextModel(texts, tree, count_contexts(contexts, tokens, tree), model.net)

    def _fit_net(self, contexts: Hashes, tokens: Ids, starts: Sequence[int]) -> None:
        optimizer = torch.optim.AdamW(
            self.net.parameters(), betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=True
        )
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
        description = json.dumps({"version": _VERSION, "texts": list(self.texts)}).encode()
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
        if description["version"] != _VERSION:
            raise ValueError("it is from a newer heldout")
        tree = TokenTree(arrays["tree.leaf_of_token"].copy(), arrays["tree.ranges"].copy())
        contexts = sum(name.startswith("counts.") for name in arrays)
        tables = [CountTable.from_entries(arrays[f"counts.{at}"]) for at in range(contexts)]
        with learning_on_cpu():
            net = CountNet(contexts, len(description["texts"]))
            net.load_state_dict(
                {key: torch.tensor(arrays[f"net.{key}"]) for key in net.state_dict()}
            )
        return ContextModel(description["texts"], tree, tables, net)
