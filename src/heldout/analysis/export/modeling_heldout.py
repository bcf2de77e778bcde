"""Any of heldout's built-in nets as a `transformers` model.

This file is copied into an export, with the source files that it imports.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from heldout.nets.base import Net
from heldout.nets.gpt2 import GPT2
from heldout.nets.head import Head, HeadSettings
from heldout.nets.llama import Llama
from heldout.nets.lstm import LSTM
from heldout.nets.transformer import Transformer


class HeldoutConfig(PretrainedConfig):  # type: ignore[misc]
    """`max_seq_len` is the length of the sliding window, and `stride` is how far it moves.

    There is no `max_position_embeddings`, which `generate` and lm-evaluation-harness would take
    for a limit on the length of the whole text.
    """

    model_type = "heldout"


class Window(NamedTuple):
    """The tokens in the current sliding window, and the net's state after reading them."""

    tokens: Tensor  # [batch, time]
    state: Any = None  # a KV cache or an LSTM's state, with the batch first in every tensor
    hidden: Any = None  # for a head with a pointer, the net's output [batch, time, width]


@dataclass
class HeldoutCache:
    """What a batch needs in order to continue. Like any cache, `forward` updates it in place."""

    windows: list[Window]  # one for each row, since padding leaves them at different positions
    last_log_probs: Tensor  # [batch, 1, vocab], at each row's last token that is not padding
    length: int = 0  # with the padding
    is_compileable = False
    is_croppable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.windows = [self.windows[row] for row in beam_idx.tolist()]
        self.last_log_probs = self.last_log_probs[beam_idx]


class HeldoutForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    """The net with its head. It reads a text of any length, through a sliding window."""

    config_class = HeldoutConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # The last id is the start token, which is read as a line end and never predicted.
        vocab_size = config.vocab_size - 1
        nets = {net.__name__: net for net in (Transformer, Llama, GPT2, LSTM)}
        self.net: Net = nets[config.net](vocab_size, **config.arguments)
        self.head = Head(self.net.embedding, self.net.width, HeadSettings(**config.head))
        if self.head.pointer:
            self.head.pointer.uncopied_id = config.uncopied_id
        self.head.ranks = torch.arange(vocab_size) if config.has_ranks else None
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Do nothing: the nets initialise themselves, and loaded weights must not be replaced."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.net.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: HeldoutCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: HeldoutCache | None = None,  # the name of `past_key_values` in newer transformers
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Return logits [batch, time, vocab] that are normalised log-probabilities.

        Padding may stand anywhere. It is skipped, and repeats the logits of the token before it.
        The hidden states are each block's input, if the net has blocks, and then the net's output.
        """
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        states = len(getattr(self.net, "blocks", ())) + 1 if output_hidden_states else 0
        cache = past_key_values if cache is None else cache
        if not isinstance(cache, HeldoutCache | None):
            raise TypeError("This model takes only a cache that it returned. Leave the first out.")
        use_cache = cache is not None or (not self.training if use_cache is None else use_cache)
        ids = self._start_as_line_end(input_ids)
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        is_token = mask[:, -ids.shape[1] :].bool()  # the mask covers the cached positions too
        empty, size = Window(ids[:1, :0]), len(self.head.bias)
        if cache is None:  # padding before the first token gets a uniform distribution
            uniform = torch.full((len(ids), 1, size), -math.log(size), device=ids.device)
            cache = HeldoutCache([empty] * len(ids), uniform)

        if use_cache or (is_token[:, 1:] & ~is_token[:, :-1]).any():
            outputs = self._read_without_padding(ids, is_token, cache.windows, states)
        else:  # padding on the right cannot reach any token, so the batch is read in one piece
            outputs, _ = self._read(ids, Window(ids[:, :0]), states)
        # For each position, the last one up to it that holds a token. 0 is the cached one.
        positions = torch.arange(1, ids.shape[1] + 1, device=ids.device)
        latest = (positions * is_token).cummax(1).values
        rows = torch.arange(len(ids), device=ids.device)[:, None]
        cached = F.pad(cache.last_log_probs, (0, states * self.net.width))
        outputs = torch.cat([cached, outputs], 1)[rows, latest]
        log_probs, *hidden = outputs.split([size, *[self.net.width] * states], -1)
        cache.last_log_probs, cache.length = log_probs[:, -1:].clone(), cache.length + ids.shape[1]

        logits, loss = F.pad(log_probs, (0, 1), value=-1e30), None
        if labels is not None:
            # With gradient accumulation, Trainer passes `num_items_in_batch` to divide the sum by.
            targets = self._start_as_line_end(labels)
            loss = self.loss_function(logits, targets, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss, logits, cache if use_cache else None, (*hidden,) or None
        )

    def _start_as_line_end(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids == self.config.vocab_size - 1, self.config.line_end_id)

    def _read_without_padding(
        self, ids: Tensor, is_token: Tensor, windows: list[Window], states: int
    ) -> Tensor:
        """Return what `_read` does, and advance the windows in place."""
        # The nets take no mask, so only rows with equally many old and new tokens share a call.
        groups = defaultdict(list)
        for row, count in enumerate(is_token.sum(1).tolist()):
            if count:
                groups[windows[row].tokens.shape[1], count].append(row)
        columns = len(self.head.bias) + states * self.net.width
        outputs = torch.zeros(*ids.shape, columns, device=ids.device)
        for (_, count), rows in groups.items():
            chosen = torch.zeros_like(is_token)
            chosen[rows] = is_token[rows]
            before = tree_map(_concatenate, *(windows[row] for row in rows))
            output, after = self._read(ids[chosen].view(len(rows), count), before, states)
            outputs[chosen] = output.flatten(0, 1)
            for index, row in enumerate(rows):
                windows[row] = tree_map_only(Tensor, itemgetter(slice(index, index + 1)), after)
        return outputs

    def _read(self, ids: Tensor, window: Window, states: int) -> tuple[Tensor, Window]:
        """Continue `window` with ids [batch, time]. A full window moves on by the stride.

        Return log-probabilities beside the hidden states: [batch, time, vocab + states * width].
        """
        outputs = []
        while ids.shape[1]:
            overlap = window.tokens[:, :0]  # what the next window shares with this one, and rereads
            if window.tokens.shape[1] == self.config.max_seq_len:
                overlap = window.tokens[:, self.config.stride :]
                window = Window(overlap)
            room = self.config.max_seq_len - window.tokens.shape[1]
            new, ids = ids[:, :room], ids[:, room:]
            with _inputs_of(getattr(self.net, "blocks", ()) if states else ()) as inputs:
                hidden, state = self.net(torch.cat([overlap, new], 1), window.state)
            kept = [each[:, -new.shape[1] :] for each in [*inputs, hidden][:states]]
            tokens, copying = torch.cat([window.tokens, new], 1), None
            if self.head.pointer:
                hidden = hidden if window.hidden is None else torch.cat([window.hidden, hidden], 1)
                copying = self.head.pointer(hidden, tokens, first=window.tokens.shape[1])
            log_probs = self.head.distribution(hidden[:, -new.shape[1] :].flatten(0, 1), copying)
            outputs.append(torch.cat([log_probs.unflatten(0, new.shape), *kept], -1))
            window = Window(tokens, state, hidden if self.head.pointer else None)
        return torch.cat(outputs, 1), window


@contextmanager
def _inputs_of(blocks: Iterable[torch.nn.Module]) -> Iterator[list[Tensor]]:
    inputs: list[Tensor] = []
    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(lambda _, x: inputs.append(x[0])))
        yield inputs


def _concatenate(*rows: Any) -> Any:
    return rows[0] if len(rows) == 1 or rows[0] is None else torch.cat(rows)
