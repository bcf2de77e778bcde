"""Finds the source files of a user's own code, and imports a saved copy in place of them.

A saved copy is imported below a package name of its own, in which its files find each other. So
two versions of one module can be in use at once, and neither hides the user's present one.
"""

import ast
import builtins
import functools
import importlib.util
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from heldout.support import importing
from heldout.support.errors import require
from heldout.support.files import sha256

# The text of each file, by its path below the folder from which Python imports it.
Code = Mapping[str, str]

_SCRIPT = "__main__"
# These are nobody's own code. A run records their versions instead.
_FRAMEWORKS = {"heldout", "torch", "lightning", "numpy", *sys.stdlib_module_names} - {_SCRIPT}
# An entry lasts until its module is reloaded, since only then does an edit to the file run.
_sources: dict[str, tuple[ModuleSpec, bytes]] = {}
_saved_copies: dict[str, "_SavedCopy"] = {}  # by package name


def code_of(classes: Iterable[type]) -> dict[str, str]:
    """Return the user's files that define these classes, and those that they import in turn."""
    names = {name for each in classes for name in importing.modules_that_provide(each)}
    own = {_path_of(spec): spec for spec in reachable(names, _is_own) if _is_own(spec)}
    # A package with a compiled extension has to be installed.
    compiled = {_top_name(path) for path, spec in own.items() if not is_python(spec)}
    return {p: decode(source_of(own[p])) for p in sorted(own) if _top_name(p) not in compiled}


def reachable(names: Iterable[str], is_followed: Callable[[ModuleSpec], bool]) -> list[ModuleSpec]:
    """Find the files of these modules, and of all that the followed ones import, but run none."""
    found, seen, waiting = [], set[str](), set(names)
    while waiting:
        seen.add(name := waiting.pop())
        if spec := _find_spec(name):
            waiting.add(name.rpartition(".")[0] or name)  # importing a module runs its parents
            if spec.origin:  # a folder without __init__.py has none
                found.append(spec)
                waiting.update(_imports_of(spec) if is_python(spec) and is_followed(spec) else ())
        waiting -= seen
    return found


def source_of(spec: ModuleSpec) -> bytes:
    """Return a module's source, as it was when this process first asked for it."""
    if isinstance(spec.loader, _SavedCopy):
        return encode(spec.loader.code[_path_of(spec)])
    if not _is_source_known(spec):
        _sources[spec.name] = spec, Path(spec.origin or "").read_bytes()
    return _sources[spec.name][1]


def is_python(spec: ModuleSpec) -> bool:
    return str(spec.origin).endswith(".py")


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

    def original(spec: ModuleSpec | None) -> bytes | None:
        if spec and not _is_source_known(spec):  # it must stay unknown, for `using`
            return Path(spec.origin or "").read_bytes()
        return source_of(spec) if spec else None

    return [path for path, text in code.items() if original(_original_spec(path)) != encode(text)]


def has_originals(code: Code) -> bool:
    """Tell whether any of these modules can be imported here, in whatever version."""
    return any(_original_spec(path) for path in code)


@contextmanager
def using(code: Code) -> Iterator[None]:
    """Have `import_class` take its classes from `code`, unless the originals are just the same."""
    # A module that was imported at an unknown time may date from before its file's last edit.
    imported = [each for each in map(_original_spec, code) if each and each.name in sys.modules]
    are_same = not changed_files(code) and all(map(_is_source_known, imported))
    token = importing.module_aliases.set({} if are_same else _SavedCopy.of(code).aliases)
    try:
        yield
    finally:
        importing.module_aliases.reset(token)


class _SavedCopy(MetaPathFinder, Loader):
    """Imports the files of `code` from memory, as the modules of `package`."""

    def __init__(self, package: str, code: Code) -> None:
        self.package, self.code = package, code
        self.aliases = {top: f"{package}.{top}" for top in map(_top_name, code)}

    @staticmethod
    def of(code: Code) -> "_SavedCopy":
        digest = sha256(json.dumps(dict(code), sort_keys=True).encode())[:16]
        if (package := importing.SAVED_PREFIX + digest) not in _saved_copies:
            _saved_copies[package] = _SavedCopy(package, code)
            sys.meta_path.insert(0, _saved_copies[package])
        return _saved_copies[package]

    def resolve(self, name: str) -> str:
        """Return the module that `import NAME` gives in one of these files."""
        return f"{self.package}.{name}" if name.partition(".")[0] in self.aliases else name

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        package, *steps = name.split(".")
        if package != self.package:
            return None
        is_package = any(path.split("/")[:-1][: len(steps)] == steps for path in self.code)
        path = "/".join(steps) + ("/__init__.py" if is_package else ".py")
        origin = f"{package}/{path}" if path in self.code else None
        spec = ModuleSpec(name, self, origin=origin, is_package=is_package)
        return spec if origin or is_package else None

    def get_source(self, name: str) -> str:
        """Give tracebacks and `inspect` the lines of a module."""
        spec = self.find_spec(name)
        return importlib.util.decode_source(source_of(spec)) if spec else ""

    def exec_module(self, module: ModuleType) -> None:
        if (spec := module.__spec__) and spec.origin:
            original = _original_spec(_path_of(spec))  # data files beside it are not copied
            module.__file__ = (original or spec).origin
            # An import inside a function runs long after loading, and must find the copy too.
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
            exec(compile(source_of(spec), spec.origin, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or self.resolve(name) == name:
            return builtins.__import__(name, globals, locals, fromlist, level)
        found = builtins.__import__(self.resolve(name), globals, locals, fromlist)
        return found if fromlist else sys.modules[self.aliases[name.partition(".")[0]]]


def _find_spec(name: str) -> ModuleSpec | None:
    """Find a module that is no framework's, without importing it or its parents."""
    top, parent = name.partition(".")[0], name.rpartition(".")[0]
    if top in _FRAMEWORKS or not all(each.isidentifier() for each in name.split(".")):
        return None
    if top in _saved_copies:
        return _saved_copies[top].find_spec(name)
    if name == _SCRIPT:
        return _script_spec(getattr(sys.modules[_SCRIPT], "__file__", None))
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif not parent:
        spec = importlib.util.find_spec(name)
    else:
        folders = getattr(_find_spec(parent), "submodule_search_locations", None)
        try:
            spec = PathFinder.find_spec(name, folders) if folders else None
        except KeyError:  # the spec of a folder without __init__.py looks up its imported parent
            spec, last = ModuleSpec(name, None), name.rpartition(".")[2]
            spec.submodule_search_locations = [str(Path(each, last)) for each in folders or ()]
    if spec and spec.origin and not (_is_source_known(spec) or Path(spec.origin).is_file()):
        return None  # it is built in, or its file is gone
    return spec


@functools.cache
def _script_spec(file: str | None) -> ModuleSpec | None:
    """Find the running script, if `if __name__ == "__main__"` makes it safe to import."""
    if not (file and file.endswith(".py") and Path(file).is_file()):
        return None
    if sys.modules[_SCRIPT].__package__:
        return None
    spec = ModuleSpec(_SCRIPT, None, origin=file)
    body = ast.parse(source_of(spec)).body
    tests = [ast.unparse(each.test) for each in body if isinstance(each, ast.If)]
    return spec if "__name__ == '__main__'" in tests else None


def _imports_of(spec: ModuleSpec) -> list[str]:
    """Return the full names that a module's statements may import."""
    names: list[str] = []
    for node in ast.walk(ast.parse(source_of(spec))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent)
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]  # any may be modules
    return list(map(spec.loader.resolve, names)) if isinstance(spec.loader, _SavedCopy) else names


def _is_own(spec: ModuleSpec) -> bool:
    """Tell a module of the user's own from a library's, wherever pip has put that."""
    if isinstance(spec.loader, _SavedCopy):
        return True
    file, top = Path(spec.origin or ""), spec.name.partition(".")[0]
    root = file.parents[min(_path_of(spec).count("/"), len(file.parents) - 1)]
    is_library = importing.is_installed(file) or any(root.glob(f"{top}-*.dist-info"))
    return not is_library and top != "transformers"


def _original_spec(path: str) -> ModuleSpec | None:
    require_module_path(path)
    name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    importing.search_current_directory_for(name)
    spec = _find_spec(name)
    return spec if spec and spec.origin and _is_own(spec) else None


def _is_source_known(spec: ModuleSpec) -> bool:
    return spec.name in _sources and _sources[spec.name][0] is spec


def _path_of(spec: ModuleSpec) -> str:
    ending = ".py" if spec.submodule_search_locations is None else "/__init__.py"
    return importing.original_name(spec.name).replace(".", "/") + ending


def _top_name(path: str) -> str:
    return path.partition("/")[0].removesuffix(".py")
