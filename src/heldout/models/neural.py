"""Scores and samples with a trained network, through the `LanguageModel` protocol."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import safetensors.torch
import torch

from heldout.data.tokenizers.base import Tokenizer
from heldout.models.devices import BatchSplitter, choose_device, exact_float32
from heldout.nets.base import Net
from heldout.nets.contract import continues_from_state
from heldout.nets.head import CONFIDENCE_FEATURES, Copying, Head, LogitsHead, confidence_features
from heldout.nets.lstm import LSTM
from heldout.nets.network import Network, net_class
from heldout.nets.parts import PART_KEYS
from heldout.nets.pretrained import Pretrained
from heldout.nets.transformer import MLP, Attention, Transformer
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import user_code
from heldout.support.errors import require
from heldout.support.importing import class_path

# A recurrent net's scoring window, and the overlap that is read only to warm up its hidden state.
_RECURRENT_WINDOW, _RECURRENT_WARM_UP = 2048, 256
# A recurrent net takes a long window in slices, so that memory does not grow with the window.
_RECURRENT_SLICE = 256
# On a CPU, batches and logits that fit its cache are faster than larger ones.
_BATCH_TOKENS = {"cpu": 4096, "recurrent cpu": 1 << 16, "gpu": 1 << 16, "recurrent gpu": 1 << 18}
_LOGITS_AT_ONCE = 1 << 26
# A net's description has a version of its own, since it also travels in mixtures and checkpoints.
_FORMAT_VERSION = 3


def require_trust(path: str, arguments: Mapping[str, Any], trust_code: bool) -> None:
    """Refuse a saved net that is from outside heldout, or has such a part, unless it is trusted."""
    public = Transformer, LSTM, Attention, MLP
    shipped = {*map(class_path, (*public, Pretrained)), *(f"heldout.{e.__name__}" for e in public)}
    parts = {key: arguments[key] for key in PART_KEYS if isinstance(arguments.get(key), Mapping)}
    for name, target in [("net", path), *((k, v.get("_target_")) for k, v in parts.items())]:
        require(
            trust_code or target in shipped,
            f"This model's {name} is {target}, from outside heldout, and loading it runs that "
            "code. If you trust it, pass --trust-code (trust_code=true when training).",
        )


def import_net(path: str, trust_code: bool) -> type[Net]:  # TEMPORARY: use `net_class`
    """Import a net by its dotted path. One from outside heldout needs `trust_code`."""
    require_trust(path, {}, trust_code)
    return net_class(path)


def build_network(description: Mapping[str, Any], trust_code: bool) -> Network:
    """Build the network that a model.json describes, with random weights."""
    require_trust(description["class"], description["arguments"], trust_code)
    code = description.get("code", {}) if trust_code else {}
    # Loading leaves the caller's random state alone.
    with user_code.using(code), torch.random.fork_rng(devices=[]):
        net, vocab_size = description["class"], description["vocab_size"]
        return Network(net, vocab_size, description["head"], **description["arguments"])


class _GenerationState(NamedTuple):
    tokens: torch.Tensor  # the window so far, [1, time]
    hidden: torch.Tensor | None  # only for a pointer: the net's output at each of those tokens
    net: Any  # the net's own state, such as a KV cache


class NeuralModel:
    """A network and its tokenizer. It always scores in float32, without dropout."""

    ignores_window = False
    precision = "float32"

    def __init__(self, network: Network, tokenizer: Tokenizer) -> None:
        self.network, self.tokenizer = network, tokenizer
        self._splitter, net = BatchSplitter(), network.net
        self.max_window = None if net.recurrent else net.longest_window or net.context
        self.window = _RECURRENT_WINDOW if net.recurrent else net.context
        self.stride = (
            self.window - _RECURRENT_WARM_UP if net.recurrent else max(1, net.context // 2)
        )

    @staticmethod
    def load(
        description: Mapping[str, Any],
        weights: bytes,
        tokenizer: Tokenizer,
        device: str = "auto",
        trust_code: bool = False,
    ) -> "NeuralModel":
        network = build_network(description, trust_code).eval()
        network.load_weights(safetensors.torch.load(weights))
        model = NeuralModel(network.to(choose_device(device)), tokenizer)
        model.window, model.stride = description["window"], description["stride"]
        return model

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
        """The size of a planned batch. It ignores the free memory, so that all ranks agree."""
        if self.network.net.gives_logits:
            return (
                _LOGITS_AT_ONCE // self.network.net.width // (2 if self.device.type == "cpu" else 1)
            )
        kind = "cpu" if self.device.type == "cpu" else "gpu"
        return _BATCH_TOKENS[f"recurrent {kind}" if self.network.net.recurrent else kind]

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
        return self._score((inputs, targets, scored), with_features=False)[:, 0]

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self._score((inputs, targets, scored), with_features=True)

    def _score(self, batch: tuple[Ids, Ids, Mask], with_features: bool) -> LogProbs:
        score_rows = partial(self._score_rows, with_features=with_features)
        with self._eval_mode():
            return self._splitter.score(score_rows, batch, self.device, self.bytes_to_score)

    def _score_rows(self, inputs: Ids, targets: Ids, scored: Mask, with_features: bool) -> LogProbs:
        tokens, wanted, mask = (
            torch.from_numpy(a).to(self.device) for a in (inputs, targets, scored)
        )
        head, rows = self.network.head, self._head_rows()
        columns = 1 + CONFIDENCE_FEATURES * with_features
        result = torch.zeros((*tokens.shape, columns), device=self.device)
        for part, hidden in self._hidden_states(tokens):
            # Only scored positions pass through the head.
            chosen = mask[:, part]
            copying = self.network.copying(hidden, tokens[:, part])
            selected = hidden[chosen], wanted[:, part][chosen], copying and copying.at(chosen)
            result[:, part][chosen] = _apply_head(head, *selected, rows, with_features)
        return result[mask].cpu().numpy()

    def _hidden_states(self, tokens: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield slices of the time axis, each with the net's output [batch, time, width] there."""
        if not self.network.net.recurrent:
            yield slice(None), self.network.hidden_states(tokens)
            return
        state = None
        for start in range(0, tokens.shape[1], _RECURRENT_SLICE):
            part = slice(start, start + _RECURRENT_SLICE)
            hidden, state = self.network.net(tokens[:, part], state)
            yield part, hidden

    def _head_rows(self) -> int:
        """Return how many positions pass through the head at once."""
        logits = _LOGITS_AT_ONCE // (1 if self.device.type == "cuda" else 8)
        return max(1, logits // max(self.network.head.sizes))

    def bytes_to_score(self, rows: int, time: int) -> int:
        """Estimate the peak memory of scoring a batch [rows, time], beyond that of the weights."""
        net = self.network.net
        tokens = rows * (min(time, _RECURRENT_SLICE) if net.recurrent else time)
        logits = min(tokens, self._head_rows()) * max(self.network.head.sizes)
        # The net's output with a copy of its scored rows, and the pointer's weights. The softmax
        # copies its logits twice.
        pointer = 8 * time if self.network.head.pointer else 0
        in_head = tokens * (2 * net.width + pointer) + 3 * logits
        if net.gives_logits:
            return 4 * in_head
        # One block's residual stream, queries, keys and values, and two MLP activations.
        linear = [m.out_features for m in net.modules() if isinstance(m, torch.nn.Linear)]
        in_net = tokens * (10 * net.width + 2 * max(linear, default=4 * net.width))
        return 4 * max(in_net, in_head)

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


def _apply_head(
    head: Head | LogitsHead,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    copying: Copying | None,
    rows_at_once: int,
    with_features: bool,
) -> torch.Tensor:
    """Return the targets' log-probabilities [n, 1], and if asked, columns of gate features."""
    results = []
    for start in range(0, max(1, len(targets)), rows_at_once):
        rows = slice(start, start + rows_at_once)
        copied = copying and copying.at(rows)
        features = [head.confidence(hidden[rows], copied)] if with_features else []
        log_probs = head(hidden[rows], targets[rows], copied)
        results.append(torch.cat([log_probs[:, None], *features], 1))
    return torch.cat(results)
