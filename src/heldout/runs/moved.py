"""Finds the files of a run or a study that was moved, or is opened from another directory.

A file is only a candidate until its content has been checked against the recorded hash.
"""

from collections.abc import Mapping, Sequence
from glob import iglob
from pathlib import Path
from typing import Any

from heldout.runs.folder import Run

_PATH_KEYS = ("path", "validation", "test", "dataset", "init_from", "config_dir")


def data_of(run: Run) -> Any:
    """Return a run's `data` section, with its paths as they are now."""
    return relocated(run.config()["data"], [Path.cwd(), *run.folder.resolve().parents])


def relocated(value: Any, roots: Sequence[Path], key: str = "") -> Any:
    """Return settings in which a missing path gives way to one that ends alike, below a root."""
    if isinstance(value, Mapping):
        return {name: relocated(item, roots, name) for name, item in value.items()}
    if isinstance(value, list):
        return [relocated(item, roots, key) for item in value]
    if key not in _PATH_KEYS or not isinstance(value, str) or _exists(Path(value).expanduser()):
        return value
    parts = Path(value).parts
    starts = range(1, len(parts)) if Path(value).is_absolute() else [0]
    places = (root.joinpath(*parts[start:]) for start in starts for root in roots)
    return str(next(filter(_exists, places), value))


def _exists(pattern: Path) -> bool:
    return pattern.exists() or any(iglob(str(pattern)))
