"""What every decoder-only transformer does: build its blocks, and run them with a KV cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.base import Net
from heldout.nets.layers import MLP, Attention, Block, KVCache
from heldout.nets.parts import build_part
from heldout.support.errors import require_fraction, require_positive

Positions = Literal["rope", "learned", "none"]
# What `input_vectors` needs of the earlier tokens, and each block's KV cache. A net that keeps no
# caches has all tokens so far.
State = tuple[Tensor, list[KVCache]]
# The head of the standard architectures: one softmax over the whole vocabulary, and nothing else.
PLAIN_HEAD: dict[str, Any] = {"cutoffs": [], "pointer": False, "bias": False}


class Decoder(Net):
    """An embedding, blocks and a last norm, which a subclass builds."""

    blocks: nn.ModuleList
    last_norm: nn.Module
    positions: nn.Embedding | None  # learned position embeddings [context, width]

    def __init__(self, layers: int, width: int, context: int, dropout: float) -> None:
        super().__init__()
        require_positive("model.", layers=layers, width=width, context=context)
        require_fraction("model.", dropout=dropout)
        self.width, self.context, self.dropout = width, context, dropout

    def build_blocks(
        self,
        attention: partial[Any],
        mlp: partial[Any],
        attention_norm: Callable[[], nn.Module],
        mlp_norm: Callable[[], nn.Module],
        **options: Any,
    ) -> nn.ModuleList:
        """Build each block from these stock parts, or from those that `preset_arguments` name."""
        blocks, arguments = nn.ModuleList(), self.preset_arguments
        for index in range(arguments["layers"]):
            stock = {"attention": attention, "mlp": mlp}
            parts: dict[str, Any] = {
                key: build_part(key, each, arguments, index) for key, each in stock.items()
            }
            if self.dropout:  # as a hook, so that a block of one's own cannot lose it by mistake
                for part in parts.values():
                    part.register_forward_hook(partial(_drop_output, self.dropout))
            parts |= {"attention_norm": attention_norm(), "mlp_norm": mlp_norm()}
            block = partial(Block, self.width, **parts, **options)
            blocks.append(build_part("block", block, arguments, index))
        return blocks

    def input_vectors(self, tokens: Tensor, earlier: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the first block's input [batch, time, width], and `earlier` for the next call."""
        so_far = tokens if earlier is None else torch.cat([earlier, tokens], dim=1)
        x = self.embedding(tokens)
        if self.positions is not None:
            end = so_far.shape[1]
            x = x + self.positions(torch.arange(end - tokens.shape[1], end, device=tokens.device))
        return F.dropout(x, self.dropout, self.training), so_far

    def forward(
        self, tokens: Tensor, state: State | None = None, *, use_cache: bool = True
    ) -> tuple[Tensor, State | None]:
        """With `use_cache=False`, no KV cache is kept and the state is None."""
        earlier, caches = state or (None, [])
        first_new = 0
        # A replaced part knows nothing of a cache, and even an MLP may look at earlier positions,
        # as a causal convolution or a router with a capacity does. No test on sample inputs can
        # rule that out, so such a net rereads the whole window.
        rereads = not caches and any(self.replaced_parts())
        if rereads and earlier is not None:
            first_new = earlier.shape[1]
            tokens, earlier = torch.cat([earlier, tokens], dim=1), None
        elif not rereads and (use_cache or caches):
            # Copies, so that the caller's state can be continued more than once.
            caches = [dict(each) for each in caches] or [{} for _ in self.blocks]

        x, earlier = self.input_vectors(tokens, earlier)
        for index, block in enumerate(self.blocks):
            x = block(x, caches[index]) if caches else block(x)
        state = (tokens if rereads else earlier, caches)
        x = self.last_norm(x)
        return x[:, first_new:] if first_new else x, state if use_cache else None

    def replaced_parts(self) -> Iterator[tuple[str, nn.Module]]:
        for block in self.blocks:
            if type(block) is not Block:
                yield "block", block
                continue
            for key, stock in ("attention", Attention), ("mlp", MLP):
                if type(part := getattr(block, key)) is not stock:
                    yield key, part


def _drop_output(rate: float, part: nn.Module, _: Any, output: Tensor) -> Tensor:
    return F.dropout(output, rate, part.training)
