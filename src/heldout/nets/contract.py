"""Checks that a net keeps the contract of `Net`, by running it on a few random tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from heldout.nets.base import Net, copy_module, name_of
from heldout.nets.tensors import rows_of
from heldout.support.errors import HeldoutError, is_out_of_host_memory, log, require
from heldout.support.importing import describe_error

_LENGTH = 32


def require_attributes(net: Net, vocab_size: int) -> None:
    name = name_of(net)
    for key in ("width", "context"):
        value: Any = getattr(net, key, None)
        require(
            hasattr(value, "__index__") and value > 0,
            f"{name} must set self.{key} to a positive whole number, and it is {value!r}.",
        )
    rows = getattr(getattr(net, "embedding", None), "num_embeddings", 0)
    require(
        net.gives_logits or rows >= vocab_size,
        f"{name} must set self.embedding to its input nn.Embedding, with {vocab_size} rows.",
    )
    require(
        not any(map(nn.parameter.is_lazy, net.parameters())),
        f"{name} has a lazy layer, such as nn.LazyLinear. Give every layer its input size.",
    )


def require_contract(original: Net, vocab_size: int) -> None:
    """Refuse a net whose training or perplexity would be wrong."""
    net = copy_module(original).cpu()
    for key, part in net.replaced_parts():
        part.register_forward_hook(partial(_require_same_shape, key), prepend=True)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for parameter in net.parameters():  # projections that start at zero would hide a fault
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        window = torch.randint(vocab_size, (2, net.context))
        tokens = window[:, :_LENGTH]
        try:
            _check_auxiliary_loss(net.train(), tokens)
            _require_repeatable(net.eval(), tokens)
            _require_causal(net, tokens, vocab_size)
            _require_same_on_a_prefix(net.eval(), window)
            _require_transform_by_row(net, vocab_size)
            if net.recurrent:
                _require_working_state(net, tokens)
        except Exception as error:  # a user's net can raise anything
            if isinstance(error, HeldoutError) or is_out_of_host_memory(error):
                raise
            raise HeldoutError(
                f"{name_of(net)} fails on random tokens: {describe_error(error)}\nA net's "
                f"forward(self, tokens, state=None) must take any number of rows, of 1 to "
                f"{net.context} tokens. A part's is forward(self, x). See docs/architectures.md."
            ) from None


def continues_from_state(net: Net, tokens: Tensor, rows: Tensor | None = None) -> bool:
    """Tell whether a net in eval mode gives the same output for `tokens` in pieces as whole.

    With `rows`, only those go on after the first piece, so the state must have the batch first.
    """
    try:
        return _is_same_in_pieces(net, tokens, rows)
    except Exception:  # a net that was not written for a state can fail on one in any way
        return False


def _is_same_in_pieces(net: Net, tokens: Tensor, rows: Tensor | None = None) -> bool:
    """Feed the tokens as generation does: a prompt, single tokens, and a further prompt."""
    half = max(1, tokens.shape[1] // 2)
    hidden, state = net(tokens[:, :half], None)
    if rows is not None:
        tokens, hidden, state = rows_of((tokens, hidden, state), rows)
    outputs = [hidden]
    for piece in filter(Tensor.numel, tokens[:, half:].tensor_split([1, 2], 1)):
        if state is None:
            return False
        hidden, state = net(piece, state)
        outputs.append(hidden)
    return state is not None and _is_close(torch.cat(outputs, 1), net(tokens, None)[0])


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Compare outputs from inputs of different shapes, whose sums are rounded differently."""
    return bool((first - second).abs().max() <= 1e-3 * second.abs().max())


def _shapes(value: Any) -> Any:
    """Return what a module gave, with each tensor replaced by its shape."""
    if isinstance(value, tuple | list):
        return tuple(map(_shapes, value))
    return list(value.shape) if isinstance(value, Tensor) else type(value).__name__


def _require_same_shape(key: str, part: nn.Module, inputs: tuple[Tensor], output: Any) -> None:
    """Check a replaced part's output, which the residual sum might otherwise broadcast."""
    require(
        _shapes(output) == _shapes(inputs[0]),
        f"model.{key} must return one tensor in the shape of its input, {_shapes(inputs[0])}, and "
        f"returned {_shapes(output)}. A loss of its own belongs in a method auxiliary_loss().",
    )


def _hidden(net: Net, tokens: Tensor) -> Tensor:
    """Call the net, and check the form of what it returns."""
    output, expected = net(tokens, None), [*tokens.shape, net.width]
    require(
        isinstance(output, tuple | list) and len(output) == 2 and _shapes(output[0]) == expected,
        f"{name_of(net)} must return (hidden, state), and returned {_shapes(output)}. `hidden` is "
        f"[batch, time, width], here {expected}, with no output layer. The state may be None.",
    )
    hidden: Tensor = output[0]
    require(hidden.isfinite().all(), f"{name_of(net)} returns NaN or infinity on random tokens.")
    return hidden


@torch.enable_grad()
def _check_auxiliary_loss(net: Net, tokens: Tensor) -> None:
    _hidden(net, tokens)
    loss, subject = torch.as_tensor(net.auxiliary_loss()), f"The auxiliary_loss() of {name_of(net)}"
    require(loss.numel() == 1, f"{subject} must return a scalar, such as a mean over the batch.")
    if loss and not loss.requires_grad:
        log.warning("%s has no gradient, so it changes nothing in training.", subject)


def _require_repeatable(net: Net, tokens: Tensor) -> None:
    require(
        torch.allclose(_hidden(net, tokens), _hidden(net, tokens), atol=1e-5, rtol=1e-4),
        f"{name_of(net)} gives two outputs for the same tokens in eval mode. Apply dropout only if "
        "self.training, and keep no memory between calls outside of `state`.",
    )


def _require_causal(net: Net, tokens: Tensor, vocab_size: int) -> None:
    """Change all but the first row's start. Windows overlap, so a row holds another's future."""
    length = tokens.shape[1]
    for training, cut in (True, 1), (False, length // 2), (False, length - 1):
        changed, outputs = (tokens + 1) % vocab_size, []
        changed[0, :cut] = tokens[0, :cut]
        for version in tokens, changed:
            torch.default_generator.manual_seed(1)  # the same dropout masks
            outputs.append(_hidden(net.train(training), version)[0, :cut])
        require(
            torch.allclose(outputs[0], outputs[1], atol=1e-5, rtol=1e-4),
            f"{name_of(net)} sees the future: changing later tokens and other rows of the batch "
            "changed its output, so its perplexity would mean nothing. Make it causal. torch's "
            "own attention and recurrent layers also need batch_first=True.",
        )


def _require_same_on_a_prefix(net: Net, window: Tensor) -> None:
    """Compare with a whole window, which also finds a leak from beyond the first tokens."""
    whole = _hidden(net, window[:1])
    for length in 1, max(1, net.context // 2 - 1), max(1, net.context * 3 // 4 - 1):
        require(
            _is_close(_hidden(net, window[:, :length])[:1], whole[:, :length]),
            f"{name_of(net)} sees the future, or depends on the shape of the batch: adding later "
            "tokens or other rows changed its output. Only a row's earlier tokens may count.",
        )


def _require_transform_by_row(net: Net, vocab_size: int) -> None:
    """The head gives it the logits of many positions at once, later ones among them."""
    logits = 10 * torch.randn(3, vocab_size)
    together, alone = (net.transform_logits(each.clone()) for each in (logits, logits[:1]))
    require(
        _shapes(together) == _shapes(logits) and torch.allclose(together[:1], alone, atol=1e-4),
        f"The transform_logits of {name_of(net)} must map [positions, vocabulary] to the same "
        "shape, and each row by itself. Otherwise it sees the future.",
    )


def _require_working_state(net: Net, tokens: Tensor) -> None:
    one, two = (_shapes(net(each, None)[1]) for each in (tokens[:1, :1], tokens))
    is_tuple = isinstance(one, tuple) and all(shape[:1] == [1] for shape in one)
    require(
        is_tuple and two == tuple([len(tokens), *shape[1:]] for shape in one),
        f"{name_of(net)} is recurrent, so its state must be a tuple of tensors of fixed size, each "
        f"with the batch first. For {len(tokens)} rows it returned {two}.",
    )
    require(
        _is_same_in_pieces(net, tokens),
        f"{name_of(net)} gives another output for a text in pieces than for the whole text. Carry "
        "everything in the state, or set recurrent = False.",
    )
