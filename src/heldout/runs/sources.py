"""Hashes of modules. A user's file counts with every file that it imports, and an installed
package as a whole."""

import ast
import functools
import importlib.util
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from heldout.support.files import sha256

# meta.json has their versions.
_FRAMEWORKS = {"torch", "lightning", "numpy", *sys.stdlib_module_names} - {"__main__"}
# Each is read once: until it is imported again, an edit to its file changes nothing.
_sources: dict[str, tuple[ModuleSpec, bytes]] = {}


def add(name: str, found: dict[str, str]) -> None:
    package = name.partition(".")[0]
    if package in _FRAMEWORKS or name in found or not (spec := _find(name)):
        return
    if package not in ("heldout", name):
        add(name.rpartition(".")[0], found)  # importing it runs its parents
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
            add(imported, found)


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
