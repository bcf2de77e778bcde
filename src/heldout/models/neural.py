"""Scores and samples with a trained network, through the `LanguageModel` protocol."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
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
from heldout.nets.pretrained import Pretrained, select_from_cache
from heldout.nets.tensors import extended, rows_of
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import trust, user_code
from heldout.support.importing import class_path

# A recurrent net's scoring window, and the overlap that is read only to warm up its hidden state.
_RECURRENT_WINDOW, _RECURRENT_WARM_UP = 2048, 256
# A recurrent net takes a long window in slices, so that memory does not grow with the window.
_RECURRENT_SLICE = 256
_LOGITS_AT_ONCE = 1 << 26
# Up to this size, a step of generation is too short for a second thread to repay waking it.
_SMALL_WIDTH, _SMALL_VOCABULARY = 128, 4096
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
    tokens: Tensor  # the window so far, [rows, time]
    hidden: Tensor | None  # only for a pointer: the net's output at each of those tokens
    net: Any  # the net's own state, such as a KV cache. Without one it rereads the window


class NeuralModel:
    """A network and its tokenizer. It always scores in float32, without dropout."""

    ignores_window = False
    _stepping_thread: int | None = None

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
        with exact_float32(self.device):  # which also keeps other threads out
            training = [module for module in self.network.modules() if module.training]
            if training:
                self.network.eval()
            try:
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

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Make the settings that `next_log_probs` needs, which it then need not make itself."""
        network = self.network
        is_small = network.net.width <= _SMALL_WIDTH and network.vocab_size <= _SMALL_VOCABULARY
        # A user's net may keep a tensor for later, and training cannot use one from inference mode.
        with self._eval_mode(), nullcontext() if network.code else torch.inference_mode():
            threads = torch.get_num_threads()
            torch.set_num_threads(1 if is_small else threads)
            self._stepping_thread = threading.get_ident()
            try:
                yield
            finally:
                self._stepping_thread = None
                torch.set_num_threads(threads)

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        if self._stepping_thread == threading.get_ident():
            return self._step(tokens, state)
        with self.stepping():
            return self._step(tokens, state)

    def _step(self, tokens: Ids, state: _GenerationState | None) -> tuple[LogProbs, Any]:
        network, head = self.network, self.network.head
        ids, pointer = torch.from_numpy(tokens).to(head.bias.device), head.pointer
        window = torch.cat([state.tokens, ids], 1) if state else ids
        if not self._keeps_state:
            hidden, net_state = network.hidden_states(window), None
        elif state and state.net is not None:
            hidden, net_state = network.net(ids, state.net)
            hidden = hidden if state.hidden is None else extended(state.hidden, hidden)
        else:
            hidden, net_state = network.net(window, None)
        copying = pointer.at_end(hidden, window) if pointer else None
        log_probs = head.distribution(hidden[:, -1], copying)
        kept = hidden if pointer else None
        return log_probs.cpu().numpy(), _GenerationState(window, kept, net_state)

    def select_rows(self, state: Any, rows: list[int]) -> Any:
        indices = torch.tensor(rows, device=self.device)
        if isinstance(self.network.net, Pretrained):
            own = select_from_cache(state.net, indices)
            return _GenerationState(state.tokens[indices], None, own)
        own = state.net if self._has_batch_first else None
        return _GenerationState(*rows_of((state.tokens, state.hidden, own), indices))

    @cached_property
    def _keeps_state(self) -> bool:
        """Whether the net returns a state that continues the text."""
        return isinstance(self.network.net, Pretrained) or self._continues()

    @cached_property
    def _has_batch_first(self) -> bool:
        return self._continues(torch.tensor([1, 0, 1], device=self.device))

    def _continues(self, rows: Tensor | None = None) -> bool:
        net, generator = self.network.net, torch.Generator().manual_seed(0)
        shape = 2, min(net.context, 16)
        tokens = torch.randint(self.network.vocab_size, shape, generator=generator)
        with self._eval_mode():
            return continues_from_state(net, tokens.to(self.device), rows)

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        # The features are those of the head's first softmax, where each tail cluster is one entry.
        probs, head = torch.from_numpy(log_probs).exp(), self.network.head
        if len(head.sizes) > 1:
            probs = probs if head.ranks is None else probs.index_copy(1, head.ranks.cpu(), probs)
            first, *clusters = probs.split(head.sizes, 1)
            probs = torch.cat([first, *(each.sum(1, keepdim=True) for each in clusters)], 1)
        return confidence_features(probs, head.sizes[0]).numpy()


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
