"""Atomic writes, strict JSON and hashes."""

import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_SUFFIX = ".partial"
_NOT_ASCII = re.compile("[^\0-\x7f]+")


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename is only atomic within one file system.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes | list[memoryview]) -> None:
    """Write the file atomically, from text as UTF-8, from bytes, or from a list of their parts."""
    content = content.encode() if isinstance(content, str) else content
    with atomic(path) as file:
        file.writelines(content if isinstance(content, list) else [content])


def to_json(value: Any, indent: int | None = None) -> str:
    """Return JSON that any parser reads: infinities and NaN become null."""
    return json.dumps(_finite(value), indent=indent, allow_nan=False)


def to_json_lines(rows: Iterable[dict[str, Any]]) -> str:
    """Return one line of ASCII JSON for each row. A table's dates and decimals become text."""
    import orjson

    def line(row: dict[str, Any]) -> bytes:
        try:
            return orjson.dumps(row, str, orjson.OPT_APPEND_NEWLINE)
        except TypeError:  # it takes no integer beyond 64 bits
            return json.dumps(_finite(row), default=str).encode() + b"\n"

    def escaped(each: bytes) -> str:
        quick = each.decode().encode("ascii", "backslashreplace")
        if b"\\\\" not in each and b"\\U" not in quick:  # then Python's escapes are nearly JSON's
            return quick.replace(b"\\x", b"\\u00").decode()
        return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], each.decode())

    return "".join(each.decode() if each.isascii() else escaped(each) for each in map(line, rows))


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def sha256(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
