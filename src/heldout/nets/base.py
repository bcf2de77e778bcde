"""The contract that every net keeps."""

from typing import Any, ClassVar

from torch import Tensor, nn

from heldout.nets.presets import Presets


class Net(nn.Module):
    """Maps token ids [batch, time] and a state to hidden vectors [batch, time, width] and a state.

    The state is None at the start of a text. Given back, it must continue the text as though it
    had come in one piece. The constructor takes `vocab_size` and then the keys of its YAML file.
    """

    width: int
    # The length of a training sequence, and the longest window of a net that is not recurrent.
    context: int
    # The input table [vocab_size, width], which a tied head shares.
    embedding: nn.Embedding
    # A recurrent net's state is a tuple of [batch, ...] tensors of fixed size. It is carried from
    # one training batch to the next, and there is no limit to the window.
    recurrent: bool = False
    # For a net with a head of its own: its output is logits, and `width` is their number.
    gives_logits: bool = False
    # Where a net that is not recurrent can read more than `context` tokens.
    longest_window: int | None = None
    # The sizes and regularisation that heldout may choose from. None keeps the net as configured.
    presets: ClassVar[Presets | None] = None

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        raise NotImplementedError
