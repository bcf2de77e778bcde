"""Finds the files of a run or a study that was moved, or is opened from another directory.

Another place is accepted only if it holds the content that was recorded.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from glob import iglob
from itertools import islice, product
from pathlib import Path
from typing import Any

from heldout.data.cache import content_hashes
from heldout.data.reading.files import expand_home, find_files
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.runs.folder import Run
from heldout.runs.migrations.tables import recover_tables
from heldout.support.errors import HeldoutError
from heldout.support.files import sha256

_PATH_KEYS = ("path", "validation", "test", "dataset", "init_from", "config_dir")
_MAX_TRIALS = 20


def with_paths(value: Any, convert: Callable[[str, str], str], key: str = "") -> Any:
    """Return settings in which each path has become `convert(its dotted key, the path)`."""
    if isinstance(value, Mapping):
        return {k: with_paths(v, convert, f"{key}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list):
        return [with_paths(item, convert, key) for item in value]
    is_path = key in _PATH_KEYS or (key.startswith("data.") and key.endswith(_PATH_KEYS))
    return convert(key, value) if is_path and isinstance(value, str) else value


def data_of(run: Run, split: str | None = None) -> Any:
    """Return a run's `data` section, with the paths that now give its splits, or that `split`."""
    saved, record, options = run.config()["data"], run.record, dict[str, list[str]]()

    def note(_: str, path: str) -> str:
        if not _exists(path) and (found := list(_places_like(path, run.folder))):
            options[path] = found
        return path

    with_paths(saved, note, "data")
    wanted = {name: each for name, each in record.splits.items() if split in (None, name)}
    for places in islice(product(*options.values()), _MAX_TRIALS if options else 0):
        new = dict(zip(options, places, strict=True))
        section = with_paths(saved, lambda _, path: new.get(path, path), "data")  # noqa: B023
        with suppress(HeldoutError):
            data = DataSettings(**section)
            texts = split_texts(data, record.tables or recover_tables(record, data, split))
            if {name: each.sha256 for name, each in texts.items()}.items() >= wanted.items():
                return section
    return saved


def describe(key: str, path: str) -> tuple[str, str] | None:
    """Return where a path leads and a hash of what is there, if it leads anywhere."""
    if not _exists(path):  # such as a data set on the Hub
        return None
    place = os.path.abspath(expand_home(path))
    with suppress(HeldoutError, OSError):
        if key == "init_from":
            return place, Run(place).weights_sha256()
        # YAML files may be added and edited. A study checks the settings that they give.
        files = () if key == "config_dir" else find_files(place)
        return place, sha256(str(content_hashes(files)).encode())
    return None


def find(key: str, path: str, place: str, digest: str, study: Path) -> str:
    """Return where a study's `path` leads now, given what `describe` had said of it."""

    def is_same(other: str) -> bool:
        return (found := describe(key, other)) is not None and found[1] == digest

    # From above the study, the user may be in a copy of its project.
    is_above = study.resolve().is_relative_to(Path.cwd())
    if is_above and is_same(path):
        return path
    return place if _exists(place) else next(filter(is_same, _places_like(place, study)), place)


def _places_like(path: str, stored: Path) -> Iterator[str]:
    """Yield the paths that end alike, above a run or a study or in the current directory."""
    parts, roots = Path(path).parts, dict.fromkeys([*stored.resolve().parents, Path.cwd()])
    starts = range(1, len(parts)) if Path(path).is_absolute() else [0]
    return filter(_exists, (str(root.joinpath(*parts[at:])) for at in starts for root in roots))


def _exists(pattern: str) -> bool:
    return expand_home(pattern).exists() or any(iglob(str(expand_home(pattern)), recursive=True))
