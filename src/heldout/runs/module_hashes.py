"""Hashes of Python modules that change when the code does, and not when a comment does.

A module counts together with every module that it imports. An installed package counts as a whole.
"""

import ast
import functools
import sys
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path

from heldout.support.files import sha256
from heldout.support.importing import is_installed
from heldout.support.modules import find_spec, imported_names, source_of, statements
from heldout.support.user_code import name_seen_from

# meta.json records the versions of these.
_FRAMEWORKS = {"torch", "lightning", "numpy", *sys.stdlib_module_names} - {"__main__"}
# These parts of heldout read text, score it, write results or watch training. Every other module
# of heldout counts as soon as the training code imports it, wherever it is moved.
_OUTSIDE_THE_TRAINING_STEP = tuple(
    f"heldout.{name}."
    for name in (
        "api",
        "cli",
        "analysis",
        "runs",
        "models",
        "scoring",
        "data",
        "training.callbacks",
    )
)


@dataclass(frozen=True)
class _Module:
    spec: ModuleSpec
    digest: str
    imports: list[str]


# A cache by module name. An entry lasts until the module is reloaded, since only then do edits run.
_read_modules: dict[str, _Module] = {}


def add_with_imports(name: str, hashes: dict[str, str]) -> None:
    """Add the hashes of the module `name`, and of all that it imports, to `hashes`."""
    package = name.partition(".")[0]
    if name in hashes or package in _FRAMEWORKS:
        return
    if name == "heldout" or f"{name}.".startswith(_OUTSIDE_THE_TRAINING_STEP):
        return
    if not (spec := find_spec(name)):
        return
    if package not in ("heldout", name):
        add_with_imports(name.rpartition(".")[0], hashes)  # importing a module runs its parents
    if not spec.has_location or not spec.origin or not Path(spec.origin).is_file():
        return
    is_library = package != "heldout" and is_installed(Path(spec.origin))
    if is_library and (listing := _installed_files(package)):
        hashes[package] = sha256(listing.encode())[:8]
        return
    if name not in _read_modules or _read_modules[name].spec is not spec:
        _read_modules[name] = _read(spec, Path(spec.origin))
    hashes[name] = _read_modules[name].digest
    for imported in _read_modules[name].imports:
        # The versions of the libraries that heldout itself uses do not count.
        if package != "heldout" or imported.startswith("heldout."):
            add_with_imports(name_seen_from(name, imported), hashes)


def _read(spec: ModuleSpec, path: Path) -> _Module:
    if path.suffix != ".py":  # a compiled extension
        return _Module(spec, sha256(path)[:8], [])
    tree, imports = ast.parse(source_of(spec)), list[str]()
    for node in statements(tree):
        imports += imported_names(node, spec)
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    # Unparsing drops comments and layout, and unlike ast.dump it is alike in every Python.
    return _Module(spec, sha256(ast.unparse(tree).encode())[:8], imports)


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


@functools.cache
def _installed_files(package: str) -> str:
    """Return the names and hashes of a package's Python files, as pip recorded them."""
    names = metadata.packages_distributions().get(package, [])
    listings = [metadata.distribution(name).read_text("RECORD") or "" for name in names]
    lines = (line for listing in listings for line in listing.splitlines())
    return "\n".join(sorted(e for e in lines if e.startswith(package) and ".py," in e))
