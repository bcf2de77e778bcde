"""Imports the class that a dotted path names, from a library or from the current directory."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from heldout.support.errors import HeldoutError


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def search_current_directory_for(path: str) -> None:
    """Let Python look in the current directory, if nothing else provides the module of `path`.

    The directory goes last, so that a file in it never takes the place of a library.
    """
    top = path.partition(".")[0]
    importlib.invalidate_caches()  # the file may be newer than Python's listing of its folder
    is_here = top.isidentifier() and (Path(f"{top}.py").is_file() or Path(top).is_dir())
    if is_here and "" not in sys.path and top not in sys.modules:
        sys.path += [] if importlib.util.find_spec(top) else [""]


def import_class(path: str, description: str) -> Any:
    """Return what MODULE.NAME names. `description` says in messages what was asked for."""
    module_name, _, name = path.rpartition(".")
    if not all(each.isidentifier() for each in [*module_name.split("."), name]):
        raise HeldoutError(f"Cannot import {description}. Write MODULE.CLASS, as in swiglu.SwiGLU.")
    search_current_directory_for(path)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # a user's module can raise anything on import
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        fix = (
            "Check the spelling, and put its file in the current directory or on PYTHONPATH."
            if missing and f"{module_name}.".startswith(f"{missing}.")
            else "Correct that file, or install what it needs."
        )
        raise HeldoutError(f"Cannot import {description}: {describe_error(error)}\n{fix}") from None
    if hasattr(module, name):
        return getattr(module, name)
    file, local = getattr(module, "__file__", None), Path(f"{module_name}.py")
    is_hidden = local.is_file() and not (file and local.resolve() == Path(file).resolve())
    fix = f"That module hides your {local}: rename yours." if is_hidden else "Check the spelling."
    raise HeldoutError(f"Cannot import {description}: {file or module_name} has no {name}.\n{fix}")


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
