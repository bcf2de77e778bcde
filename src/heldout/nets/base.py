"""The base class of every net, and the contract that its subclasses keep."""

import copy
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

M = TypeVar("M", bound=nn.Module)


class Net(nn.Module):
    """Maps token ids [batch, time] and a state to hidden vectors [batch, time, width] and a state.

    The state is None at the start of a text. Feeding a text in parts, each with the state from the
    part before, must give the same output as feeding it whole. A net that is not recurrent may
    instead ignore the state and return None for it. Generation then rereads the whole window.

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
    # The file in configs/model whose automatic choices the net gets. By default it is the LSTM's
    # for a recurrent net, and otherwise the transformer's.
    family: str | None = None
    # The keys of `model.head` that belong to the architecture. What a user writes still holds.
    head_defaults: Mapping[str, Any] = MappingProxyType({})
    # The values that reached the constructor of a built-in net, or of a copy of one.
    # heldout chooses such a net's sizes and dropout, except those that a subclass sets by itself.
    preset_arguments: Mapping[str, Any] = MappingProxyType({})

    def keep_arguments(self, variables: Mapping[str, Any]) -> None:
        """Set `preset_arguments` from the `locals()` at the top of a constructor."""
        others = "self", "vocab_size", "__class__"
        self.preset_arguments = {k: v for k, v in variables.items() if k not in others}

    def forward(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def transform_logits(self, logits: Tensor) -> Tensor:
        """Override this to change the logits [positions, vocabulary] in training and in scoring."""
        return logits

    def auxiliary_loss(self) -> Tensor | float:
        """Return a scalar from the last forward pass, such as a router's load-balancing loss.

        It is added to the training loss, and never to a perplexity. By default it is the sum over
        the modules inside the net that have a method of this name.
        """
        return _auxiliary_loss_within(self)

    def replaced_parts(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each module that a setting such as `model.mlp` has put in, with that key."""
        yield from ()


def name_of(net: Net) -> str:
    """Return a net's name for messages, such as "Transformer with SwiGLU"."""
    parts = sorted({type(part).__name__ for _, part in net.replaced_parts()})
    return type(net).__name__ + (f" with {' and '.join(parts)}" if parts else "")


def _auxiliary_loss_within(module: nn.Module) -> Tensor | float:
    total: Tensor | float = 0.0
    for child in module.children():
        # A module that has the method answers for all within it, so nothing counts twice.
        own = getattr(child, "auxiliary_loss", None)
        loss = _auxiliary_loss_within(child) if own is None else own() if callable(own) else own
        total = total if loss is None else total + loss
    return total


def copy_module(module: M) -> M:
    """Return a deep copy, even of a module that keeps a tensor from its last forward pass."""
    with _DetachingCopies():
        return copy.deepcopy(module)


class _DetachingCopies(TorchFunctionMode):
    """torch refuses to deep-copy a tensor that is part of an autograd graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
