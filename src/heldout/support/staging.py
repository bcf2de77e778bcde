"""Atomic writes of folders, and of files that another library writes by name."""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from heldout.support.files import PARTIAL_SUFFIX

_LOCK = ".writing"
# safetensors and tokenizers are written in Rust, and report an errno only in their message.
_RUST_ERRNO = re.compile(r"\(os error (\d+)\)")


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename what is written there to `target` once it is whole.

    A write that fails, as on a full disk, leaves nothing and raises an OSError that names `target`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name}."
    for leftover in target.parent.glob(f"{glob.escape(prefix)}*{PARTIAL_SUFFIX}"):
        remove_leftover(leftover)
    try:
        with (
            tempfile.TemporaryDirectory(PARTIAL_SUFFIX, prefix, target.parent) as staging,
            FileLock(Path(staging, _LOCK)),
        ):
            yield Path(staging, target.name)
            Path(staging, target.name).rename(target)
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_SUFFIX in str(error.filename)):
            error.filename = str(target)
        raise
    except Exception as error:
        if match := _RUST_ERRNO.search(str(error)):
            raise OSError(int(match[1]), os.strerror(int(match[1])), str(target)) from error
        raise


def remove_leftover(path: Path) -> None:
    """Remove a partial file, or a staging folder unless a live process is still writing it."""
    # A held lock raises Timeout, which is an OSError. So does a folder of another user.
    with suppress(OSError):
        if not path.is_dir() or path.is_symlink():
            path.unlink()
            return
        with FileLock(path / _LOCK, timeout=0):
            pass  # the system drops a lock when its holder dies
        shutil.rmtree(path)
