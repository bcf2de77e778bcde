"""Folders that are built once, under a lock, and appear only when they are whole."""

import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs
import xxhash
from filelock import FileLock, Timeout

from heldout.support.errors import log
from heldout.support.files import PARTIAL_SUFFIX, sha256

# Raise this whenever the same input and settings would be cached as different bytes.
_VERSION = 1


def cache_root() -> Path:
    return Path(os.environ.get("HELDOUT_CACHE") or platformdirs.user_cache_dir("heldout"))


def cached(kind: str, key: object, build: Callable[[Path], object]) -> Path:
    name = sha256(json.dumps([_VERSION, key], sort_keys=True).encode())[:32]
    folder = cache_root() / kind / name
    if folder.exists():
        return folder
    with lock_beside(folder):
        if not folder.exists():  # another job may have built it meanwhile
            partial = folder.with_suffix(PARTIAL_SUFFIX)
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                for path in partial.iterdir():
                    with path.open("rb+") as file:
                        os.fsync(file.fileno())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def lock_beside(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        with lock.acquire(timeout=2):
            pass
    except Timeout:
        log.info("Waiting for another job that is preparing the same data.")
    return lock


def fingerprint(files: Iterable[Path]) -> list[str]:
    """A hash of each file's content. Sizes and dates can stay the same through an edit."""
    digests = []
    for path in files:
        digest = xxhash.xxh3_128()
        with path.open("rb", buffering=0) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        digests.append(digest.hexdigest())
    return digests
