"""Hashes of the code and values that decide what is learned, so that an edit is no seed.

Code from a file counts with that file (see sources.py). Code in a script or a notebook counts by
its own definitions and what they refer to, since the rest of it sets seeds and folders.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from heldout.runs import sources
from heldout.support.files import sha256

_DEEPEST = 8
_TRAINING_STEP = (
    "heldout.nets.",
    *(f"heldout.training.{name}" for name in ("module", "datamodule", "batches", "carry", "loss")),
    *(f"heldout.training.{name}" for name in ("optim", "muon", "schedules")),
)
# Objects of these classes hold the state of a run, and not its settings.
_OPAQUE = {"Trainer", "LightningModule", "LightningDataModule", "Optimizer", "Logger", "Recorder"}


def hashes(things: Iterable[object]) -> dict[str, str]:
    """By module, or by name for what a script defines."""
    walk = _Walk()
    for thing in things:
        walk.describe(thing)
    own = {name: _short(repr(sorted(each))) for name, each in walk.definitions.items()}
    return dict(sorted((walk.files | own).items()))


def fingerprint(value: object) -> str:
    """For a setting that is no plain value, such as a dataclass, an array or a closure."""
    return f"{getattr(value, '__name__', type(value).__name__)}#{_short(_Walk().describe(value))}"


def _short(text: str) -> str:
    return sha256(text.encode(errors="replace"))[:8]


class _Walk:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}
        self.definitions: dict[str, set[str]] = {}  # lambdas share a name
        self._defined: set[object] = set()

    def describe(self, value: Any, depth: int = 0, mentioned: Iterable[str] = ()) -> str:
        """`mentioned` are the attribute names in the function that refers to `value`."""
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
            return value.__name__
        for each in value.__mro__ if isinstance(value, type) else type(value).__mro__:
            self._add(each)
        if isinstance(value, type):
            return value.__qualname__
        kinds = {each.__name__ for each in type(value).__mro__}
        if kinds & _OPAQUE or depth > _DEEPEST:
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
            return [_short(repr(value.tolist()))]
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
            self._add_module(module)
            return
        if isinstance(defined, type):
            members = vars(defined).items()
            text = self.describe({k: v for k, v in members if callable(v) or k[:2] != "__"})
        else:
            text = self._body(defined)
        self.definitions.setdefault(f"{module}.{defined.__qualname__}", set()).add(text)

    def _add_module(self, name: str) -> None:
        # The rest of heldout reads, scores and writes.
        if name.partition(".")[0] != "heldout" or name.startswith(_TRAINING_STEP):
            sources.add(name, self.files)

    def _body(self, function: FunctionType) -> str:
        codes = list(_codes(function.__code__))
        names = [name for code in codes for name in code.co_names]
        constants = [c for code in codes for c in code.co_consts if not isinstance(c, CodeType)]
        used = [function.__globals__.get(name) for name in names if name.lower() != "seed"]
        used += [*_closure(function).values(), function.__defaults__, function.__kwdefaults__]
        values = [self.describe(each, 1, names) for each in (*constants, *used)]
        return repr([[code.co_code for code in codes], names, values])


def _closure(function: Any) -> dict[str, Any]:
    code = getattr(function, "__code__", None)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True) if code else ()
    found = {}
    for name, cell in cells:
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if name != "seed"}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
