"""Hashes of a user's own code, so that `compare` never takes runs of edited code for seeds.

A module counts by its source, without comments and layout, together with every module that it
imports. An installed package counts as a whole. Code in a script or a notebook counts by its own
compiled definitions and the values that they refer to, because the rest of a script sets seeds and
folders, and a notebook's cell has no file. heldout's own code counts by a version number instead
(see training/identity.py).
"""

import ast
import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from heldout.support import user_code
from heldout.support.files import sha256
from heldout.support.importing import is_installed, original_name

_MAX_DEPTH = 8
# Objects of these classes hold the state of a run, and not its settings.
_STATEFUL = {
    *("Trainer", "LightningModule", "LightningDataModule", "Optimizer", "Logger", "RunRecorder")
}


def hash_code(things: Iterable[object]) -> dict[str, str]:
    """Return a hash for each module that `things` depend on, and each definition in a script."""
    hasher = _Hasher()
    for thing in things:
        hasher.describe(thing)
    own = {name: _short_hash(repr(sorted(each))) for name, each in hasher.definitions.items()}
    return dict(sorted((hash_modules(hasher.modules) | own).items()))


def hash_modules(names: Iterable[str]) -> dict[str, str]:
    """Return a hash of each of these modules, and of each that they import in turn."""
    hashes = {}
    for spec in user_code.reachable(set(names) - {"__main__"}, lambda s: not _installed_files(s)):
        if listing := _installed_files(spec):
            hashes[spec.name.partition(".")[0]] = _short_hash(listing)
        elif user_code.is_python(spec):
            hashes[original_name(spec.name)] = hash_source(user_code.source_of(spec))
        else:  # a compiled extension
            hashes[spec.name] = sha256(Path(spec.origin or ""))[:8]
    return hashes


def hash_source(source: bytes) -> str:
    """Return a hash that comments, docstrings and layout do not change."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
    return _short_hash(ast.unparse(tree))  # unlike ast.dump, this is alike in every Python


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _installed_files(spec: ModuleSpec) -> str:
    """Return the names and hashes of an installed package's Python files, as pip recorded them."""
    return _pip_record(spec.name.partition(".")[0]) if is_installed(Path(spec.origin or "")) else ""


@functools.cache
def _pip_record(package: str) -> str:
    names = metadata.packages_distributions().get(package, [])
    listings = [metadata.distribution(name).read_text("RECORD") or "" for name in names]
    lines = (line for listing in listings for line in listing.splitlines())
    return "\n".join(sorted(e for e in lines if e.startswith(package) and ".py," in e))


def name_with_hash(value: object) -> str:
    """Return NAME#HASH for a setting that YAML cannot hold, such as an array or a closure."""
    name = getattr(value, "__name__", type(value).__name__)
    return f"{name}#{_short_hash(_Hasher().describe(value))}"


def _short_hash(text: str) -> str:
    return sha256(text.encode(errors="replace"))[:8]


class _Hasher:
    """Follows values to the code that defines them, which is in a module or a script."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.definitions: dict[str, set[str]] = {}  # lambdas share a name
        self._defined: set[object] = set()

    def describe(self, value: Any, depth: int = 0, mentioned: Iterable[str] = ()) -> str:
        """Return a text that changes whenever `value` does.

        `mentioned` holds the attribute names used by the function that refers to `value`.
        """
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        for each in _classes_beyond_heldout(value if isinstance(value, type) else type(value)):
            self._add(each)
        if isinstance(value, type):
            return value.__qualname__
        kinds = {each.__name__ for each in type(value).__mro__}
        if kinds & _STATEFUL or depth > _MAX_DEPTH:
            return type(value).__name__
        if (parts := self._parts(value, kinds, set(mentioned))) is None:
            return re.sub(r" at 0x\w+", "", repr(value))
        described = [self.describe(part, depth + 1) for part in parts]
        return repr(sorted(described) if isinstance(value, set | frozenset) else described)

    def _parts(self, value: Any, kinds: set[str], mentioned: set[str]) -> Iterable[Any] | None:
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType | staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, FunctionType):
            function = inspect.unwrap(value)
            self._add(function)
            return function.__qualname__, function.__defaults__, _closure(function)
        if kinds & {"Tensor", "ndarray", "generic"}:
            return [_short_hash(repr(value.tolist()))]
        if isinstance(value, list | tuple | set | frozenset):
            return value
        if "Module" in kinds or not (isinstance(value, Mapping) or hasattr(value, "__dict__")):
            return None
        items = dict(value) if isinstance(value, Mapping) else vars(value)
        wanted = (items.keys() & mentioned or items.keys()) - {"seed"}
        return [(key, item) for key, item in items.items() if key in wanted]

    def _add(self, defined: Any) -> None:
        if defined in self._defined:
            return
        self._defined.add(defined)
        module = defined.__module__
        if module != "__main__" and getattr(sys.modules.get(module), "__spec__", None):
            self.modules.add(module)
            return
        if isinstance(defined, type):
            members = vars(defined).items()
            text = self.describe({k: v for k, v in members if callable(v) or k[:2] != "__"})
        else:
            text = self._body(defined)
        self.definitions.setdefault(f"{module}.{defined.__qualname__}", set()).add(text)

    def _body(self, function: FunctionType) -> str:
        codes = list(_nested_code(function.__code__))
        names = [name for code in codes for name in code.co_names]
        # A docstring is a constant too, and shifts the numbers by which others are loaded.
        instructions = [each for code in codes for each in dis.get_instructions(code)]
        operations = [
            (each.opname, None if each.opcode in dis.hasconst else each.arg)
            for each in instructions
        ]
        loaded = [each.argval for each in instructions if each.opcode in dis.hasconst]
        # Python 3.11 names a call's keywords by a constant that `dis` does not look up.
        loaded += [c for code in codes for c in code.co_consts if isinstance(c, tuple)]
        constants = [each for each in loaded if not isinstance(each, CodeType)]
        used = [function.__globals__.get(name) for name in names if name.lower() != "seed"]
        used += [*_closure(function).values(), function.__defaults__, function.__kwdefaults__]
        values = [self.describe(each, 1, names) for each in (*constants, *used)]
        return repr([operations, names, values])


def _classes_beyond_heldout(cls: type) -> list[type]:
    """Return a class and its bases, except heldout's and those of the libraries behind those."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("heldout.")]
    return [base for base in cls.__mro__ if not any(base in each.__mro__ for each in ours)]


def _closure(function: Any) -> dict[str, Any]:
    code = getattr(function, "__code__", None)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True) if code else ()
    found = {}
    for name, cell in cells:
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if name != "seed"}


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
