"""The defaults of a net that is a subclass of a shipped one, or has a replaced part."""

import inspect

from heldout.nets.base import Net
from heldout.nets.parts import part_class
from heldout.support import schema
from heldout.support.errors import log, require
from heldout.training.config.defaults import defaults_in
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Settings

# The transformer's settings that configure each stock part, and nothing else.
_SETTINGS_OF_PART = {"attention": ("heads", "attention_dropout"), "mlp": ("mlp_ratio",)}


def with_base_class_defaults(settings: Settings, net_class: type[Net]) -> Settings:
    """Give a new net the output head of its base class, where its own YAML file names none."""
    if settings.origins.is_inherited or settings.init_from:
        return settings
    if "model._target_" in settings.origins.typed:
        _refuse_keys_of_another_net(settings, net_class)
    if not net_class.presets:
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
