"""The defaults of a net that is a subclass of a shipped one, or has a replaced part."""

import inspect

from heldout.nets.base import Net
from heldout.nets.parts import part_class
from heldout.support import schema
from heldout.support.errors import log
from heldout.training.config.defaults import defaults_in
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Settings

# The transformer's settings that configure each stock part, and nothing else.
_SETTINGS_OF_PART = {"attention": ("heads", "attention_dropout"), "mlp": ("mlp_ratio",)}


def with_base_class_defaults(settings: Settings, net_class: type[Net]) -> Settings:
    """Give a new net the output head of its base class, where its own YAML file names none."""
    if not net_class.presets or settings.origins.is_inherited or settings.init_from:
        return settings
    config_name = net_class.presets.config_name
    defaults = defaults_in(f"model/{config_name}")
    if "model._target_" in settings.origins.typed:
        _warn_of_replaced_defaults(settings, net_class, config_name)
    _warn_of_settings_that_miss_a_part(settings, config_name)
    head = settings.model.get("head") or {}
    if not isinstance(head, dict):  # building the network reports that
        return settings
    return settings.with_values({"model.head": defaults["head"] | head})


def _warn_of_replaced_defaults(settings: Settings, net_class: type[Net], config_name: str) -> None:
    """Overriding `_target_` alone keeps the other keys of the shipped YAML file."""
    for name, parameter in inspect.signature(net_class).parameters.items():
        value = settings.model.get(name, parameter.default)
        differs = parameter.default is not parameter.empty and value != parameter.default
        if differs and origin_of(settings, f"model.{name}", config_name) is Origin.DEFAULT:
            log.warning(
                "%s has the default %s=%s, but model=%s passes it %s. To keep its own, add "
                "model.%s=%s.",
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
                    "model.%s=%s does not reach %s. To receive it, its constructor needs a "
                    "parameter %s with no default.",
                    *(name, value, part.__name__, name),
                )
