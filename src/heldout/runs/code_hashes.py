"""Hashes of a user's own code, so that `compare` never takes runs of edited code for seeds.

A module counts by its source, without comments and layout, together with every module that it
imports. An installed package counts as a whole. Code in a script or a notebook counts by the source
of its own functions and the values that they name, because the rest of a script sets seeds and
folders. heldout's own code counts by a version number (see training/records/code_version.py).
"""

import ast
import functools
import inspect
import linecache
import sys
import textwrap
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from heldout.support import user_code
from heldout.support.files import sha256

_MAX_DEPTH = 12
# Objects of these classes hold the state of a run, and not its settings.
_STATEFUL = {
    *("Trainer", "LightningModule", "LightningDataModule", "Optimizer", "Logger", "RunRecorder")
}


def hash_code(things: Iterable[object]) -> dict[str, str]:
    """Return a hash for each module that `things` depend on, and each definition in a script."""
    describer = _Describer()
    for thing in things:
        describer.describe(thing)
    return describer.code_hashes()


def name_with_hash(value: object) -> str:
    """Return NAME#HASH for a setting that YAML cannot hold, such as an array or a closure."""
    describer = _Describer()
    text = describer.describe(value) + "".join(describer.code_hashes().values())
    return f"{getattr(value, '__name__', type(value).__name__)}#{_short_hash(text)}"


def hash_modules(names: Iterable[str]) -> dict[str, str]:
    """Return a hash of each of these modules, and of each that they import in turn."""
    hashes = {}
    for name, file, source in user_code.reachable(set(names) - {user_code.SCRIPT}):
        if source is not None:
            hashes[name] = hash_source(source)
        elif listing := _pip_record(package := name.partition(".")[0]):
            hashes[package] = _short_hash(listing)
        else:
            hashes[name] = sha256(file)[:8]
    return hashes


def hash_source(source: bytes) -> str:
    return _short_hash(_normalised(source))


def _normalised(source: str | bytes) -> str:
    """Return the source without its comments, docstrings and layout."""
    return ast.unparse(user_code.parsed(source))  # unlike ast.dump, this is alike in every Python


@functools.cache
def _pip_record(package: str) -> str:
    """Return the names and hashes of an installed package's Python files, as pip recorded them."""
    from importlib import metadata

    names = metadata.packages_distributions().get(package, [])
    listings = [metadata.distribution(name).read_text("RECORD") or "" for name in names]
    lines = (line for listing in listings for line in listing.splitlines())
    return "\n".join(sorted(e for e in lines if e.startswith(package) and ".py," in e))


def _short_hash(text: str) -> str:
    return sha256(text.encode(errors="replace"))[:8]


class _Describer:
    """Turns values into texts, and notes the modules and the script's definitions behind them."""

    def __init__(self) -> None:
        self._modules: set[str] = set()
        self._definitions: dict[Any, str] = {}

    def code_hashes(self) -> dict[str, str]:
        hashes = hash_modules(self._modules)
        for defined, text in self._definitions.items():
            name = f"{defined.__module__}.{defined.__qualname__}"  # which lambdas share
            hashes[name] = _short_hash(hashes.get(name, "") + text)
        return dict(sorted(hashes.items()))

    def describe(self, value: Any, depth: int = 0, names: Collection[str] = ()) -> str:
        """Return a text that changes whenever `value` does, or a unique one if it cannot tell.

        Of an object such as a script's parsed arguments, only the attributes in `names` count.
        """
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return repr(value)
        if inspect.ismodule(value):
            self._modules.add(value.__name__)
            return value.__name__
        cls = value if isinstance(value, type) else type(value)
        for base in _classes_beyond_heldout(cls):
            self._note(base)
        if value is cls or {base.__name__ for base in cls.__mro__} & _STATEFUL:
            return cls.__qualname__
        if depth > _MAX_DEPTH or (parts := self._parts(value, names)) is None:
            return uuid.uuid4().hex if " at 0x" in repr(value) else repr(value)
        texts = [self.describe(part, depth + 1) for part in parts]
        return repr(sorted(texts) if isinstance(value, set | frozenset) else texts)

    def _parts(self, value: Any, names: Collection[str]) -> Iterable[Any] | None:
        if isinstance(value, list | tuple | set | frozenset):
            return value
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        if isinstance(value, property):
            return [value.fget]
        if inspect.isroutine(value):
            function = inspect.unwrap(getattr(value, "__func__", getattr(value, "func", value)))
            if not inspect.isfunction(function):  # it is written in C
                return [getattr(function, "__qualname__", None)]
            self._note(function)
            return function.__qualname__, function.__defaults__, _closure(function)
        if hasattr(type(value), "tolist"):  # a tensor or an array
            return [_short_hash(repr(value.tolist()))]
        items = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        if items is None or "_parameters" in items:  # a torch module's repr shows its settings
            return None
        wanted = (items.keys() & names or items.keys()) - {"seed"}
        return [(key, item) for key, item in items.items() if key in wanted]

    def _note(self, defined: Any) -> None:
        """Note the module of a class or function, or its definition if no module holds it."""
        module = defined.__module__
        if module != user_code.SCRIPT and getattr(sys.modules.get(module), "__spec__", None):
            self._modules.add(module)
        elif defined not in self._definitions:
            self._definitions[defined] = ""  # it may name itself
            self._definitions[defined] = self._definition(defined)

    def _definition(self, defined: Any) -> str:
        if isinstance(defined, type):  # a notebook keeps the source of methods, but not of classes
            members = {k: v for k, v in vars(defined).items() if callable(v) or k[:2] != "__"}
            return self.describe([defined.__bases__, members])
        names = [name for code in _nested(defined.__code__) for name in code.co_names]
        used = [defined.__globals__.get(name) for name in names if name.lower() != "seed"]
        used += [*_closure(defined).values(), defined.__defaults__, defined.__kwdefaults__]
        return _source_of(defined.__code__) + repr([self.describe(each, 1, names) for each in used])


@functools.cache
def _source_of(code: CodeType) -> str:
    """Return a function's normalised source, or its compiled form where the source will not do.

    Lambdas may share a line, and a script may have been edited since it began to run.
    """
    lines = linecache.getlines(code.co_filename)
    with suppress(SyntaxError):
        whole_file = compile("".join(lines), code.co_filename, "exec", dont_inherit=True)
        if code.co_name != "<lambda>" and code in _nested(whole_file):
            block = inspect.getblock(lines[code.co_firstlineno - 1 :])
            return _normalised(textwrap.dedent("".join(block)))
    constants = [_source_of(each) if inspect.iscode(each) else each for each in code.co_consts]
    return repr([code.co_code, code.co_names, constants])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return {name: value for name, value in found.items() if name != "seed"}


def _classes_beyond_heldout(cls: type) -> list[type]:
    """Return a class and its bases, except heldout's and those of the libraries behind those."""
    ours = [each for each in cls.__mro__ if each.__module__.startswith("heldout.")]
    return [base for base in cls.__mro__ if not any(base in each.__mro__ for each in ours)]
