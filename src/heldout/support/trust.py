"""Decides whether code that something stored names may run: a run, a study or a checkpoint.

Whoever acts on such a thing does so within `only`. Every import of a name, and every use of saved
source files, then has to pass `require_trusted`, however deep below that block it happens.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from heldout.support.errors import require

ADVICE = (
    "If you trust it, add trust_code=true to `train`, `study` or `try`, --trust-code to any other "
    "command, or trust_code=True in Python."
)
# Each of these is a class right in its module, since a longer path could reach any function.
_STOCK = re.compile(
    r"(heldout(\.nets\.\w+)?|torch\.optim(\.lr_scheduler)?"
    r"|lightning\.pytorch\.(callbacks|loggers|profilers|strategies))\.[A-Z]\w*"
    r"|heldout\.models\.(ngram\.NgramModel|mixture\.MixtureModel)|torch\.nn\.[A-Z]\w*Loss"
)
_limits: ContextVar[tuple[tuple[str, Collection[str]], ...]] = ContextVar("limits", default=())


@contextmanager
def only(allowed: Collection[str], source: str, unless: bool = False) -> Iterator[None]:
    """Allow only stock classes and the `allowed` names, of which MODULE.* covers a whole module.

    `source` is the stored thing, for messages, and `unless` is the user's `trust_code`. It never
    lifts the limit of an outer block, so a stored `trust_code` has no effect.
    """
    token = _limits.set(_limits.get() + (() if unless else ((source, allowed),)))
    try:
        yield
    finally:
        _limits.reset(token)


def require_trusted(names: Iterable[str]) -> None:
    for name in outside(names):
        for source, allowed in _limits.get():
            require(
                name in allowed or f"{name.rpartition('.')[0]}.*" in allowed,
                f"{source} names {name}, which can run code from outside heldout.\n{ADVICE}",
            )


def untrusted_source() -> str | None:
    """Return the stored thing that is being acted on without `trust_code`, if there is one."""
    return next((source for source, _ in _limits.get()), None)


def outside(names: Iterable[str]) -> list[str]:
    return [name for name in names if not _STOCK.fullmatch(name)]


def names_in(value: Any, key: str = "") -> Iterator[str]:
    """Yield the import paths in settings or in a model's description. Keys may be dotted."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from names_in(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from names_in(item, key)
    elif isinstance(value, str):
        steps = key.split(".")
        is_net = "nets" in steps and not value.isidentifier()  # a mixture's, other than lstm
        if is_net or steps[-1] in ("_target_", "class"):
            yield value


def resolvers_in(text: str) -> list[str]:
    """Return the interpolations that call a function, such as ${oc.env:SECRET}."""
    return re.findall(r"\$\{[^\n]*:[^}\n]*\}?", text)
