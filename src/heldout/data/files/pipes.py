"""Copies a pipe into the cache, because training reads its source several times."""

import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import BinaryIO

from heldout.data.cache import cached, content_hashes
from heldout.data.files import text
from heldout.data.files.options import ReadOptions
from heldout.data.tables import formats


def cached_copy(location: str, options: ReadOptions) -> Path:
    """Copies standard input ("-") or a named pipe into the cache, and returns the file."""
    pipe = sys.stdin.buffer if location == "-" else Path(location)
    return _copy(pipe, bool(options.table_options), options.encoding)


@cache  # a sweep's later jobs and the demo's baselines would find the pipe empty
def _copy(pipe: BinaryIO | Path, is_table: bool, encoding: str | None) -> Path:
    with tempfile.NamedTemporaryFile() as copy:
        with pipe.open("rb") if isinstance(pipe, Path) else pipe as stream:
            shutil.copyfileobj(stream, copy)
        copy.flush()
        name = "piped.txt"
        if is_table:
            is_json = formats.looks_like_json(next(text.read_chunks(Path(copy.name), encoding), ""))
            name = "piped.jsonl" if is_json else "piped.csv"
        key = [content_hashes([Path(copy.name)]), name]
        return cached("piped", key, lambda folder: shutil.copyfile(copy.name, folder / name)) / name
