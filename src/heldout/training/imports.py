"""Imports Lightning without the seconds that it spends on things heldout never uses."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quickly() -> Iterator[None]:
    # These imports make a million objects that live to the end. Scanning them finds no garbage.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
