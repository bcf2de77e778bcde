"""A pipe can be read only once, and training reads its source again and again."""

import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import BinaryIO

from heldout.data.cache import cached, fingerprint


def lasting_copy(location: str, is_table: bool) -> Path:
    """Standard input ("-") or a named pipe, as a file in the cache."""
    return _copy(sys.stdin.buffer if location == "-" else Path(location), is_table)


@cache  # the jobs of a sweep, and the demo's baselines, ask again
def _copy(pipe: BinaryIO | Path, is_table: bool) -> Path:
    with tempfile.NamedTemporaryFile() as copy:
        with pipe.open("rb") if isinstance(pipe, Path) else pipe as stream:
            shutil.copyfileobj(stream, copy)
        copy.seek(0)
        table = ".jsonl" if b"{" in copy.read(8) else ".csv"
        name = "piped" + (table if is_table else ".txt")
        key = [fingerprint([Path(copy.name)]), name]
        return cached("piped", key, lambda folder: shutil.copyfile(copy.name, folder / name)) / name
