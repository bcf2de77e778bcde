"""The base class of every net, and the contract that its subclasses keep."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from torch import Tensor, nn

from heldout.nets.presets import Presets


class Net(nn.Module):
    """Maps token ids [batch, time] and a state to hidden vectors [batch, time, width] and a state.

    The state is None at the start of a text. Feeding a text in parts, each with the state from the
    part before, must give the same output as feeding it whole.

    The constructor takes `vocab_size` and then the keys of its YAML file.

    `forward` may also take the keyword `use_cache`. Scoring then passes False when it will not use
    the state, so that the net need not keep a KV cache.
    """

    # The size of the hidden vectors.
    width: int
    # The length of a training sequence, and the longest window of a net that is not recurrent.
    context: int
    # The input embedding [vocab_size, width], whose weight a tied head shares.
    embedding: nn.Embedding
    # A recurrent net's state is a tuple of [batch, ...] tensors of fixed size. It is carried from
    # one training batch to the next, and there is no limit to the window.
    recurrent: bool = False
    # Whether the net outputs logits, in which case `width` is their number. Training also takes
    # this to mean a pretrained net: it validates before the first step, and defaults to float32.
    gives_logits: bool = False
    # The longest window of a net that is not recurrent and can take more than `context` tokens.
    longest_window: int | None = None
    # Whether a pretrained net puts its start token first in every window. None for other nets.
    starts_every_window: bool | None = None
    # The sizes and regularisation that heldout may choose from. None keeps the net as configured.
    presets: ClassVar[Presets | None] = None
    # The values that reached the constructor of the class with the presets, for the keys that they
    # cover. This shows which of them a subclass has set by itself.
    preset_arguments: Mapping[str, Any] = MappingProxyType({})

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        raise NotImplementedError
