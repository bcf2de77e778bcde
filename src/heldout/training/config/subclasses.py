"""The defaults of a net that is a subclass of a shipped one, or has a replaced part."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from heldout.nets.base import Net
from heldout.nets.network import Network
from heldout.nets.parts import part_class
from heldout.support import schema
from heldout.support.errors import HeldoutError, log, require
from heldout.training.config.defaults import defaults_in
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Settings

# The transformer's settings that configure each stock part, and nothing else.
_SETTINGS_OF_PART = {"attention": ("heads", "attention_dropout"), "mlp": ("mlp_ratio",)}
# A class that was written for an earlier transformer.yaml does not take these keys.
_NEWER_KEYS = ("word_rows", "input_dropout", "ngram_dropout")


def with_base_class_defaults(settings: Settings, net_class: type[Net]) -> Settings:
    """Give a new net its base class's defaults, where its own YAML file and code name none."""
    if settings.origins.is_inherited or settings.init_from:
        return settings
    if "model._target_" in settings.origins.typed:
        settings = _without_newer_keys(settings, net_class)
        _refuse_keys_of_another_net(settings, net_class)
    if net_class.presets:
        config_name = net_class.presets.config_name
        if "model._target_" in settings.origins.typed:
            _warn_of_replaced_defaults(settings, net_class, config_name)
        _warn_of_settings_that_miss_a_part(settings, config_name)
    return settings.with_values({"model": completed_section(settings.model, net_class)})


def completed_section(section: Mapping[str, Any], net_class: type[Net]) -> dict[str, Any]:
    """Add to a `model` section the net's context, and the values in its base class's YAML file."""
    section, parameters = dict(section), schema.parameters_of(net_class)
    head = section.get("head") or {}
    if net_class.presets and isinstance(head, dict):  # building the network reports any other head
        defaults = defaults_in(f"model/{net_class.presets.config_name}")
        section["head"] = defaults["head"] | head
        for key in [key for key in defaults if key in parameters and key not in section]:
            if _leaves_to_base_class(net_class, section, key, defaults[key]):
                section[key] = defaults[key]
    own_context = inspect.signature(net_class).parameters.get("context")
    if own_context and own_context.default is not own_context.empty:  # for batch_size=auto
        section.setdefault("context", own_context.default)
    return section


def _leaves_to_base_class(
    net_class: type[Net], section: Mapping[str, Any], key: str, value: Any
) -> bool:
    """Tell whether a subclass would use a shipped constructor's default where YAML has `value`."""
    shipped = next(each for each in net_class.__mro__ if each.__module__.startswith("heldout."))
    default = inspect.signature(shipped).parameters.get(key)
    if default is None or default.default == value:
        return False
    if schema.parameters_of(net_class)[key].default != default.default:
        return False
    arguments = {name: each for name, each in section.items() if name != "_target_"}
    try:
        with torch.device("meta"):
            without, given = (
                Network(net_class, 256, **arguments, **extra).net.preset_arguments.get(key)
                for extra in ({}, {key: value})
            )
    except HeldoutError:  # it sets the key itself, or has a fault that the job reports
        return False
    return bool(without == default.default and given == value)


def _without_newer_keys(settings: Settings, net_class: type[Net]) -> Settings:
    known, model = schema.parameters_of(net_class), dict(settings.model)
    for key in _NEWER_KEYS:
        is_open = key not in known and f"model.{key}" not in settings.origins.typed
        if is_open and model.pop(key, None):
            log.warning(
                "%s does not take %s, which the shipped transformer uses. To compare the two on "
                "equal terms, pass **kwargs on to Transformer, or train that with model.%s=0.",
                *(net_class.__name__, key, key),
            )
    return settings.with_values({"model": model})


def _refuse_keys_of_another_net(settings: Settings, net_class: type[Net]) -> None:
    known = {"_target_", "head", *schema.parameters_of(net_class)}
    left = [key for key in settings.model if f"model.{key}" not in settings.origins.typed]
    unknown = [key for key in left if key not in known]
    require(
        not unknown,
        f"Overriding model._target_ keeps the other keys of the model's YAML file, and "
        f"{net_class.__name__} does not take {', '.join(unknown)}.\nWrite `_target_: "
        f"{settings.model['_target_']}` and its settings in my_configs/model/mine.yaml, and train "
        "with --config-dir my_configs model=mine.",
    )


def _warn_of_replaced_defaults(settings: Settings, net_class: type[Net], config_name: str) -> None:
    """Overriding `_target_` alone keeps the other keys of the shipped YAML file."""
    for name, parameter in inspect.signature(net_class).parameters.items():
        value = settings.model.get(name, parameter.default)
        differs = parameter.default is not parameter.empty and value != parameter.default
        if differs and origin_of(settings, f"model.{name}", config_name) is Origin.DEFAULT:
            log.warning(
                "%s has the default %s=%s, but model=%s passes it %s. To use the class's default, "
                "add model.%s=%s.",
                *(net_class.__name__, name, parameter.default, config_name, value),
                *(name, parameter.default),
            )


def _warn_of_settings_that_miss_a_part(settings: Settings, config_name: str) -> None:
    """Warn where a comparison would be unequal, because a setting reaches only the stock part."""
    for key, names in _SETTINGS_OF_PART.items():
        section = settings.model.get(key)
        if not (isinstance(section, dict) and "_target_" in section):
            continue
        part = part_class(key, section)
        parameters = schema.parameters_of(part)
        for name in sorted(settings.model.keys() & set(names) - section.keys()):
            value, own = settings.model[name], parameters.get(name)
            is_set = origin_of(settings, f"model.{name}", config_name) is not Origin.DEFAULT
            if own.default not in (own.empty, value) if own else is_set:
                log.warning(
                    "model.%s=%s does not reach %s. To receive that value, the class's "
                    "constructor needs a parameter %s with no default.",
                    *(name, value, part.__name__, name),
                )
