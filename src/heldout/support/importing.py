"""Imports and builds the class that a `_target_` names, from a library or the current directory."""

import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Collection, Mapping
from contextlib import redirect_stdout
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from heldout.support import schema, trust
from heldout.support.errors import HeldoutError, require

T = TypeVar("T")

# A run's saved code is imported below a package whose name begins so (see user_code.py).
SAVED_PREFIX = "_heldout_saved_"
# The modules that `import_class` takes in place of top-level ones, while saved code is in use.
module_aliases: ContextVar[Mapping[str, str]] = ContextVar("module_aliases")
_HYDRAS_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_", "_args_")


def class_path(cls: type) -> str:
    """Return MODULE.CLASS as its author knows it, even if the class is from a run's saved code."""
    return re.sub(rf"^{SAVED_PREFIX}\w+\.", "", f"{cls.__module__}.{cls.__qualname__}")


def module_of(path: str) -> str:
    """Return the module from which MODULE.NAME is imported, which may be a run's saved copy."""
    top, module = path.partition(".")[0], path.rpartition(".")[0]
    return module_aliases.get({}).get(top, top) + module.removeprefix(top)


def search_current_directory_for(path: str) -> None:
    """Let Python look in the current directory, if nothing else provides the module of `path`.

    The directory goes last, so that a file in it never takes the place of a library.
    """
    top = path.partition(".")[0]
    if top in sys.modules or not top.isidentifier():
        return
    importlib.invalidate_caches()  # the file may be newer than Python's listing of its folder
    is_here = Path(f"{top}.py").is_file() or Path(top).is_dir()
    if is_here and not importlib.util.find_spec(top):
        sys.path.append("")


def import_class(path: str, description: str) -> Any:
    """Return what MODULE.NAME names. `description` says in messages what was asked for."""
    trust.require_trusted([path])
    module, name = module_of(path), path.rpartition(".")[2]
    search_current_directory_for(module)
    try:
        with redirect_stdout(sys.stderr):  # what a module prints must not mix with results
            found = getattr(importlib.import_module(module), name)
    except Exception as error:  # a user's module can raise anything on import
        raise HeldoutError(
            f"Cannot import {description}: {describe_error(error)}\nWrite MODULE.CLASS, for a file "
            "in the current directory or on PYTHONPATH that does not have a library's name."
        ) from None
    return found


def class_of(section: Any, name: str, base: type) -> type:
    """Import the class that `section` names. `name` is the section's key, for messages."""
    require(
        isinstance(section, Mapping) and isinstance(section.get("_target_"), str),
        f"{name} needs a class: add +{name}._target_=MODULE.CLASS.",
    )
    description = f"{name}._target_={section['_target_']}"
    found = import_class(section["_target_"], description)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise HeldoutError(f"Cannot use {description}: it must be a subclass of {base.__name__}.")
    return found


def require_known_keys(target: type, keys: Collection[str], name: str) -> None:
    parameters = inspect.signature(target).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for key in keys:
            if key not in parameters and key not in _HYDRAS_KEYS:
                raise HeldoutError(schema.unknown_key(key, parameters, f"{name}."))


def instantiate(
    section: Any,
    name: str,
    base: type[T],
    *arguments: Any,
    offered: Mapping[str, Any] | None = None,
    **objects: Any,
) -> T:
    """Call the section's class with `arguments`, `objects` and the section's own keys.

    It also gets those of the `offered` keywords that it names. From Python, `_target_` may be the
    class itself, or a function.
    """
    is_given = isinstance(section, Mapping) and callable(section.get("_target_"))
    target = section["_target_"] if is_given else class_of(section, name, base)
    require_known_keys(target, section, name)
    keys = {key: each for key, each in schema.plain(section).items() if key not in _HYDRAS_KEYS}
    if offered and isinstance(target, type):
        named = schema.parameters_of(target, eval_str=False)
        keys = {key: each for key, each in offered.items() if key in named} | keys
    inner = list(trust.names_in(keys)) if section.get("_recursive_", True) else []
    if inner:  # Hydra imports these, and resolves any interpolation beside them
        trust.require_trusted([*inner, *trust.resolvers_in(repr(keys))])
    try:
        if inner:
            import hydra.utils  # only here, since a user's own Trainer runs without it

            keys = hydra.utils.instantiate(keys, _convert_="all")
        built = target(*section.get("_args_", ()), *arguments, **keys | objects)
    except Exception as error:
        cause = describe_error(error.__cause__ or error)
        raise HeldoutError(f"Cannot build {name}: {cause}\nCheck its settings.") from None
    if not isinstance(built, base):
        raise HeldoutError(f"{name} must return {base.__name__}, not {type(built).__name__}.")
    return built


def describe_error(error: BaseException) -> str:
    """Return an error's type and message, with the last line of the user's code that it passed."""
    libraries = (str(Path(__file__).parents[1]), str(Path(traceback.__file__).parent), "<")
    places = [
        f" ({frame.filename}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and not is_installed(Path(frame.filename))
    ]
    return f"{type(error).__name__}: {error}{''.join(places[-1:])}"


def is_installed(file: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(file.parts))
