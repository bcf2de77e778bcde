"""Checks plain settings against the signature of whatever will receive them."""

import dataclasses
import difflib
import inspect
import math
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, TypeVar

from heldout.support.errors import HeldoutError, require
from heldout.support.limits import require_within_limits

T = TypeVar("T")

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    type(None): "null",
}


def build(target: type[T], values: Mapping[str, Any], section: str) -> T:
    """Construct `target` from checked `values`. `section` precedes the keys in messages."""
    return target(**checked(target, values, section))


def parameters_of(target: type) -> dict[str, inspect.Parameter]:
    """Return a constructor's named parameters. With **kwargs, those of its base class count too."""
    found: dict[str, inspect.Parameter] = {}
    for each in target.__mro__[:-1]:
        if "__init__" in vars(each):
            _, *own = inspect.signature(vars(each)["__init__"], eval_str=True).parameters.values()
            named = {p.name: p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
            found |= {name: p for name, p in named.items() if name not in found}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


def checked(
    target: type, values: Mapping[str, Any], section: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """Check `values` against the constructor of `target`, and return them with its defaults.

    `supplied` names the arguments that the caller adds. The defaults of a base class are left out,
    because a subclass that takes **kwargs may set those arguments itself.
    """
    parameters = {k: v for k, v in parameters_of(target).items() if k not in supplied}
    for key in values:
        if key not in parameters:
            raise HeldoutError(unknown_key(key, parameters, section))
    arguments, own = {}, inspect.signature(target).parameters
    for name, parameter in parameters.items():
        if name in values:
            arguments[name] = _convert(values[name], parameter.annotation, section + name)
        elif name in own:
            require(parameter.default is not parameter.empty, f"{section}{name} needs a value.")
            arguments[name] = _default_of(target, parameter)
    return arguments


def _default_of(target: type, parameter: inspect.Parameter) -> Any:
    field = getattr(target, "__dataclass_fields__", {}).get(parameter.name)
    has_factory = field is not None and field.default_factory is not dataclasses.MISSING
    return field.default_factory() if field and has_factory else parameter.default


def plain(value: Any) -> Any:
    """Convert to built-in types: a checkpoint with a DictConfig or a NumPy number won't load."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [plain(item) for item in value]
    return value.tolist() if type(value).__module__ == "numpy" else value


def unknown_key(key: str, known: Collection[str], section: str) -> str:
    """Return the message for a key that does not exist, with the closest one that does."""
    close = difflib.get_close_matches(str(key), known, n=1)
    guess = f" Did you mean {section}{close[0]}?" if close else ""
    return f"There is no setting {section}{key}.{guess}\nThe settings here: {', '.join(known)}."


def _convert(value: Any, annotation: Any, key: str) -> Any:
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        require(isinstance(value, Mapping), f"{key} is a group of settings, not {value!r}.")
        return build(annotation, value, f"{key}.")
    require(
        _has_type(value, annotation), f"{key} must be {_describe_type(annotation)}, not {value!r}."
    )
    require_within_limits(value, key)
    return value


def _has_type(value: Any, annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return any(_has_type(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, Sequence):
        return isinstance(value, list | tuple) and all(
            _has_type(item, arguments[0]) for item in value
        )
    if annotation is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    if annotation in _TYPE_NAMES:
        return type(value) is annotation  # not isinstance: true is no whole number
    return isinstance(value, Mapping) if origin is dict else True


def _describe_type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(map(_describe_type, arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (list, Sequence):
        return f"a list like [1,2] with each item {_describe_type(arguments[0])}"
    return _TYPE_NAMES.get(annotation, "a group of settings")
