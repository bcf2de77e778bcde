"""Hashes of the code that decides what is learned, so that `compare` never takes runs of edited
code for seeds of one another.

Code from a module counts with that whole module (see module_hashes.py). Code in a script or a
notebook counts by its own definitions and the values that they refer to, because the rest of a
script sets seeds and folders.
"""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from heldout.runs.module_hashes import add_with_imports
from heldout.support.files import sha256
from heldout.support.importing import original_name

_MAX_DEPTH = 8
# Objects of these classes hold the state of a run, and not its settings.
_STATEFUL = {
    "Trainer",
    "LightningModule",
    "LightningDataModule",
    "Optimizer",
    "Logger",
    "RunRecorder",
}


def hash_code(things: Iterable[object]) -> dict[str, str]:
    """Return a hash for each module that `things` depend on, and each definition in a script."""
    hasher = _Hasher()
    for thing in things:
        hasher.describe(thing)
    own = {name: _short_hash(repr(sorted(each))) for name, each in hasher.definitions.items()}
    files = {original_name(name): digest for name, digest in hasher.files.items()}
    return dict(sorted((files | own).items()))


def name_with_hash(value: object) -> str:
    """Return NAME#HASH for a setting that YAML cannot hold, such as an array or a closure."""
    name = getattr(value, "__name__", type(value).__name__)
    return f"{name}#{_short_hash(_Hasher().describe(value))}"


def _short_hash(text: str) -> str:
    return sha256(text.encode(errors="replace"))[:8]


class _Hasher:
    """Follows values to the code that defines them, and collects the hashes of that code."""

    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.definitions: dict[str, set[str]] = {}  # lambdas share a name
        self._defined: set[object] = set()

    def describe(self, value: Any, depth: int = 0, mentioned: Iterable[str] = ()) -> str:
        """Return a text that changes whenever `value` does.

        `mentioned` holds the attribute names used by the function that refers to `value`.
        """
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if isinstance(value, ModuleType):
            add_with_imports(value.__name__, self.files)
            return value.__name__
        for each in value.__mro__ if isinstance(value, type) else type(value).__mro__:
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
            add_with_imports(module, self.files)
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
