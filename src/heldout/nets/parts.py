"""Builds the modules that `model.attention` and `model.mlp` put into a transformer's blocks.

Such a part is an `nn.Module` from [batch, time, width] to the same.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from heldout.support.errors import HeldoutError
from heldout.support.importing import class_of, describe_error
from heldout.support.schema import checked, parameters_of

PART_KEYS = ("attention", "mlp")
# A part's section of the configuration: `_target_` and its settings. Python may give just a class.
PartConfig = dict[str, Any] | type[nn.Module]
# The transformer's arguments that a part gets if its constructor names them without a default.
_OFFERED = ("heads", "mlp_ratio", "attention_dropout", "context", "layers")


def settings_that_miss_a_part(section: Mapping[str, Any]) -> list[str]:
    """Return the keys of a `model` section that configure only a stock part which it replaces."""
    missed = []
    for key, names in {"attention": ("heads", "attention_dropout"), "mlp": ("mlp_ratio",)}.items():
        if isinstance(part := section.get(key), Mapping):
            parameters = parameters_of(class_of(part, f"model.{key}", nn.Module))
            needed = {name for name, each in parameters.items() if each.default is each.empty}
            missed += [name for name in names if name in section.keys() - needed - part.keys()]
    return missed


def build_part(
    key: str,
    config: PartConfig | None,
    build_stock: Callable[[], nn.Module],
    net_arguments: Mapping[str, Any],
    layer_index: int,
) -> nn.Module:
    """Build the part that the section `model.KEY` describes, or without one the stock part.

    The random generator is left where the stock part leaves it, so that all later weights are the
    baseline's. A part that draws as many numbers as the stock one gets the same numbers. Any other
    gets a stream of its own, or it would repeat the weights of the layers that follow it.
    """
    if config is None:
        return build_stock()
    offered = {name: net_arguments[name] for name in _OFFERED} | {"layer_index": layer_index}
    build = _constructor(key, config, net_arguments["width"], offered)
    before = torch.get_rng_state()
    build_stock()
    after_stock = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        try:
            torch.set_rng_state(before)
            part = build()
            if not torch.equal(torch.get_rng_state(), after_stock):
                torch.set_rng_state(before)
                torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
                part = build()
        except (TypeError, ValueError, AssertionError, AttributeError, NameError) as error:
            raise HeldoutError(
                f"Cannot build model.{key} ({build.func.__name__}): {describe_error(error)}\nIts "
                "constructor gets the width and then its settings. A subclass of a stock part "
                "can take **settings and pass them on."
            ) from None
    return part


def _constructor(
    key: str, config: PartConfig, width: int, offered: Mapping[str, Any]
) -> partial[nn.Module]:
    """Check the section `model.KEY`, and return its class with all arguments bound."""
    if isinstance(config, type) and issubclass(config, nn.Module):
        part, given = config, {}
    else:
        part = class_of(config, f"model.{key}", nn.Module)
        given = {name: value for name, value in config.items() if name != "_target_"}
    parameters = parameters_of(part)
    width_name = "width" if "width" in parameters else next(iter(parameters), "")
    needed = {name for name, each in parameters.items() if each.default is each.empty}
    settings = {k: v for k, v in offered.items() if k in needed - {width_name}} | given
    # Whether it takes any other key, by **settings, is for the constructor to say.
    named = {name: value for name, value in settings.items() if name in parameters}
    checked(part, named, f"model.{key}.", supplied={width_name})
    if width_name == "width":
        return partial(part, width=width, **settings)
    return partial(part, width, **settings)
