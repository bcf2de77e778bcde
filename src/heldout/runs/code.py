"""Hashes of the code behind some classes and functions, so that an edit is not taken for a seed.

A user's file counts with every file that it imports. An installed package counts as a whole.
Code in a script or a notebook counts by its own definitions, since the rest sets seeds and folders.
"""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType

from heldout.support.files import sha256

# meta.json has their versions.
_FRAMEWORKS = {"torch", "lightning", "numpy", *sys.stdlib_module_names} - {"__main__"}
# A module runs as it was imported, whatever has happened to its file since.
_sources: dict[str, tuple[ModuleSpec, bytes]] = {}


def hashes(things: Iterable[object]) -> dict[str, str]:
    found: dict[str, str] = {}
    for thing in things:
        _add(thing, found)
    return dict(sorted(found.items()))


def _add(thing: object, found: dict[str, str]) -> None:
    if isinstance(thing, functools.partial | MethodType):
        _add(thing.func if isinstance(thing, functools.partial) else thing.__func__, found)
    elif isinstance(thing, ModuleType):
        _add_module(thing.__name__, found)
    else:
        owner = thing if isinstance(thing, type | FunctionType) else type(thing)
        for each in owner.__mro__ if isinstance(owner, type) else [owner]:
            module = sys.modules.get(each.__module__)
            if each.__module__ != "__main__" and getattr(module, "__spec__", None):
                _add_module(each.__module__, found)
            elif (name := f"{each.__module__}.{each.__qualname__}") not in found:
                found[name] = ""  # it may refer to itself
                found[name] = sha256(_definition(each, found).encode())[:8]


def _definition(value: object, found: dict[str, str], depth: int = 0) -> str:
    """What a class or a function does, and the plain values that it refers to."""
    if isinstance(value, staticmethod | classmethod | property):
        value = value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, type) and not depth:
        members = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("__")}
        return repr([(key, _definition(member, found, 1)) for key, member in members.items()])
    if isinstance(value, FunctionType) and depth < 2:
        function = inspect.unwrap(value)
        codes = list(_codes(function.__code__))
        names = [name for code in codes for name in code.co_names]
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        used += inspect.getclosurevars(function).nonlocals.values()
        used += [c for code in codes for c in code.co_consts if not isinstance(c, CodeType)]
        used += [function.__defaults__, function.__kwdefaults__]
        return repr([[c.co_code for c in codes], names, [_definition(u, found, 2) for u in used]])
    if isinstance(value, dict | list | tuple | frozenset | set) and depth < 6:
        items = value.items() if isinstance(value, dict) else value
        parts = [_definition(item, found, depth + 1) for item in items]
        return repr(sorted(parts) if isinstance(value, frozenset | set) else parts)
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    _add(value, found)
    return getattr(value, "__name__", type(value).__name__)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _add_module(name: str, found: dict[str, str]) -> None:
    package = name.partition(".")[0]
    if package in _FRAMEWORKS or name in found or not (spec := _find(name)):
        return
    if not spec.has_location or not spec.origin or not Path(spec.origin).is_file():
        return
    installed = {"site-packages", "dist-packages"} & set(Path(spec.origin).parts)
    if package != "heldout" and installed and (listing := _installed_files(package)):
        found[package] = sha256(listing.encode())[:8]
        return
    if name not in _sources or _sources[name][0] is not spec:
        _sources[name] = spec, Path(spec.origin).read_bytes()
    found[name] = sha256(_sources[name][1])[:8]
    for imported in _imports(_sources[name][1], spec) if spec.origin.endswith(".py") else ():
        # The rest of heldout reads, scores and writes, and the caller names what else trains.
        ours = imported.partition(".")[0] == "heldout"
        if imported.startswith("heldout.nets.") or not (ours or package == "heldout"):
            _add_module(imported, found)


def _find(name: str) -> ModuleSpec | None:
    """Without importing anything."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    folders = getattr(_find(parent), "submodule_search_locations", None)
    return PathFinder.find_spec(name, folders) if folders else None


def _imports(source: bytes, spec: ModuleSpec) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)  # each may be a module


@functools.cache
def _installed_files(package: str) -> str:
    """The names and hashes that pip recorded."""
    names = metadata.packages_distributions().get(package, [])
    listings = [metadata.distribution(name).read_text("RECORD") or "" for name in names]
    lines = (line for listing in listings for line in listing.splitlines())
    return "\n".join(sorted(e for e in lines if e.startswith(package) and ".py," in e))
