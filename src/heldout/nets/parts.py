"""Builds the modules that `model.attention`, `model.mlp` and `model.block` name.

Such a part is an `nn.Module` from [batch, time, width] to the same.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from heldout.nets.layers import MLP, Attention, Block
from heldout.support.errors import HeldoutError
from heldout.support.importing import class_of, describe_error
from heldout.support.schema import checked, parameters_of

STOCK_PARTS: dict[str, type] = {"attention": Attention, "mlp": MLP, "block": Block}
# A part's section of the configuration: `_target_` and its settings. Python may give just a class.
PartConfig = dict[str, Any] | type[nn.Module]
# The net's arguments that a part gets if its constructor names them without a default.
_OFFERED = ("heads", "mlp_ratio", "attention_dropout", "context", "layers")
# The switches that a subclass loses if it replaces `forward` or `project`, which apply them.
_APPLIED_LATER = {"post_norm", "qk_norm", "rope_base"}


def settings_that_miss_a_part(section: Mapping[str, Any]) -> list[str]:
    """Return the keys of a `model` section that a stock part applies, and the user's may not."""
    missed: set[str] = set()
    for key, stock in STOCK_PARTS.items():
        if isinstance(config := section.get(key), Mapping):
            part = class_of(config, f"model.{key}", nn.Module)
            lost = {*parameters_of(stock)}
            if issubclass(part, stock):
                methods = vars(stock).keys() & {"forward", "project"}
                overrides = any(getattr(part, each) is not getattr(stock, each) for each in methods)
                lost &= {*_OFFERED, *(_APPLIED_LATER if overrides else ())}
            # A block that does not take the net's attention or MLP loses their settings too.
            for inner in (lost & STOCK_PARTS.keys()) - _needed(part):
                lost |= parameters_of(STOCK_PARTS[inner]).keys()
            missed |= lost - {"width", *_needed(part), *config}
    return [name for name in section if name in missed]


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
    offered = {name: net_arguments[name] for name in ("width", *_OFFERED)}
    if key == "block":  # for one that builds its own layers
        offered["dropout"] = net_arguments["dropout"]
    build = _constructor(key, config, stock.keywords, offered | {"layer_index": layer_index})
    before = torch.get_rng_state()
    stock()
    after_stock = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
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
                f"Cannot build model.{key} ({build.args[0].__name__}): {describe_error(error)}\n"
                "Its constructor gets the width and then its settings. A subclass of a stock part "
                "takes (self, width, **settings), and passes them on."
            ) from None


def _constructor(
    key: str, config: PartConfig, switches: dict[str, Any], offered: dict[str, Any]
) -> partial[nn.Module]:
    """Check the section `model.KEY`, and return its class with all arguments bound.

    `switches` are the keywords that make the stock part Llama's, say. A subclass gets those that it
    can take, and any other part those that it asks for.
    """
    if isinstance(config, type) and issubclass(config, nn.Module):
        part, given = config, {}
    else:
        part = class_of(config, f"model.{key}", nn.Module)
        given = {name: value for name, value in config.items() if name != "_target_"}
    parameters, offered = parameters_of(part), offered | switches
    wanted = _needed(part) | ({"width"} & parameters.keys())
    settings = {name: value for name, value in offered.items() if name in wanted}
    for_base = {}
    if issubclass(part, stock := STOCK_PARTS[key]):
        settings |= {name: value for name, value in switches.items() if name in parameters}
        for_base = {name: switches[name] for name in switches.keys() - _needed(stock)}
    # The width comes first, under any name, unless the constructor starts with something on offer.
    first = "width" if "width" in parameters else next(iter(parameters), "")
    # Whether it takes any other key, by **settings, is for the constructor to say.
    named = {name: value for name, value in given.items() if name in parameters}
    checked(part, named, f"model.{key}.", supplied=(settings.keys() - given.keys()) | {first})
    width = [] if first in offered else [offered["width"]]
    return partial(_construct, part, for_base, *width, **settings | given)


def _construct(part: Any, switches: dict[str, Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call `part`. The switches reach its stock base class, whatever its constructor passes on."""
    module = part.__new__(part)
    if switches:
        vars(module)["net_switches"] = switches
    part.__init__(module, *arguments, **keywords)
    return module


def _needed(part: type) -> set[str]:
    return {name for name, each in parameters_of(part).items() if each.default is each.empty}
