"""Builds the modules that `model.attention`, `model.mlp` and `model.block` name.

Such a part is an `nn.Module` from [batch, time, width] to the same.
"""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import nn

from heldout.nets.layers import MLP, Attention, Block
from heldout.support.errors import HeldoutError
from heldout.support.importing import class_of, describe_error
from heldout.support.schema import checked, parameters_of

PART_KEYS = ("attention", "mlp", "block")
# A part's section of the configuration: `_target_` and its settings. Python may give just a class.
PartConfig = dict[str, Any] | type[nn.Module]
# The net's arguments that a part gets if its constructor names them without a default.
_OFFERED = ("heads", "mlp_ratio", "attention_dropout", "context", "layers")
# Each stock part, and the settings that configure nothing else.
_STOCK: dict[str, tuple[Any, tuple[str, ...]]] = {
    "attention": (Attention, ("heads", "attention_dropout", "kv_heads", "qk_norm", "rope_base")),
    "mlp": (MLP, ("mlp_ratio",)),
    "block": (Block, ("attention", "mlp", "post_norm")),
}
# The method of a stock part that applies a setting, and the attribute by which it does.
_APPLIED_IN = {
    "post_norm": ("forward", "post_norm"),
    "qk_norm": ("project", "query_norm"),
    "rope_base": ("project", "rotary"),
}


def settings_that_miss_a_part(section: Mapping[str, Any]) -> list[str]:
    """Return the keys of a `model` section that configure only a stock part which it replaces."""
    missed = []
    for key, (stock, names) in _STOCK.items():
        if isinstance(config := section.get(key), Mapping):
            part = class_of(config, f"model.{key}", nn.Module)
            received = _needed(part) | config.keys()
            if issubclass(part, stock):
                received |= {e for e in names if e not in _OFFERED and _applies(part, e)}
            missed += [name for name in names if name in section.keys() - received]
    return missed


def _applies(subclass: type, setting: str) -> bool:
    """Tell whether a subclass's methods mention what applies a setting, or call their base's."""
    names = _APPLIED_IN.get(setting, ())
    return all(
        {method, *names} & {*inspect.unwrap(getattr(subclass, method)).__code__.co_names}
        for method in (("forward", names[0]) if names else ())
    )


def build_part(
    key: str, stock: partial[Any], net_arguments: Mapping[str, Any], layer_index: int
) -> nn.Module:
    """Build the part that the net's argument `key` describes, or without one the stock part.

    The random generator is left where the stock part leaves it, so that all later weights are the
    baseline's. A part that draws as many numbers as the stock one gets the same numbers. Any other
    gets a stream of its own, or it would repeat the weights of the layers that follow it.
    """
    if (config := net_arguments.get(key)) is None:
        return cast(nn.Module, stock())
    offered = {name: net_arguments[name] for name in _OFFERED} | {"layer_index": layer_index}
    if key == "block":  # for one that builds its own layers
        offered["dropout"] = net_arguments["dropout"]
    build = _constructor(key, config, stock, offered | {"width": net_arguments["width"]})
    before = torch.get_rng_state()
    stock()
    after_stock = torch.get_rng_state()
    # The keywords that a subclass does not pass on must reach its base all the same.
    base, own = _STOCK[key][0], cast(type, build.func)
    defaults = base.__init__.__kwdefaults__ or {}
    defaults = defaults | stock.keywords if issubclass(own, base) else defaults
    with torch.random.fork_rng(devices=[]), patch.object(base.__init__, "__kwdefaults__", defaults):
        try:
            torch.set_rng_state(before)
            # A block is built only once, since it may change the modules that it is given.
            if key != "block":
                part = build()
                if torch.equal(torch.get_rng_state(), after_stock):
                    return part
            torch.set_rng_state(before)
            torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
            return build()
        except (TypeError, ValueError, AssertionError, AttributeError, NameError) as error:
            raise HeldoutError(
                f"Cannot build model.{key} ({own.__name__}): {describe_error(error)}\nIts "
                "constructor gets the width and then its settings. A subclass of a stock part "
                "can take **settings and pass them on."
            ) from None


def _constructor(
    key: str, config: PartConfig, stock: partial[Any], offered: Mapping[str, Any]
) -> partial[nn.Module]:
    """Check the section `model.KEY`, and return its class with all arguments bound.

    The keywords of `stock` make the part Llama's, say, and so a subclass gets those it takes.
    """
    if isinstance(config, type) and issubclass(config, nn.Module):
        part, given = config, {}
    else:
        part = class_of(config, f"model.{key}", nn.Module)
        given = {name: value for name, value in config.items() if name != "_target_"}
    parameters, offered = parameters_of(part), {**offered, **stock.keywords}
    wanted = _needed(part) | ({"width"} & parameters.keys())
    if issubclass(part, base := _STOCK[key][0]):
        lacking = (base.__init__.__kwdefaults__ or {}).keys() - parameters.keys()
        wanted |= stock.keywords.keys() - lacking
    settings = {name: value for name, value in offered.items() if name in wanted}
    # The width comes first, under any name, unless the constructor starts with something on offer.
    first = "width" if "width" in parameters else next(iter(parameters), "")
    # Whether it takes any other key, by **settings, is for the constructor to say.
    named = {name: value for name, value in given.items() if name in parameters}
    checked(part, named, f"model.{key}.", supplied=(settings.keys() - given.keys()) | {first})
    return partial(part, *([] if first in offered else [offered["width"]]), **settings | given)


def _needed(part: type) -> set[str]:
    return {name for name, each in parameters_of(part).items() if each.default is each.empty}
