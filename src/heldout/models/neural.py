"""Scores and samples with a trained network, through the `LanguageModel` protocol."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from heldout.data.tokenizers.base import Tokenizer
from heldout.models.devices import BatchSplitter, exact_float32
from heldout.nets.contract import continues_from_state
from heldout.nets.head import CONFIDENCE_FEATURES, confidence_features
from heldout.nets.network import Network
from heldout.nets.pointer import Copying
from heldout.nets.pretrained import Pretrained
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import trust, user_code
from heldout.support.importing import class_path

# A recurrent net's scoring window, and the overlap that is read only to warm up its hidden state.
_RECURRENT_WINDOW, _RECURRENT_WARM_UP = 2048, 256
# A recurrent net takes a long window in slices, so that memory does not grow with the window.
_RECURRENT_SLICE = 256
_LOGITS_AT_ONCE = 1 << 26
# A net's description has a version of its own, since it also travels in mixtures and checkpoints.
_FORMAT_VERSION = 3


def build_network(description: Mapping[str, Any], trust_code: bool) -> Network:
    """Build the network that a model.json describes, with random weights."""
    code = description.get("code", {}) if trust_code else {}
    # Loading leaves the caller's random state alone.
    with (
        trust.only((), "This model", unless=trust_code),
        user_code.using(code),
        torch.random.fork_rng(devices=[]),
    ):
        net, vocab_size = description["class"], description["vocab_size"]
        return Network(net, vocab_size, description["head"], **description["arguments"])


class _GenerationState(NamedTuple):
    tokens: Tensor  # the window so far, [1, time]
    hidden: Tensor | None  # only for a pointer: the net's output at each of those tokens
    net: Any  # the net's own state, such as a KV cache


class NeuralModel:
    """A network and its tokenizer. It always scores in float32, without dropout."""

    ignores_window = False

    def __init__(self, network: Network, tokenizer: Tokenizer) -> None:
        self.network, self.tokenizer = network, tokenizer
        self._splitter, net = BatchSplitter(), network.net
        if network.head.pointer and tokenizer:  # a net may be checked before it has a tokenizer
            network.head.pointer.uncopied_id = tokenizer.uncopied_id
        self.max_window = None if net.recurrent else net.longest_window or net.context
        self.window, self.stride = net.context, max(1, net.context // 2)
        if net.recurrent:
            self.window, self.stride = _RECURRENT_WINDOW, _RECURRENT_WINDOW - _RECURRENT_WARM_UP

    def description(self) -> dict[str, Any]:
        return {
            "kind": "neural",
            "format_version": _FORMAT_VERSION,
            "class": class_path(type(self.network.net)),
            **self.network.description(),
            "window": self.window,
            "stride": self.stride,
        }

    @property
    def device(self) -> torch.device:
        return self.network.head.bias.device

    @property
    def starts_every_window(self) -> bool | None:
        return self.network.net.starts_every_window

    @starts_every_window.setter
    def starts_every_window(self, value: bool | None) -> None:
        self.network.net.starts_every_window = value

    @property
    def batch_tokens(self) -> int:
        """On a CPU, batches and logits that fit its cache are faster than larger ones."""
        net, on_cpu = self.network.net, self.device.type == "cpu"
        if net.gives_logits:
            return _LOGITS_AT_ONCE // net.width // (2 if on_cpu else 1)
        if net.recurrent:
            return 1 << 16 if on_cpu else 1 << 18
        return 1 << 12 if on_cpu else 1 << 16

    @contextmanager
    def _eval_mode(self) -> Iterator[None]:
        """Switch to eval mode and exact float32, and back: a callback may score in mid-training."""
        training = [module for module in self.network.modules() if module.training]
        if training:
            self.network.eval()
        try:
            with exact_float32(self.device):
                yield
        finally:
            for module in training:
                module.training = True

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self._splitter.score(partial(self._score, False), inputs, targets, scored)[:, 0]

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self._splitter.score(partial(self._score, True), inputs, targets, scored)

    def _score(self, with_features: bool, *batch: Ids | Mask) -> LogProbs:
        inputs, targets, scored = (torch.from_numpy(each).to(self.device) for each in batch)
        columns = 1 + CONFIDENCE_FEATURES * with_features
        result = torch.zeros((*inputs.shape, columns), device=self.device)
        with self._eval_mode():
            for part, hidden, copying in head_inputs(self.network, inputs, scored):
                chosen = scored[:, part]
                outputs = self._apply_head(hidden, targets[:, part][chosen], copying, with_features)
                result[:, part][chosen] = outputs
        return result[scored].cpu().numpy()

    def _apply_head(
        self, hidden: Tensor, targets: Tensor, copying: Copying | None, with_features: bool
    ) -> Tensor:
        """Return the targets' log-probabilities [n, 1], and if asked, columns of gate features."""
        head, results = self.network.head, []
        logits = _LOGITS_AT_ONCE // (1 if self.device.type == "cuda" else 8)
        rows_at_once = max(1, logits // max(head.sizes))
        for start in range(0, len(targets), rows_at_once):
            rows = slice(start, start + rows_at_once)
            copied = copying and copying.at(rows)
            features = [head.confidence(hidden[rows], copied)] if with_features else []
            log_probs = head(hidden[rows], targets[rows], copied)
            results.append(torch.cat([log_probs[:, None], *features], 1))
        return torch.cat(results)

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        network, ids = self.network, torch.tensor([tokens], device=self.device)
        with self._eval_mode():
            window = torch.cat([state.tokens, ids], 1) if state else ids
            if self._rereads_window:
                hidden, net_state = network.hidden_states(window), None
            else:
                hidden, net_state = network.net(ids, state.net if state else None)
                if state and network.head.pointer:
                    hidden = torch.cat([state.hidden, hidden], 1)
            copying = network.copying(hidden, window, first=hidden.shape[1] - 1)
            log_probs = network.head.distribution(hidden[:, -1], copying)[0]
        kept = hidden if network.head.pointer else None
        return log_probs.cpu().numpy(), _GenerationState(window, kept, net_state)

    @cached_property
    def _rereads_window(self) -> bool:
        """Whether the net ignores its state, or returns one that does not continue the text."""
        net = self.network.net
        if isinstance(net, Pretrained):
            return False
        shape, generator = (1, min(net.context, 16)), torch.Generator().manual_seed(0)
        tokens = torch.randint(self.network.vocab_size, shape, generator=generator)
        return not continues_from_state(net, tokens.to(self.device))

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        # The features are those of the head's first softmax, where each tail cluster is one entry.
        probs, head = torch.from_numpy(log_probs).exp(), self.network.head
        probs = probs if head.ranks is None else probs.scatter(0, head.ranks.cpu(), probs)
        first, *clusters = probs.split(head.sizes)
        probs = torch.cat([first, *(each.sum(0, keepdim=True) for each in clusters)])
        return confidence_features(probs[None], len(first))[0].numpy()


def head_inputs(
    network: Network, inputs: Tensor, scored: Tensor, recurrent_slice: int = _RECURRENT_SLICE
) -> Iterator[tuple[slice, Tensor, Copying | None]]:
    """Run the net on a batch [batch, time], and yield what the head needs at scored positions.

    Each result is for a slice of the time axis, and is computed with the weights of that moment.
    """
    length, state = recurrent_slice if network.net.recurrent else inputs.shape[1], None
    for start in range(0, inputs.shape[1], length):
        part = slice(start, start + length)
        if network.net.recurrent:
            hidden, state = network.net(inputs[:, part], state)
            state = tuple(each.detach() for each in state)
        else:
            hidden = network.hidden_states(inputs)
        if (chosen := scored[:, part]).any():
            copying = network.copying(hidden, inputs[:, part])
            yield part, hidden[chosen], copying and copying.at(chosen)
