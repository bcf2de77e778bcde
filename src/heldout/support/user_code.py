"""Finds the source files of a user's own code, and imports a saved copy in place of them.

A saved copy is imported below a package name of its own, in which its files find each other. So
two versions of one module can be in use at once, and neither hides the user's present one.
"""

import ast
import builtins
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from heldout.support import importing, trust
from heldout.support.errors import require
from heldout.support.files import sha256

# The text of each file, by its path below the folder from which Python imports it.
Code = Mapping[str, str]

SCRIPT = "__main__"
# These are nobody's own code. A run records their versions instead.
_FRAMEWORKS = {"heldout", "torch", "lightning", "numpy", *sys.stdlib_module_names} - {SCRIPT}
# The source of each imported module when a run first used it, by its name and its spec. An edit to
# the file only runs once the module is reloaded, which gives it a new spec.
_running: dict[str, tuple[ModuleSpec | None, bytes]] = {}
_saved_copies: dict[str, "_SavedCopy"] = {}  # by package name
_read: ContextVar[set[str] | None] = ContextVar("read", default=None)


class Module(NamedTuple):
    name: str  # as its author knows it
    file: Path
    source: bytes | None  # None for a library or a compiled extension

    @property
    def path(self) -> str:
        ending = "/__init__.py" if self.file.name == "__init__.py" else ".py"
        return self.name.replace(".", "/") + ending


def code_of(classes: Iterable[type], paths: Iterable[str]) -> dict[str, str]:
    """Return the user's files that define these classes, and those that they import in turn.

    `paths` are the dotted names by which the classes were asked for, perhaps from another module.
    """
    defining = (base.__module__ for each in classes for base in each.__mro__)
    modules = reachable([*defining, *map(importing.module_of, paths)])
    # A package with a compiled extension has to be installed, like a library.
    installed = {_top(each.name) for each in modules if each.source is None}
    own = (each for each in modules if _top(each.name) not in installed)
    return {each.path: (each.source or b"").decode(errors="surrogateescape") for each in own}


def code_on_disk(paths: Iterable[str]) -> dict[str, str]:
    """Return the files behind these dotted names as they are now, whatever has been imported."""
    importlib.invalidate_caches()
    imported = dict(_running)
    _running.clear()
    code = code_of((), paths)
    _running.clear()
    _running.update(imported)
    return code


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")  # a file in another encoding keeps its bytes


def reachable(names: Iterable[str]) -> list[Module]:
    """Find these modules, and all that the user's own among them import, but run none."""
    found, seen, waiting = [], set[str](), set(names)
    for name in waiting:
        importing.search_current_directory_for(name)
    while waiting:
        seen.add(name := waiting.pop())
        waiting.add(name.rpartition(".")[0] or name)  # importing a module runs its parents
        if module := _find(name):
            found.append(module)
            if module.source is not None and name in sys.modules:
                _running[name] = sys.modules[name].__spec__, module.source
            copy = _saved_copies.get(_top(name))
            waiting.update(copy.resolve(each) if copy else each for each in _imports_of(module))
        waiting -= seen
    return sorted(found, key=lambda module: module.path)


def changed_files(code: Code) -> list[str]:
    """Return the files whose originals are missing here, or differ."""
    originals = {path: original_of(module_name(path)) for path in code}
    return [path for path, own in originals.items() if not own or own.source != encode(code[path])]


def original_of(name: str) -> Module | None:
    """Find a module among the user's own source files."""
    importing.search_current_directory_for(name)
    return module if (module := _find(name)) and module.source is not None else None


def is_part_of_original(path: str, text: str) -> bool:
    """Tell whether the user's own file has every statement of a saved one, in the same order."""
    if not (original := original_of(module_name(path))):
        return False
    saved, own = (list(map(ast.dump, parsed(e).body)) for e in (encode(text), original.source))
    remaining = iter(own)
    return all(each in remaining for each in saved) if saved else not own


def parsed(source: str | bytes | None) -> ast.Module:
    """Return the syntax tree without docstrings. A file with a syntax error is one constant."""
    try:
        tree = ast.parse(source or "")
    except (SyntaxError, ValueError):
        return ast.parse(repr(source))
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return tree


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def require_trusted(code: Code) -> None:
    """Without `trust_code`, saved code runs only if the user's own files hold all of it."""
    if source := trust.untrusted_source():
        foreign = [path for path, text in code.items() if not is_part_of_original(path, text)]
        require(
            not foreign,
            f"{source} was trained with another version of {', '.join(foreign)} than any here, "
            f"and would run its own copy of that code.\n{trust.ADVICE}",
        )


@contextmanager
def using(code: Code, as_copy: bool = False) -> Iterator[None]:
    """Have `import_class` take its classes from `code`, unless the originals are just the same.

    With `as_copy`, the originals are never imported, so they may be edited meanwhile.
    """
    require_trusted(code)
    # A module that was imported at an unknown time may date from before its file's last edit.
    imported = set(map(module_name, code)) & sys.modules.keys() - {SCRIPT}
    are_same = not changed_files(code) and all(map(_is_source_known, imported))
    aliases = {} if are_same and not as_copy else _SavedCopy(code).aliases
    token = importing.module_aliases.set(aliases if code else importing.module_aliases.get({}))
    try:
        yield
    finally:
        importing.module_aliases.reset(token)


@contextmanager
def noting_reads() -> Iterator[set[str]]:
    """Collect the files below the working folder that saved code opens or runs meanwhile."""
    _watch_files()
    token = _read.set(found := set[str]())
    try:
        yield found
    finally:
        _read.reset(token)


@cache  # Python cannot remove an audit hook
def _watch_files() -> None:
    sys.addaudithook(_note_read)


def _note_read(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "exec") or (found := _read.get()) is None:
        return
    is_written = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    name = getattr(arguments[0], "co_filename", arguments[0])
    if is_written or not isinstance(name, str | Path):
        return
    # What heldout opens counts as its own reading, even if saved code has called it.
    frames = traceback.walk_stack(sys._getframe().f_back)
    callers = (_top(str(frame.f_globals.get("__name__"))) for frame, _ in frames)
    if next((e for e in callers if e == "heldout" or e in _saved_copies), "") in _saved_copies:
        path = Path(os.path.relpath(name))
        is_hidden = any(part.startswith((".", "__pycache__")) for part in path.parts)  # or outside
        if not is_hidden and path.is_file() and not importing.is_installed(path.absolute()):
            found.add(path.as_posix())


class _SavedCopy(MetaPathFinder, Loader):
    """Makes the files of `code` importable from memory, as the modules of one package."""

    def __init__(self, code: Code) -> None:
        package = importing.SAVED_PREFIX + sha256(ascii(sorted(code.items())).encode())[:16]
        modules = [Module(module_name(path), Path(path), encode(code[path])) for path in code]
        self.modules = {f"{package}.{each.name}": each for each in modules}
        self.aliases = {_top(each.name): f"{package}.{_top(each.name)}" for each in modules}
        if _saved_copies.setdefault(package, self) is self:
            sys.meta_path.insert(0, self)

    def resolve(self, name: str) -> str:
        """Return the module that `import NAME` gives in one of these files."""
        return self.aliases.get(top := _top(name), top) + name.removeprefix(top)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if module := self.modules.get(name):
            origin, is_package = f"{_top(name)}/{module.path}", module.file.name == "__init__.py"
            return ModuleSpec(name, self, origin=origin, is_package=is_package)
        is_folder = any(each.startswith(f"{name}.") for each in self.modules)
        return ModuleSpec(name, None, is_package=True) if is_folder else None

    def get_source(self, name: str) -> str:
        return importlib.util.decode_source(self.modules[name].source or b"")

    def exec_module(self, module: Any) -> None:
        original = _find(self.modules[module.__name__].name)  # its data files are not copied
        module.__file__ = str(original.file) if original else module.__spec__.origin
        # An import inside a function runs long after loading, and must find the copy too.
        module.__builtins__ = vars(builtins) | {"__import__": self._import}
        source = self.get_source(module.__name__)
        exec(compile(source, module.__spec__.origin, "exec", dont_inherit=True), vars(module))

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or _top(name) not in self.aliases:
            return builtins.__import__(name, globals, locals, fromlist, level)
        found = builtins.__import__(self.resolve(name), globals, locals, fromlist)
        return found if fromlist else sys.modules[self.aliases[_top(name)]]


def _find(name: str) -> Module | None:
    if copy := _saved_copies.get(top := _top(name)):
        return copy.modules.get(name)
    if top in _FRAMEWORKS or not top.isidentifier() or not (file := _file_of(name)):
        return None
    if _is_source_known(name):
        return Module(name, file, _running[name][1])
    if not file.is_file():
        return None
    module = Module(name, file, None)
    root = Path(file.as_posix().removesuffix(module.path))  # where `pip --target` leaves its mark
    is_library = importing.is_installed(file) or any(root.glob(f"{top}-*.dist-info"))
    if is_library or top == "transformers" or file.suffix != ".py":
        return module
    source = file.read_bytes()
    return module._replace(source=source) if name != SCRIPT or _is_guarded(source) else None


def _file_of(name: str) -> Path | None:
    """Find a module's file without importing it or its parents."""
    top, *steps = name.split(".")
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        return Path(file) if file else None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # it was made in memory
        return None
    if spec is None or not steps:
        return Path(spec.origin) if spec and spec.origin else None
    stems = [Path(folder, *steps) for folder in spec.submodule_search_locations or ()]
    files = (Path(f"{stem}{end}") for stem in stems for end in ("/__init__.py", *all_suffixes()))
    return next(filter(Path.is_file, files), None)


def _is_guarded(script: bytes) -> bool:
    """Tell whether the running script can be imported without running it again."""
    tests = [ast.unparse(each.test) for each in ast.parse(script).body if isinstance(each, ast.If)]
    return "__name__ == '__main__'" in tests and not sys.modules[SCRIPT].__package__


def _imports_of(module: Module) -> Iterator[str]:
    """Yield the full names that a module's statements may import."""
    package = module.path.rpartition("/")[0].replace("/", ".")
    for node in ast.walk(parsed(module.source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)  # any may be modules


def _is_source_known(name: str) -> bool:
    is_imported = name in _running and name in sys.modules
    return is_imported and _running[name][0] is sys.modules[name].__spec__


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def _top(name: str) -> str:
    return name.partition(".")[0]
