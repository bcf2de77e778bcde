"""Finds the files that a path, folder or glob names, each once however many links lead to it."""

import glob
import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from heldout.data.reading.text import STDIN
from heldout.support.errors import require

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test"},
}
_DOCUMENTATION_FILES = ("readme", "license", "licence", "sha256sums")


def find_files(location: str) -> tuple[Path, ...]:
    """Returns the files at a path, folder or glob, in the same order on every machine."""
    if location == "-":
        return (STDIN,)
    path = expand_home(location)
    matches = [path] if path.exists() else _expand_glob(path)
    require(matches, f"There is no file or folder {location} (looked for {path.absolute()}).")
    files = _files_under(matches)
    require(files, f"{location} holds no files, or only hidden ones.")
    return files


def expand_home(location: str) -> Path:
    path = Path(location)
    try:
        return path if path.exists() else path.expanduser()
    except RuntimeError:  # ~name, where name is no user
        return path


def short_names(locations: Sequence[str]) -> list[str]:
    """Names each path by its last part without extensions, or by more where that is ambiguous."""
    paths = [Path(os.path.abspath(each)) for each in locations]
    # A glob is named after its folder.
    folders = [next(p for p in (e, *e.parents) if not glob.has_magic(p.name)) for e in paths]
    candidates = [
        [each.name.partition(".")[0] for each in folders],
        [each.name for each in folders],
        *(
            ["/".join(each.parts[1:][-depth:]) for each in paths]
            for depth in range(2, max((len(each.parts) for each in paths), default=0))
        ),
    ]
    distinct = (names for names in candidates if all(names) and len(set(names)) == len(names))
    return next(distinct, list(locations))


def file_identity(path: Path) -> object:
    """Returns a key that is equal for all paths and links that lead to one file."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _expand_glob(pattern: Path) -> list[Path]:
    """Expands a glob. Its leading folders are taken literally if they exist, even with brackets."""
    base = next(parent for parent in pattern.parents if parent.exists())
    paths, parts = [base], pattern.relative_to(base).parts
    for index, part in enumerate(parts, 1):
        folders = [path for path in paths if path.is_dir()]
        if part != "**":
            paths = [each / name for each in folders for name in glob.glob(part, root_dir=each)]
        elif index < len(parts):  # glob's own ** would follow a cycle of links endlessly
            paths = list(_walk(folders, only_folders=True))
        else:
            paths = folders
    return paths


def _files_under(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(sorted((each for each in _walk(paths) if not each.is_dir()), key=_sort_key))


def _sort_key(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]


def _walk(paths: Iterable[Path], only_folders: bool = False) -> Iterator[Path]:
    """Yields the paths and all below them. Links come last, so that a file keeps its real name."""
    queue = deque(sorted(paths, key=lambda path: (_count_links(path), _sort_key(path))))
    seen = set()
    while queue:
        path = queue.popleft()
        require(path.exists(), f"{path} is a broken link. Fix or remove it.")
        if (identity := file_identity(path)) not in seen:
            seen.add(identity)
            yield path
            for child in reversed(_children(path, only_folders)) if path.is_dir() else ():
                (queue.append if child.is_symlink() else queue.appendleft)(child)


def _count_links(path: Path) -> int:
    return sum(each.is_symlink() for each in (path, *path.parents))


def _children(folder: Path, only_folders: bool = False) -> list[Path]:
    children = [each for each in folder.iterdir() if not each.name.startswith((".", "~$"))]
    if only_folders:  # like glob, skip the folders that cannot be opened
        children = [e for e in children if os.access(e, os.R_OK | os.X_OK) and e.is_dir()]
    return sorted((each for each in children if not _is_skipped(each)), key=_sort_key)


def _is_skipped(path: Path) -> bool:
    """Returns whether a path is bytecode, a run, or a link to a folder above it."""
    if not path.is_dir():
        return path.name == "multirun.yaml"
    is_run = (path / "meta.json").exists() and (path / "config.yaml").exists()
    leads_up = path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
    return is_run or leads_up or path.name == "__pycache__"


def split_named_by(name: str) -> str | None:
    """Returns the split that a file name mentions, such as "validation" for dev.txt."""
    words = set(re.split(r"[^a-z]+", name.lower()))
    splits = [split for split, synonyms in _SPLIT_WORDS.items() if words & synonyms]
    return splits[0] if len(splits) == 1 else None


def ready_made_splits(location: str) -> dict[str, tuple[Path, ...]]:
    """Returns a folder's files for each split, or nothing if their names show no splits."""
    folder = expand_home(location)
    by_split: dict[str | None, list[Path]] = {}
    for child in _children(folder) if folder.is_dir() else ():
        split = split_named_by(child.name)
        if split or not child.name.lower().startswith(_DOCUMENTATION_FILES):
            by_split.setdefault(split, []).append(child)
    unnamed = by_split.pop(None, [])
    found = {
        name: files for name, paths in by_split.items() if name and (files := _files_under(paths))
    }
    if "train" not in found or len(found) < 2:
        return {}
    in_a_split = {file_identity(file) for files in found.values() for file in files}
    others = [file.name for file in _files_under(unnamed) if file_identity(file) not in in_a_split]
    require(
        not others,
        f"{location} has files named like ready-made splits, and others such as {others[:3]}.\n"
        "Name the splits (data.path=, data.validation=, data.test=), or take all files as one "
        f"text with data.path='{folder}/**'.",
    )
    return found
