"""Builds the object that a `_target_` names, with error messages that name the setting."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.support.importing import search_current_directory_for

T = TypeVar("T")

_HYDRAS_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def class_of(section: Any, name: str, base: type) -> type:
    """Import the class that `section` names. `name` is the section's key, for messages."""
    from hydra.utils import instantiate

    require(
        isinstance(section, Mapping) and isinstance(section.get("_target_"), str),
        f"{name} needs a class: add +{name}._target_=MODULE.CLASS.",
    )
    search_current_directory_for(section["_target_"])
    try:
        found = instantiate({"_target_": section["_target_"], "_partial_": True}).func
    except Exception as error:  # a user's module can raise anything on import
        raise HeldoutError(
            f"Cannot import {name}._target_={section['_target_']}: {_cause(error)}\n"
            "Check the spelling, and put its file in the current directory or on PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise HeldoutError(f"{name}._target_ must name a {base.__name__} class, not {found!r}.")
    return found


def require_known_keys(target: type, keys: Collection[str], name: str) -> None:
    parameters = inspect.signature(target).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for key in keys:
            if key not in parameters and key not in _HYDRAS_KEYS:
                raise HeldoutError(schema.unknown_key(key, parameters, f"{name}."))


def build(section: Any, name: str, base: type[T], *arguments: Any, **objects: Any) -> T:
    """Call the section's class with `arguments`, `objects` and the section's own keys."""
    from hydra.utils import instantiate

    target = class_of(section, name, base)
    require_known_keys(target, section, name)
    try:
        built: T = instantiate(dict(section), _partial_=True, _convert_="all")(
            *arguments, **objects
        )
    except Exception as error:
        raise HeldoutError(
            f"Cannot build {name} ({target.__name__}): {_cause(error)}\nCheck its settings."
        ) from None
    return built


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"
