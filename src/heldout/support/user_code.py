"""Copies the source files of a user's net, and imports a saved copy in place of the originals.

A saved copy is imported below a package name of its own, in which its files find each other. So
two versions of one module can be in use at once, and neither hides the user's present one.
"""

import ast
import atexit
import builtins
import functools
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from heldout.support import importing, modules
from heldout.support.errors import require
from heldout.support.files import sha256

# The text of each file, by its path below the folder from which Python imports it.
Code = Mapping[str, str]

_LIBRARIES = {"heldout", "torch", "lightning", "numpy", "transformers", *sys.stdlib_module_names}
_SCRIPT = "__main__"


class _SavedCopy(NamedTuple):
    code: Code
    aliases: dict[str, str]  # from each top-level module's name to the name of its copy
    folder: tempfile.TemporaryDirectory[str]


_saved_copies: dict[str, _SavedCopy] = {}  # by package name


def code_of(classes: Iterable[type]) -> dict[str, str]:
    """Return the user's files that define these classes, and those that they import in turn."""
    code: dict[str, str] = {}
    waiting = {name for each in classes for name in importing.modules_that_provide(each)}
    seen, compiled = set[str](), set[str]()
    while waiting:
        seen.add(name := waiting.pop())
        top = name.partition(".")[0]
        if top in _saved_copies:
            code |= _saved_copies[top].code
        elif spec := _own_spec(name):
            found = {name.rpartition(".")[0] or name}  # importing a module runs its parents
            if spec.origin and spec.origin.endswith(".py"):
                source = modules.source_of(spec)
                is_package = spec.submodule_search_locations is not None
                path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
                code[path] = decode(source)
                for node in modules.statements(ast.parse(source)):
                    found.update(modules.imported_names(node, spec))
            elif spec.origin:  # a package with a compiled extension has to be installed
                compiled.add(top)
            waiting |= found - seen
    return {path: code[path] for path in sorted(code) if _top_name(path) not in compiled}


def decode(source: bytes) -> str:
    return source.decode(errors="surrogateescape")  # a file in another encoding keeps its bytes


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def require_module_path(path: str) -> None:
    require(
        path.endswith(".py") and all(each.isidentifier() for each in path[:-3].split("/")),
        f"The saved code names the file {path!r}, which is not the path of a Python module.",
    )


def changed_files(code: Code) -> list[str]:
    """Return the files whose originals are missing here, or differ."""
    return [path for path, text in code.items() if _original_source(path) != encode(text)]


def has_originals(code: Code) -> bool:
    """Tell whether any of these modules can be imported here, in whatever version."""
    return any(_original_spec(path) for path in code)


@contextmanager
def using(code: Code) -> Iterator[None]:
    """Have `import_class` take its classes from `code`, unless the originals are just the same."""
    are_same = not changed_files(code) and not any(map(_may_be_stale, code))
    token = importing.module_aliases.set({} if are_same else _saved_copy(code).aliases)
    try:
        yield
    finally:
        importing.module_aliases.reset(token)


def name_seen_from(importer: str, name: str) -> str:
    """Return the module that `import NAME` gives in the module `importer`."""
    saved = _saved_copies.get(package := importer.partition(".")[0])
    return f"{package}.{name}" if saved and name.partition(".")[0] in saved.aliases else name


def _own_spec(name: str) -> ModuleSpec | None:
    """Find a module of the user's own, as opposed to a library's."""
    if name == _SCRIPT:
        return _script_spec(getattr(sys.modules[_SCRIPT], "__file__", None))
    top = name.partition(".")[0]
    if top in _LIBRARIES or not all(each.isidentifier() for each in name.split(".")):
        return None
    if not (spec := modules.find_spec(name)) or not spec.has_location:
        return spec if spec and not spec.origin else None  # a folder without __init__.py
    file = Path(spec.origin or "")
    root = file.parents[min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]
    is_library = importing.is_installed(file) or any(root.glob(f"{top}-*.dist-info"))
    is_readable = modules.is_source_known(spec) or file.is_file()
    return spec if is_readable and not is_library else None


@functools.cache
def _script_spec(file: str | None) -> ModuleSpec | None:
    """Find the running script, if `if __name__ == "__main__"` makes it safe to import."""
    if not (file and file.endswith(".py") and Path(file).is_file()):
        return None
    if sys.modules[_SCRIPT].__package__ or importing.is_installed(Path(file)):
        return None
    spec = ModuleSpec(_SCRIPT, None, origin=file)
    body = ast.parse(modules.source_of(spec)).body
    tests = [ast.unparse(each.test) for each in body if isinstance(each, ast.If)]
    return spec if "__name__ == '__main__'" in tests else None


def _top_name(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")


def _original_spec(path: str) -> ModuleSpec | None:
    require_module_path(path)
    name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    importing.search_current_directory_for(name)
    spec = _own_spec(name)
    return spec if spec and spec.origin else None


def _original_source(path: str) -> bytes | None:
    if not (spec := _original_spec(path)):
        return None
    is_known = modules.is_source_known(spec)
    return modules.source_of(spec) if is_known else Path(spec.origin or "").read_bytes()


def _may_be_stale(path: str) -> bool:
    """Tell whether a module was imported at an unknown time, perhaps before its last edit."""
    spec = _original_spec(path)
    return spec is not None and spec.name in sys.modules and not modules.is_source_known(spec)


def _saved_copy(code: Code) -> _SavedCopy:
    """Make `code` importable as a package. Real files keep tracebacks and `inspect` working."""
    package = importing.SAVED_PREFIX + sha256(json.dumps(dict(code), sort_keys=True).encode())[:16]
    if package not in _saved_copies:
        folder = tempfile.TemporaryDirectory(prefix="heldout-code-")
        atexit.register(folder.cleanup)
        for path, text in code.items():
            require_module_path(path)
            Path(folder.name, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder.name, path).write_bytes(encode(text))
        spec = ModuleSpec(package, None)
        spec.submodule_search_locations = [folder.name]
        sys.modules[package] = module_from_spec(spec)
        aliases = {top: f"{package}.{top}" for top in map(_top_name, code)}
        _saved_copies[package] = _SavedCopy(code, aliases, folder)
        if _SavedModuleFinder not in sys.meta_path:
            sys.meta_path.insert(0, _SavedModuleFinder)
    return _saved_copies[package]


class _SavedModuleFinder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in _saved_copies:
            return None
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _SavedModuleLoader(name, spec.origin)
        return spec


class _SavedModuleLoader(SourceFileLoader):
    """Runs a saved module with `import` statements that prefer the files saved with it."""

    def exec_module(self, module: ModuleType) -> None:
        package = self.name.partition(".")[0]

        def import_saved(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            if level or (saved := name_seen_from(package, name)) == name:
                return builtins.__import__(name, globals, locals, fromlist, level)
            found = builtins.__import__(saved, globals, locals, fromlist)
            return found if fromlist else sys.modules[f"{package}.{name.partition('.')[0]}"]

        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_saved}
        path = Path(self.path).relative_to(_saved_copies[package].folder.name).as_posix()
        if original := _original_spec(path):  # data files beside it are not copied
            module.__file__ = original.origin
        super().exec_module(module)
