"""Checks that a net keeps the contract of `Net`, by running it on a few random tokens."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from heldout.nets.base import Net, copy_module, name_of
from heldout.support.errors import HeldoutError, is_out_of_host_memory, log, require
from heldout.support.importing import describe_error

_LENGTH = 32
_GUIDE = "docs/architectures.md describes what a net must do."


def require_attributes(net: Net, vocab_size: int) -> None:
    name = type(net).__name__
    for key in ("width", "context"):
        value = getattr(net, key, None)
        require(
            hasattr(value, "__index__") and value is not None and value > 0,
            f"{name} must set self.{key} to a positive whole number, and it is {value!r}. {_GUIDE}",
        )
    require(
        not any(map(nn.parameter.is_lazy, net.parameters())),
        f"{name_of(net)} has a lazy layer, such as nn.LazyLinear, whose weights cannot be counted "
        "or saved before it runs. Give every layer its input size.",
    )
    embedding = getattr(net, "embedding", None)
    require(
        net.gives_logits or getattr(embedding, "num_embeddings", 0) >= vocab_size,
        f"{name} must set self.embedding to its input nn.Embedding, with a row for each of the "
        f"vocab_size={vocab_size} tokens. {_GUIDE}",
    )


def require_contract(original: Net, vocab_size: int) -> None:
    """Refuse a net whose training or perplexity would be wrong."""
    net = copy_module(original).cpu()
    _require_signature(net)
    _watch_parts(net)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for parameter in net.parameters():  # projections that start at zero would hide a fault
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
        window = torch.randint(vocab_size, (2, net.context))
        tokens = window[:, :_LENGTH]
        _check_auxiliary_loss(net.train(), tokens)
        _require_deterministic(net.eval(), tokens)
        _require_causal(net, tokens, vocab_size)
        _require_same_on_a_prefix(net.eval(), window)
        _check_state(net, tokens)


def continues_from_state(net: Net, tokens: Tensor) -> bool:
    """Tell whether a net in eval mode gives the same output for `tokens` in pieces as whole."""
    pieces, state = [], None
    try:
        for piece in _in_pieces(tokens):
            hidden, state = net(piece, state)
            if state is None:
                return False
            pieces.append(hidden)
        return _is_close(torch.cat(pieces, 1), net(tokens, None)[0])
    except Exception:  # a net that was not written for a state can fail on one in any way
        return False


def _in_pieces(tokens: Tensor) -> list[Tensor]:
    """Split the time axis as generation does: a prompt, single tokens, and a further prompt."""
    half = max(1, tokens.shape[1] // 2)
    return [each for each in tokens.tensor_split([half, half + 1, half + 2], 1) if each.numel()]


def _is_close(first: Tensor, second: Tensor) -> bool:
    """Compare outputs from inputs of different shapes, whose sums are rounded differently."""
    return bool((first - second).abs().max() <= 1e-3 * second.abs().max())


def _takes_arguments(module: nn.Module, count: int) -> bool:
    try:
        inspect.signature(module.forward).bind(*range(count))
    except TypeError:
        return False
    return True


def _require_signature(net: Net) -> None:
    for key, part in net.replaced_parts():
        require(
            _takes_arguments(part, 1),
            f"model.{key} ({type(part).__name__}) must define forward(self, x), from [batch, time, "
            "width] to the same. It gets no mask and no positions, so wrap one that needs them.",
        )
    is_defined = type(net).forward is not Net.forward or "forward" in vars(net)
    require(
        is_defined and _takes_arguments(net, 2),
        f"{name_of(net)} must define forward(self, tokens, state=None), and return (hidden, "
        "state). A net with no use for a state ignores it, and returns (hidden, None).",
    )


def _watch_parts(net: Net) -> None:
    """Check each replaced part's output, which the residual sum might otherwise broadcast."""
    for key, part in net.replaced_parts():

        def check(part: nn.Module, inputs: tuple[Tensor, ...], output: Any, key: str = key) -> None:
            require(
                isinstance(output, Tensor) and output.shape == inputs[0].shape,
                f"model.{key} ({type(part).__name__}) must return one tensor in the shape of its "
                f"input, {list(inputs[0].shape)}, and returned {_describe(output)}. A loss of its "
                "own belongs in a method auxiliary_loss().",
            )

        part.register_forward_hook(check)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _run(net: Net, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
    """Call the net, and check the form of what it returns."""
    try:
        output = net(tokens, state)
    except Exception as error:  # a user's net can raise anything
        if isinstance(error, HeldoutError | MemoryError) or is_out_of_host_memory(error):
            raise
        raise HeldoutError(
            f"{name_of(net)} fails on tokens of shape {list(tokens.shape)}: "
            f"{describe_error(error)}\n"
            f"It must take any number of rows, and from 1 to context={net.context} tokens in each."
        ) from None
    require(
        isinstance(output, tuple | list) and len(output) == 2,
        f"{name_of(net)}.forward must return the pair (hidden, state), and returned "
        f"{_describe(output)}. A net with no use for a state returns (hidden, None).",
    )
    hidden, expected = output[0], [*tokens.shape, net.width]
    require(
        isinstance(hidden, Tensor) and list(hidden.shape) == expected,
        f"{name_of(net)}.forward must return hidden vectors [batch, time, width], here {expected}, "
        f"and returned {_describe(hidden)}. Return every position, and leave out the output layer: "
        "heldout adds its own.",
    )
    require(
        bool(hidden.isfinite().all()),
        f"{name_of(net)} returns NaN or infinity, with a little noise on its initial weights. Look "
        "for a division by zero, or for a row of attention in which every position is masked.",
    )
    return hidden, output[1]


@torch.enable_grad()
def _check_auxiliary_loss(net: Net, tokens: Tensor) -> None:
    _run(net, tokens)
    try:
        loss: Any = net.auxiliary_loss()
    except Exception as error:
        raise HeldoutError(
            f"The auxiliary_loss() of {name_of(net)} fails: {describe_error(error)}\nIt takes no "
            "arguments, and returns a scalar from the last forward pass."
        ) from None
    require(
        isinstance(loss, int | float) or (isinstance(loss, Tensor) and loss.numel() == 1),
        f"The auxiliary_loss() of {name_of(net)} must return a scalar, and returned "
        f"{_describe(loss)}. Return a mean over the batch.",
    )
    if loss and not (isinstance(loss, Tensor) and loss.requires_grad):
        log.warning(
            "The auxiliary_loss() of %s has no gradient, so it changes nothing in training. "
            "Compute it without .item(), .detach() or torch.no_grad().",
            name_of(net),
        )


def _require_deterministic(net: Net, tokens: Tensor) -> None:
    require(
        torch.allclose(_run(net, tokens)[0], _run(net, tokens)[0], atol=1e-5, rtol=1e-4),
        f"{name_of(net)} gives two outputs for the same tokens in eval mode, so its perplexity "
        "could not be repeated. Apply dropout and noise only if self.training, and keep no memory "
        "between calls outside of `state`.",
    )


def _require_causal(net: Net, tokens: Tensor, vocab_size: int) -> None:
    def first_row(version: Tensor) -> Tensor:
        torch.default_generator.manual_seed(1)  # the same dropout masks
        return _run(net, version)[0][0]

    length, others = tokens.shape[1], (tokens + 1) % vocab_size
    for training, cuts in [(True, [1]), (False, [length // 2, length - 1])]:
        net.train(training)
        before = first_row(tokens)
        for cut in cuts:
            changed = tokens.clone()
            changed[0, cut:] = others[0, cut:]
            require(
                torch.allclose(first_row(changed)[:cut], before[:cut], atol=1e-5, rtol=1e-4),
                f"{name_of(net)} sees the future: changing later tokens changed its output at "
                "earlier ones, so its perplexity would mean nothing. Make it causal.",
            )
        # Windows overlap, so one row holds the future of another.
        compared = slice(1 if training else None)
        changed = torch.cat([tokens[:1], others[1:]])
        require(
            torch.allclose(first_row(changed)[compared], before[compared], atol=1e-5, rtol=1e-4),
            f"{name_of(net)} sees the future through the other rows of its batch: changing one row "
            "changed the output of another. Keep rows apart. torch's own attention and recurrent "
            "layers need batch_first=True.",
        )


def _require_same_on_a_prefix(net: Net, window: Tensor) -> None:
    """Compare with a whole window, which also finds a leak from beyond the first tokens."""
    whole = _run(net, window[:1])[0]
    for length in sorted({1, *(max(1, net.context * quarters // 4 - 1) for quarters in (2, 3))}):
        require(
            _is_close(_run(net, window[:, :length])[0][:1], whole[:, :length]),
            f"The output of {name_of(net)} at a position changes when later tokens or other rows "
            "are added, so it sees the future or depends on the shape of the batch. In eval mode, "
            "only a row's earlier tokens may count.",
        )


def _check_state(net: Net, tokens: Tensor) -> None:
    first, *later = _in_pieces(tokens)
    state = _run(net, first)[1]
    if net.recurrent:
        shapes = [_state_shapes(each) for each in (state, _run(net, tokens[:1, :1])[1])]
        require(
            shapes[0] is not None
            and all(shape[:1] == [len(tokens)] for shape in shapes[0])
            and shapes[1] == [[1, *shape[1:]] for shape in shapes[0]],
            f"{name_of(net)} is recurrent, so its state must be a tuple of tensors of fixed size, "
            f"each with the batch first. For {len(tokens)} rows it returned "
            f"{shapes[0] or _describe(state)}.",
        )
        for piece in later[:1]:
            _run(net, piece, state)  # to show an error, if there is one
        require(
            continues_from_state(net, tokens),
            f"{name_of(net)} is recurrent, but a text in pieces, each with the state from the one "
            "before, gives another output than the whole text. Carry everything in the state, or "
            "set recurrent = False.",
        )
    elif state is not None and not continues_from_state(net, tokens):
        log.warning(
            "The state that %s returns does not continue the text, so generation will reread the "
            "window for each token. Correct the state, or return None in its place.",
            name_of(net),
        )


def _state_shapes(state: Any) -> list[list[int]] | None:
    is_tuple = isinstance(state, tuple | list) and all(isinstance(t, Tensor) for t in state)
    return [list(each.shape) for each in state] if is_tuple else None
