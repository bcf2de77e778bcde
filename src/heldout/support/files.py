"""Atomic writes, strict JSON and hashes."""

import glob
import hashlib
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

PARTIAL_SUFFIX = ".partial"
_OWN_PARTIAL = re.compile(r"\..+\.[0-9a-f]{8}\.partial", re.DOTALL)
_LOCK = ".writing"
_BEYOND_16_BITS = re.compile(rb"\\U(.{8})")
# safetensors and tokenizers are written in Rust, and report an errno only in their message.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")


@contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield an unused hidden path from which to replace `target`, and remove it afterwards.

    A write that fails, as on a full disk, leaves nothing and raises an OSError that names `target`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename is only atomic within one file system.
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield partial
    except OSError as error:
        if error.errno and (error.filename is None or partial.name in str(error.filename)):
            error.filename = str(target)
        raise
    except Exception as error:
        if match := _RUST_ERRNO.search(str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(target)) from error
        raise
    finally:
        remove(partial)


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once it is whole and on disk."""
    with _replacing(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path for a library to write a file or folder to, and then rename it to `target`."""
    from filelock import FileLock

    for leftover in target.parent.glob(f".{glob.escape(target.name)}.*{PARTIAL_SUFFIX}"):
        remove_leftover(leftover)
    with _replacing(target) as partial:
        partial.mkdir()
        with FileLock(partial / _LOCK):
            yield partial / target.name
            (partial / target.name).rename(target)


def remove_leftover(path: Path) -> None:
    """Remove a partial file, or a staging folder unless a live process is still writing it."""
    from filelock import FileLock

    if not _OWN_PARTIAL.fullmatch(path.name):  # a user's file may have that suffix too
        return
    # A held lock raises Timeout, which is an OSError. So does a folder of another user.
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            with FileLock(path / _LOCK, timeout=0):
                pass  # the system drops a lock when its holder dies
        remove(path)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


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
            quick = orjson.dumps(row, str)
        except TypeError:  # it takes no integer beyond 64 bits
            return json.dumps(_finite(row), default=str).encode()
        return quick if quick.isascii() else _escaped(quick)

    return b"\n".join([*map(line, rows), b""]).decode()


def _escaped(content: bytes) -> bytes:
    """Escape what is not ASCII, which orjson cannot: with Python's escapes, rewritten as JSON's."""
    # JSON has no zero byte, so one can stand in for an escaped backslash.
    content = content.replace(b"\\\\", b"\0").decode().encode("ascii", "backslashreplace")
    content = _BEYOND_16_BITS.sub(lambda e: json.dumps(chr(int(e[1], 16)))[1:-1].encode(), content)
    return content.replace(b"\\x", b"\\u00").replace(b"\0", b"\\\\")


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
