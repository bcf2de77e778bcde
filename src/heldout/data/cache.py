"""The disk cache of texts, tokenizers and tokens.

Each folder in it is built once under a lock, appears atomically, and is rebuilt if it is damaged.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from logging.handlers import BufferingHandler
from pathlib import Path

import platformdirs
import xxhash

from heldout.support import files
from heldout.support.errors import log

# Raise this whenever the same input and settings would be cached as different bytes.
_VERSION = 9
_MANIFEST, _WARNINGS = "manifest.json", "warnings.json"
# A larger file is hashed again only if its size or times have changed. No program can set ctime.
_ALWAYS_HASHED_BYTES = 1 << 25


def cache_root() -> Path:
    return Path(os.environ.get("HELDOUT_CACHE") or platformdirs.user_cache_dir("heldout"))


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    """Return the cached folder for a key, first calling `build` to fill it if that is needed.

    The warnings of `build` are repeated at every later use: text that was left out still is.
    """
    name = files.sha256(json.dumps([_VERSION, key], sort_keys=True).encode())[:32]
    folder = cache_root() / kind / name
    if not is_intact(folder):
        with lock_for(folder):
            if not is_intact(folder):  # another job may have built it meanwhile
                _build(folder, build)
                return folder
    for warning in json.loads((folder / _WARNINGS).read_bytes()):
        log.warning("%s", warning)
    return folder


def cached_bytes(kind: str, key: object, compute: Callable[[], bytes]) -> bytes:
    """Return the cached result for a key, first calling `compute` if that is needed."""
    folder = cached(kind, key, lambda new: (new / "content").write_bytes(compute()))
    return (folder / "content").read_bytes()


def cached_file(name: str, blocks: Iterable[bytes]) -> Path:
    """Save content that has no file of its own under its hash, and return the file."""
    with tempfile.NamedTemporaryFile() as copy:
        copy.writelines(blocks)
        copy.flush()
        key = [name, content_hashes([Path(copy.name)])]
        return cached("files", key, lambda new: shutil.copyfile(copy.name, new / name)) / name


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    warnings = BufferingHandler(sys.maxsize)
    warnings.setLevel("WARNING")
    with files.staged(folder) as new:
        new.mkdir()
        log.addHandler(warnings)
        try:
            build(new)
        finally:
            log.removeHandler(warnings)
        (new / _WARNINGS).write_text(json.dumps([each.getMessage() for each in warnings.buffer]))
        manifest = {}
        for path in new.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
            manifest[path.name] = [_size_and_times(path), content_hashes([path])]
        files.write(new / _MANIFEST, json.dumps(manifest))
        files.remove(folder)  # a damaged copy


def is_intact(folder: Path) -> bool:
    """Return whether every file in a folder's manifest still has its recorded hash."""
    try:
        for name, (saved_status, hashes) in json.loads((folder / _MANIFEST).read_bytes()).items():
            status = _size_and_times(folder / name)
            is_trusted = status == saved_status and status[0] > _ALWAYS_HASHED_BYTES
            if not is_trusted and content_hashes([folder / name]) != hashes:
                return False
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return True


def _size_and_times(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def lock_for(path: Path) -> AbstractContextManager[object]:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


def content_hashes(paths: Iterable[Path]) -> list[str]:
    """Return a hash of each file's content. Sizes and dates can stay the same through an edit."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())  # type: ignore[arg-type]
    return digests


def sample_blocks(text: Path, sample_bytes: int, block_bytes: int) -> Iterator[bytes]:
    """Yield evenly spaced blocks of about `sample_bytes` in all, or the whole of a shorter text."""
    size = text.stat().st_size
    with text.open("rb") as file:
        for start in range(0, max(1, size), max(block_bytes, size * block_bytes // sample_bytes)):
            file.seek(start)
            yield file.read(block_bytes)
