"""Checks settings with pydantic, and turns its errors into messages that name the key."""

import dataclasses
import difflib
import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError

from heldout.support.errors import HeldoutError, require
from heldout.support.limits import require_within_limits

T = TypeVar("T")

PositiveInt = Annotated[int, Field(gt=0)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

_STRICT = ConfigDict(strict=True, allow_inf_nan=False)


class Section(BaseModel):
    """A group of settings. `build` makes one from a user's values."""

    model_config = _STRICT | ConfigDict(
        frozen=True, extra="forbid", defer_build=True, protected_namespaces=()
    )

    def replace(self, **values: Any) -> Self:
        """Return a copy with other values for some fields. They are not checked."""
        return self.model_copy(update=values)


def build(target: type[T], values: Mapping[str, Any], section: str = "") -> T:
    """Construct a `Section`, or any class, from `values`. `section` precedes keys in messages."""
    if not issubclass(target, Section):
        return target(**checked(target, values, section))
    values = plain(values)
    require_within_limits(values, section.removesuffix("."))
    try:
        return target.model_validate(values)
    except ValidationError as error:
        raise HeldoutError(_message(error, target, values, section)) from None


def parameters_of(target: type, eval_str: bool = True) -> dict[str, inspect.Parameter]:
    """Return a constructor's named parameters. With **kwargs, those of its base class count too."""
    found: dict[str, inspect.Parameter] = {}
    for each in target.__mro__[:-1]:
        if "__init__" in vars(each):
            signature = inspect.signature(vars(each)["__init__"], eval_str=eval_str)
            _, *own = signature.parameters.values()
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
    for key in values.keys() - parameters.keys():
        raise HeldoutError(unknown_key(key, parameters, section))
    arguments, own = {}, inspect.signature(target).parameters
    for name, parameter in parameters.items():
        if name in values:
            arguments[name] = check(values[name], parameter.annotation, section + name)
        elif name in own:
            require(parameter.default is not parameter.empty, f"{section}{name} needs a value.")
            field: Any = getattr(target, "__dataclass_fields__", {}).get(name)
            has_factory = field and field.default_factory is not dataclasses.MISSING
            arguments[name] = field.default_factory() if has_factory else parameter.default
    return arguments


def check(value: Any, annotation: Any, key: str) -> Any:
    """Return `value` if it has this type. What YAML could not hold, such as a class, passes."""
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
        require(isinstance(value, Mapping), f"{key} is a group of settings, not {value!r}.")
        return build(annotation, value, f"{key}.")
    require_within_limits(value, key)
    try:  # as JSON, in which a list also stands for a tuple
        _adapter(annotation).validate_json(json.dumps(plain(value)))
    except ValidationError as error:
        raise HeldoutError(_wrong_value(key, value, error.errors())) from None
    except (PydanticUserError, TypeError):
        pass
    return value


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation, config=_STRICT)


def plain(value: Any) -> Any:
    """Convert to built-in types: a checkpoint with a DictConfig or a NumPy number won't load."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item) for item in value]
    return value.tolist() if type(value).__module__ == "numpy" else value


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings with dotted keys, as they are typed on the command line."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def updated(config: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of nested settings, with other values for some dotted keys."""
    result = dict(config)
    for key, value in values.items():
        name, _, rest = key.partition(".")
        result[name] = updated(result.get(name) or {}, {rest: value}) if rest else value
    return result


def unknown_key(key: str, known: Collection[str], section: str) -> str:
    """Return the message for a key that does not exist, with the closest one that does."""
    close = difflib.get_close_matches(str(key), known, n=1)
    guess = f" Did you mean {section}{close[0]}?" if close else ""
    return f"There is no setting {section}{key}.{guess}\nThe settings here: {', '.join(known)}."


def _message(error: ValidationError, target: Any, values: Any, section: str) -> str:
    """Describe the first wrong key. A union of types gives one error for each of them."""
    errors = sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    path = errors[0]["loc"]
    for depth, name in enumerate(path, 1):
        if name not in target.model_fields:
            return unknown_key(str(name), target.model_fields, section)
        if name not in values:
            return f"{section}{name} needs a value."
        target, values = target.model_fields[name].annotation, values[name]
        if depth == len(path) or not hasattr(target, "model_fields"):
            own = [each for each in errors if each["loc"][:depth] == path[:depth]]
            return _wrong_value(f"{section}{name}", values, own)
        section += f"{name}."
    return _wrong_value(section.removesuffix("."), values, errors)


def _wrong_value(key: str, value: Any, errors: Sequence[Any]) -> str:
    wanted = dict.fromkeys(
        "a group of settings"
        if each["type"] in ("model_type", "dict_type")
        else each["msg"].removeprefix("Input should be ")
        for each in errors
    )
    text = " or ".join(wanted).replace("a valid ", "a ").replace("a integer", "a whole number")
    has_wrong_item = any(isinstance(step, int) for each in errors for step in each["loc"])
    return f"{'Each item of ' * has_wrong_item}{key} must be {text}, not {value!r}."
