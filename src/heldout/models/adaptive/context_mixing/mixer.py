"""Context mixing, as in the PAQ compressors: an expert that combines many counts with the nets."""

import copy
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from heldout.models.adaptive.context_mixing.context_model import BLOCK_TOKENS, ContextModel
from heldout.models.adaptive.context_mixing.contexts import context_hashes
from heldout.models.adaptive.context_mixing.networks import LogitMixer, learning_on_cpu
from heldout.models.adaptive.context_mixing.token_tree import Decisions, token_log_probs
from heldout.models.adaptive.outputs import STEP_TOKENS
from heldout.models.gate import ExpertOutputs, Floats
from heldout.scoring.model import Ids, LogProbs
from heldout.support.terminal import ProgressMeter

_STEP_TOKENS = 32  # tokens scored between gradient steps
_COUNT_NET_LEARNING_RATE, _MIXER_LEARNING_RATE = 3e-4, 2e-3
_PRIOR_LOGIT = 2.0  # its initial logit in the gate, where a trained model's is 0


class ContextMixer:
    """Reads one text. It starts from the saved model, and learns from what it has scored."""

    def __init__(self, saved: ContextModel, nets: int, start_id: int) -> None:
        self._saved, self._start_id = saved, start_id
        with learning_on_cpu():
            self._count_net, self._mixer = copy.deepcopy(saved.net), LogitMixer(nets)

    def expert_outputs(self, tokens: Ids, net_logits: Sequence[Floats]) -> ExpertOutputs:
        """Score the tokens and learn from them, given each net's log-odds of their decisions."""
        outputs = left_out(len(tokens))
        outputs.log_probs[STEP_TOKENS:, 0] = self._score_and_learn(tokens, net_logits)[STEP_TOKENS:]
        outputs.prior_logits[STEP_TOKENS:] = _PRIOR_LOGIT
        return outputs

    def _score_and_learn(self, tokens: Ids, net_logits: Sequence[Floats]) -> LogProbs:
        saved, results, done = self._saved, [], 0
        contexts = context_hashes(np.append(self._start_id, tokens[:-1]), saved.texts)
        groups = [
            {"params": self._count_net.parameters(), "lr": _COUNT_NET_LEARNING_RATE},
            {"params": self._mixer.parameters(), "lr": _MIXER_LEARNING_RATE},
        ]
        with learning_on_cpu(), closing(ProgressMeter("Mixing contexts", len(tokens))) as meter:
            optimizer = torch.optim.Adam(groups, betas=(0.0, 0.999), fused=True)  # RMSprop
            for start in range(0, len(tokens), BLOCK_TOKENS):
                decisions = saved.tree.decisions(tokens[start : start + BLOCK_TOKENS])
                rows = slice(done, done + len(decisions.nodes))
                done = rows.stop
                features = saved.features(contexts, tokens[:start], decisions)
                of_nets = _as_columns([each[rows] for each in net_logits], len(features))
                results.append(self._read_block(features, of_nets, decisions, optimizer))
                meter.advance(len(results[-1]))
        return np.concatenate(results)

    def _read_block(
        self,
        features: Tensor,
        net_logits: Tensor,
        decisions: Decisions,
        optimizer: torch.optim.Optimizer,
    ) -> LogProbs:
        nodes, targets = torch.tensor(decisions.nodes), torch.tensor(decisions.goes_right).float()
        steps = np.arange(0, decisions.positions[-1] + 1, _STEP_TOKENS)
        logits = np.empty(len(nodes), np.float32)
        for first, end in pairwise([*np.searchsorted(decisions.positions, steps), len(nodes)]):
            rows = slice(first, end)
            of_counts, hidden = self._count_net(features[rows], nodes[rows])
            mixed = self._mixer(of_counts, hidden, net_logits[rows])
            logits[rows] = mixed.detach().numpy()
            # The count net keeps a loss of its own, so that it stays a predictor by itself.
            both = torch.stack([of_counts, mixed])
            F.binary_cross_entropy_with_logits(both, targets[rows].expand_as(both)).backward()
            optimizer.step()
            optimizer.zero_grad()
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


def left_out(tokens: int) -> ExpertOutputs:
    """Return the outputs for tokens at which context mixing has not begun."""
    return ExpertOutputs.from_cache_probs(
        np.full((tokens, 1), np.nan, np.float32), np.zeros((tokens, 0), np.float32)
    )


def _as_columns(columns: Sequence[Floats], rows: int) -> Tensor:
    return torch.tensor(np.array(columns, np.float32).reshape(len(columns), rows).T)
