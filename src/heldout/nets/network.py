"""A net with its head, and the arguments that rebuild them."""

import dataclasses
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from heldout.nets.base import Net
from heldout.nets.contract import require_attributes, require_contract
from heldout.nets.head import Head, HeadSettings, LogitsHead
from heldout.nets.layers import Attention
from heldout.nets.parts import STOCK_PARTS
from heldout.nets.pointer import Copying
from heldout.nets.tensors import LOGITS_AT_ONCE, SCORES_AT_ONCE
from heldout.nets.transformer import Transformer
from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.support.importing import class_path, describe_error, import_class
from heldout.support.user_code import code_of


class Network(nn.Module):
    """A backbone (`Net`) with its output head.

    `net` is a class, its dotted path, or a `functools.partial` of it, and `arguments` go to its
    constructor. `head` holds the keys of `HeadSettings`. `transformer_defaults` replaces the
    default `context` and `word_rows` of `Transformer`, for a net that is built on it and does not
    pass those arguments on.
    """

    def __init__(
        self,
        net: type[Net] | str | partial[Net],
        vocab_size: int = 0,
        head: Mapping[str, Any] | None = None,
        *,
        transformer_defaults: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__()
        if isinstance(net, partial):
            arguments = net.keywords | arguments
        paths = [net] if isinstance(net, str) else []
        net = net_class(net.func if isinstance(net, partial) else net)
        self.vocab_size: int = schema.plain(vocab_size)
        schema.check(self.vocab_size, schema.PositiveInt, "vocab_size")
        defaults = _with_defaults(transformer_defaults) if transformer_defaults else nullcontext()
        # A constructor may print, as nanoGPT's does, and standard output is kept for results.
        with defaults, redirect_stdout(sys.stderr):
            self.arguments = _checked_arguments(net, schema.plain(arguments))
            self.net = _build_net(net, self.vocab_size, self.arguments)
        if transformer_defaults:
            self.arguments["transformer_defaults"] = schema.plain(transformer_defaults)
        require_attributes(self.net, self.vocab_size)
        # The user's own source files, read now so that a later edit does not reach the saved run.
        inside = [self.net] if self.net.gives_logits else self.net.modules()
        paths += [v for k, v in schema.flatten(self.arguments).items() if k.endswith("._target_")]
        self.code = code_of({type(each) for each in inside}, paths)
        self.head_settings = _head_settings(schema.plain(head or {}), self.net)
        has_transform = type(self.net).transform_logits is not Net.transform_logits
        transform = self.net.transform_logits if has_transform else None
        self.head = (
            LogitsHead(self.net.width)
            if self.net.gives_logits
            else Head(self.net.embedding, self.net.width, self.head_settings, transform)
        )
        self._initial_sample = self._sample_weights()

    def forward(self, tokens: Tensor) -> Tensor:
        """Map ids [batch, time] to the next token's log-probabilities [batch, time, vocab]."""
        hidden = self.hidden_states(tokens)
        log_probs = self.head.distribution(hidden.flatten(0, 1), self.copying(hidden, tokens))
        return log_probs.view(*tokens.shape, -1)

    def copying(self, hidden: Tensor, tokens: Tensor, first: int = 0) -> Copying | None:
        """Run the head's pointer, if it has one, on a window and the net's output for it."""
        return self.head.pointer(hidden, tokens, first) if self.head.pointer else None

    def hidden_states(self, tokens: Tensor) -> Tensor:
        """Return the net's output [batch, time, width], without a KV cache if the net allows it."""
        # The keyword is optional in the contract: a subclass may define forward(tokens, state).
        takes_use_cache = "use_cache" in inspect.signature(self.net.forward).parameters
        options = {"use_cache": False} if takes_use_cache else {}
        hidden: Tensor = self.net(tokens, None, **options)[0]
        return hidden

    def activations(self, sequences: int, time: int, on_cpu: bool) -> int:
        """Return a lower bound on the values that a backward pass over such a batch holds."""
        tokens, modules = sequences * time, list(self.net.modules())
        per_token = sum(len(each.weight) for each in modules if isinstance(each, nn.Linear))
        # With dropout, torch has no fused attention for a CPU, and so keeps every head's scores.
        unfused = (
            e for e in modules if on_cpu and isinstance(e, Attention) and e.attention_dropout
        )
        per_token += time * sum(each.heads for each in unfused)
        logits, scores = tokens * self.head.sizes[0], tokens * time if self.head.pointer else 0
        # A pretrained model makes all of its logits at once, and the stock head works in chunks.
        logits = logits if self.net.gives_logits else min(logits, LOGITS_AT_ONCE)
        return (
            tokens * per_token + logits + min(scores, SCORES_AT_ONCE if on_cpu else LOGITS_AT_ONCE)
        )

    def has_initial_weights(self) -> bool:
        """Return whether the weights are still the initial ones, judged by a sample of them."""
        return self._sample_weights() == self._initial_sample

    def _sample_weights(self) -> list[list[float]]:
        real = (p.detach().flatten() for p in self.parameters() if not p.is_meta)
        return [values[:: max(1, len(values) // 64)].tolist() for values in real]

    def description(self) -> dict[str, Any]:
        """Return the entries of model.json that rebuild this network, except its class."""
        return {
            "vocab_size": self.vocab_size,
            "arguments": self.arguments,
            "head": dataclasses.asdict(self.head_settings),
        } | ({"code": self.code} if self.code else {})

    def weights(self) -> dict[str, Tensor]:
        """Return a copy of the weights on the CPU, with a tied matrix stored once."""
        aliases = self._aliases()
        own = {name: each for name, each in self.state_dict().items() if name not in aliases}
        return {name: each.to("cpu", copy=True).contiguous() for name, each in own.items()}

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load what `weights` has returned."""
        try:
            self.load_state_dict({**self._aliases(), **weights})
        except RuntimeError as error:
            raise HeldoutError(
                "The saved weights do not fit this model. Leave its sizes as they were.\n"
                + textwrap.shorten(str(error), 400)
            ) from None

    def _aliases(self) -> dict[str, Tensor]:
        """Return the entries of the state that are further names for a parameter."""
        first_names = dict(self.named_parameters())
        all_names = self.named_parameters(remove_duplicate=False)
        return {name: each for name, each in all_names if name not in first_names}

    def require_causal(self) -> None:
        """Refuse a net that sees later tokens, or that breaks the rest of the contract of `Net`."""
        if not self.net.gives_logits:  # which is too large to copy, and checked when it is loaded
            require_contract(self.net, self.vocab_size)


def net_class(net: Any) -> type[Net]:
    """Return the subclass of `Net` that is given, or that a dotted path names."""
    found = import_class(net, f"the net {net}") if isinstance(net, str) else net
    if isinstance(found, type) and issubclass(found, Net):
        return found
    given = f"An instance of {type(net).__name__}" if isinstance(net, nn.Module) else net
    raise HeldoutError(
        f"{given} is not a subclass of heldout.Net. Give the class or its dotted path, such as "
        "heldout.Transformer. docs/architectures.md shows how to adapt a PyTorch model."
    )


@contextmanager
def _with_defaults(values: Mapping[str, Any]) -> Iterator[None]:
    """Swap `Transformer`'s defaults, since no argument passes through a user's own signature."""
    schema.check(values, dict[Literal["context", "word_rows"], int], "model.transformer_defaults")
    defaults = schema.checked(Transformer, values, "model.transformer_defaults.", {"vocab_size"})
    usual = Transformer.__init__.__defaults__
    Transformer.__init__.__defaults__ = tuple(defaults.values())
    try:
        yield
    finally:
        Transformer.__init__.__defaults__ = usual


def _checked_arguments(net: type[Net], given: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor's arguments with its defaults, as a saved run can hold them."""
    for key in STOCK_PARTS:
        if isinstance(part := given.get(key), type):
            given[key] = {"_target_": class_path(part)}
        elif isinstance(part, partial) and isinstance(part.func, type):
            given[key] = {"_target_": class_path(part.func), **schema.plain(part.keywords)}
    arguments = schema.checked(net, given, "model.", supplied={"vocab_size"})
    # A part that is not replaced is no setting of the run.
    unused = {key for key in STOCK_PARTS if key not in given and arguments.get(key) is None}
    return {key: value for key, value in arguments.items() if key not in unused}


def _build_net(net: type[Net], vocab_size: int, arguments: Mapping[str, Any]) -> Net:
    signature = inspect.getfullargspec(net.__init__)
    try:
        if "vocab_size" in signature.args or signature.varargs:
            return net(vocab_size, **arguments)
        return net(vocab_size=vocab_size, **arguments)  # as __init__(self, extra, **kwargs) needs
    except TypeError as error:
        raise HeldoutError(
            f"Cannot build {net.__name__}: {describe_error(error)}\nA subclass that sets an "
            "argument of its base class must name it among its own parameters."
        ) from None


def _head_settings(given: Mapping[str, Any], net: Net) -> HeadSettings:
    if isinstance(given, Mapping):  # the check refuses anything else
        given = {**net.head_defaults, **given}
    settings: HeadSettings = schema.check(given, HeadSettings, "model.head")
    if net.gives_logits:
        require(not any(given.values()), "A pretrained model keeps its head. Leave model.head out.")
        return HeadSettings(cutoffs=[], pointer=False, bias=False)
    usual = net.head_defaults.get("pointer", not net.recurrent)
    pointer = usual if settings.pointer == "auto" else settings.pointer
    require(
        not (pointer and net.recurrent),
        f"model.head.pointer copies from a window of fixed length, and {type(net).__name__} is "
        "recurrent and has none. Set model.head.pointer=false.",
    )
    return dataclasses.replace(settings, cutoffs=list(settings.cutoffs), pointer=pointer)
