"""Finds Python modules, their source and their imports, without running them."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# An entry lasts until its module is reloaded, since only then does an edit to the file run.
_sources: dict[str, tuple[ModuleSpec, bytes]] = {}


def find_spec(name: str) -> ModuleSpec | None:
    """Find a module without importing it or its parents."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    parent = name.rpartition(".")[0]
    if not parent:
        return importlib.util.find_spec(name)
    folders = getattr(find_spec(parent), "submodule_search_locations", None)
    try:
        return PathFinder.find_spec(name, folders) if folders else None
    except KeyError:  # the spec of a folder without __init__.py looks up its imported parent
        spec = ModuleSpec(name, None)
        last = name.rpartition(".")[2]
        spec.submodule_search_locations = [str(Path(each, last)) for each in folders or ()]
        return spec


def source_of(spec: ModuleSpec) -> bytes:
    """Return a module's source, as it was when this process first asked for it."""
    if not is_source_known(spec):
        _sources[spec.name] = spec, Path(spec.origin or "").read_bytes()
    return _sources[spec.name][1]


def is_source_known(spec: ModuleSpec) -> bool:
    return spec.name in _sources and _sources[spec.name][0] is spec


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and the statements within it. Skipping expressions saves most of the time."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from statements(child)


def imported_names(node: ast.AST, spec: ModuleSpec) -> Iterator[str]:
    """Yield the full names that a statement of the module `spec` may import."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
        yield base
        yield from (f"{base}.{alias.name}" for alias in node.names)  # each may be a module
