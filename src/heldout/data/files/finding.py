"""The files that a path, folder or glob names. Each is found once, by whatever links."""

import errno
import glob
import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from heldout.data.files.text import STDIN
from heldout.support.errors import HeldoutError, log, require

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test"},
}


def find_files(location: str) -> tuple[Path, ...]:
    """In an order that every machine agrees on."""
    if location == "-":
        return (STDIN,)
    path = expand_home(location)
    matches = [path] if path.exists() else _matches(path)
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


def identity(path: Path) -> object:
    """The same for every path that leads to one file."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _matches(pattern: Path) -> list[Path]:
    """Folders that exist stand for themselves, brackets and all."""
    base = next(parent for parent in pattern.parents if parent.exists())
    paths, parts = [base], pattern.relative_to(base).parts
    for index, part in enumerate(parts, 1):
        folders = [path for path in paths if path.is_dir()]
        if part != "**":
            paths = [each / name for each in folders for name in glob.glob(part, root_dir=each)]
        elif index < len(parts):  # glob's own ** follows a loop of links round and round
            paths = list(_walk(folders, only_folders=True))
        else:
            paths = folders
    return paths


def _files_under(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(sorted((each for each in _walk(paths) if not each.is_dir()), key=_order))


def _order(path: Path) -> list[str]:
    return [unicodedata.normalize("NFC", part) for part in path.parts]


def _walk(paths: Iterable[Path], only_folders: bool = False) -> Iterator[Path]:
    """These and all below them. Links wait until last, so that a file keeps its own name."""
    waiting = deque(sorted(paths, key=lambda path: (_links_in(path), _order(path))))
    seen, repeats = set(), []
    while waiting:
        path = waiting.popleft()
        try:
            key = identity(path)
        except OSError as error:
            is_dead = error.errno == errno.ENOENT and path.is_symlink()
            require(not is_dead, f"{path} is a link that leads nowhere. Mend or remove it.")
            if error.errno != errno.ELOOP:
                raise
            continue
        if key in seen:
            repeats.append(path)
            continue
        seen.add(key)
        yield path
        for child in reversed(children(path, only_folders)) if path.is_dir() else ():
            (waiting.append if child.is_symlink() else waiting.appendleft)(child)
    if repeats:
        log.info("Leaving out second paths to the same files, such as %s.", repeats[0])


def _links_in(path: Path) -> int:
    return sum(each.is_symlink() for each in (path, *path.parents))


def children(folder: Path, only_folders: bool = False) -> list[Path]:
    def leads_up(child: Path) -> bool:
        is_link = child.is_symlink() and child.exists()
        return is_link and folder.resolve().is_relative_to(child.resolve())

    shown = (child for child in folder.iterdir() if not child.name.startswith((".", "~$")))
    if only_folders:  # as a glob does, it passes over those that it may not open
        shown = (each for each in shown if os.access(each, os.R_OK | os.X_OK) and each.is_dir())
    return sorted((e for e in shown if not _is_generated(e) and not leads_up(e)), key=_order)


def _is_generated(path: Path) -> bool:
    """Python's bytecode and heldout's own runs, which appear below data.path=. by themselves."""
    is_run = path.is_dir() and (path / "meta.json").exists() and (path / "config.yaml").exists()
    return is_run or path.name in ("__pycache__", "multirun.yaml")


def split_named_by(name: str) -> str | None:
    words = set(re.split(r"[^a-z]+", name.lower()))
    splits = [split for split, synonyms in _SPLIT_WORDS.items() if words & synonyms]
    return splits[0] if len(splits) == 1 else None


def ready_made_splits(location: str) -> dict[str, tuple[Path, ...]]:
    """A folder's train, valid and test files, or nothing if it is an ordinary folder."""
    folder = expand_home(location)
    tops: dict[str | None, list[Path]] = {}
    for top in children(folder) if folder.is_dir() else ():
        split = split_named_by(top.name)
        if split or not top.name.lower().startswith(("readme", "license", "licence", "sha256sums")):
            tops.setdefault(split, []).append(top)
    rest = tops.pop(None, [])
    found = {name: files for name, paths in tops.items() if name and (files := _files_under(paths))}
    if "train" not in found or len(found) < 2:
        return {}
    placed = {identity(file) for files in found.values() for file in files}
    if others := [file for file in _files_under(rest) if identity(file) not in placed]:
        raise HeldoutError(
            f"{location} has files named like ready-made splits, and others such as "
            f"{others[0].name}.\nName the splits (data.path=, data.validation=, data.test=), or "
            f"take all files as one text with data.path='{folder}/**'."
        )
    return found
