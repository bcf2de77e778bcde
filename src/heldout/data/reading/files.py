"""Finds the files that a path, folder or glob names, and the splits that their names state."""

import glob
import os
import re
import shlex
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import filterfalse
from pathlib import Path

from heldout.data.reading.text import STDIN
from heldout.support.errors import log, require

_SPLIT_WORDS = {
    "train": re.compile(r"train(ing)?(set|data)?"),
    "validation": re.compile(r"(validation|valid|val|dev|eval|heldout|holdout)(set|data)?"),
    "test": re.compile(r"test(set|data)?"),
}
_DOCUMENTATION_FILES = ("readme", "license", "licence", "sha256sums")
_PROGRAM = re.compile(r"\.(py|ipynb|[jt]sx?|c|cc|cpp|h|cs|java|go|rs|rb|php|sh|r|jl|lua|ya?ml)")
_BARE_NAME = re.compile(r"(?i)(validation|valid|val|dev|test|heldout|holdout)(_?set)?([\d_-]*\d)?")
_SIZE_WORD = re.compile(r"\d+[kmbg]b?|tiny|mini|small|medium|large|full|sample|subset")


def find_files(location: str) -> tuple[Path, ...]:
    """Returns the files at a path, folder or glob, each once, with day2 before day10."""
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
    base = _base_of(pattern)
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


def _base_of(pattern: Path) -> Path:
    return next(each for each in (pattern, *pattern.parents) if each.is_dir())


def _files_under(paths: Iterable[Path]) -> tuple[Path, ...]:
    return tuple(sorted((each for each in _walk(paths) if not each.is_dir()), key=_sort_key))


def _sort_key(path: Path) -> list[tuple[str, str]]:
    return list(map(_name_key, path.parts))


@lru_cache(maxsize=1 << 14)
def _name_key(name: str) -> tuple[str, str]:
    """Orders numbers by their value, and is the same on every machine."""
    name = unicodedata.normalize("NFC", name)
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name), name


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


def split_named_by(name: str) -> str:
    """Returns the split that a file name mentions, such as "validation" for dev.txt, or nothing."""
    if _PROGRAM.fullmatch(Path(name).suffix.lower()):
        return ""
    words = _words(name)
    splits = [split for split, word in _SPLIT_WORDS.items() if any(map(word.fullmatch, words))]
    return splits[0] if len(splits) == 1 else ""


def _words(name: str) -> tuple[str, ...]:
    return tuple(map(str.casefold, re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_a-zA-Z]+", name)))


def _namesakes(files: Iterable[Path], held_out: Iterable[Path]) -> dict[Path, Path]:
    """Finds the files or folders that held-out ones are named after, as reviews_test.csv is."""
    names = set()
    for entry in held_out:
        words = tuple(filterfalse(split_named_by, _words(entry.name.partition(".")[0])))
        names |= {(entry.parent, words[:end]) for end in range(1, len(words) + 1)}

    @cache
    def namesake(path: Path) -> Path | None:
        if (path.parent, _words(path.name.partition(".")[0])) in names:
            return path
        return namesake(path.parent) if path.name else None

    return {file: found for file in files if names and (found := namesake(file))}


def named_files(location: str, split_of: Callable[[str], str]) -> dict[Path, Path | None]:
    """Returns the files, each with the first folder above it, or itself, that mentions a split."""
    files, base = find_files(location), _base_of(expand_home(location))
    if base == expand_home(location):  # a link that is named as a split keeps that name
        links = _files_under(e for e in _children(base) if split_of(e.name))
        names = {file_identity(link): link for link in links}
        files = tuple(names.get(file_identity(each), each) for each in files) if links else files

    def entry(file: Path) -> Path | None:
        parts = file.parts[len(base.parts) :]
        depth = next((i for i, part in enumerate(parts, 1) if split_of(part)), 0)
        return base.joinpath(*parts[:depth]) if depth else None

    return {file: entry(file) for file in files}


def files_by_split(locations: Mapping[str, str]) -> dict[str, tuple[Path, ...]]:
    """Returns each split's files. One that is given or named as held-out text is not trained on."""
    found = {name: find_files(place) for name, place in locations.items() if name != "train"}
    given = {file_identity(file) for files in found.values() for file in files}
    location, entries = locations["train"], named_files(locations["train"], split_named_by)
    files = [each for each in entries if not given or file_identity(each) not in given]
    if len(entries) == 1 or location.endswith("**"):  # the user asked for just these
        return {"train": tuple(files)} | found
    named: dict[str, dict[Path, Path]] = {"train": {}, "": {}}  # by split, or "" for none
    for file in files:
        if (entry := entries[file]) or not file.name.lower().startswith(_DOCUMENTATION_FILES):
            named.setdefault(split_named_by(entry.name) if entry else "", {})[file] = entry or file
    training, others = named.pop("train"), named.pop("")
    held_out = {file: entry for each in named.values() for file, entry in each.items()}
    namesakes = _namesakes(others, set(held_out.values()))
    if not training and namesakes.keys() == others.keys():
        training, others = namesakes, {}
    _require_one_version(set(training.values()))
    if training and named and not others:
        splits = ", ".join(f"{name} ({min(each.values()).name})" for name, each in named.items())
        log.info("Taking the files in %s as ready-made splits: train, %s.", location, splits)
        return {"train": tuple(training)} | {k: tuple(v) for k, v in named.items()} | found

    beside_training = {entry.parent for entry in training.values()}
    fix = (
        "Name the splits (data.path=, data.validation=, data.test=), or take all files as one text "
        f"with data.path={shlex.quote(f'{_base_of(expand_home(location))}/**')}."
    )
    require(
        given
        or expand_home(location) not in beside_training & {e.parent for e in held_out.values()},
        f"{location} has files named like ready-made splits, and others such as "
        f"{[each.name for each in others][:3]}.\n{fix}",
    )
    # A word such as "dev" in a longer name means a split only beside a training split or namesake.
    beside_training |= {entry.parent for entry in namesakes.values()}
    left_out = {
        file: entry
        for file, entry in held_out.items()
        if entry.parent in beside_training
        or (
            _BARE_NAME.fullmatch(entry.name.partition(".")[0])
            and not _PROGRAM.fullmatch(file.suffix)
        )
    }
    if names := sorted(set(map(str, left_out.values()))):
        log.warning("Not training on %s, named as held-out text. %s", ", ".join(names[:5]), fix)
    return {"train": tuple(each for each in files if each not in left_out)} | found


def _require_one_version(training: set[Path]) -> None:
    """Refuses train_10M beside train_100M, of which one is part of the other."""
    versions: dict[tuple[object, ...], Path] = {}
    for entry in sorted(training):
        words = re.split(r"[\W_]+", entry.name.lower())
        first = versions.setdefault(
            (entry.parent, *filterfalse(_SIZE_WORD.fullmatch, words)), entry
        )
        require(
            first == entry,
            f"{first} and {entry} look like two sizes of one training split. Name one of them as "
            "data.path, and its held-out text as data.validation.",
        )
