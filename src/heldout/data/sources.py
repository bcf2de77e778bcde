"""One reader for every command: finds a source's files and streams its text."""

import glob
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Protocol

from heldout.data import tables, text
from heldout.support.errors import HeldoutError, require

# A stretch of text, and whether a document, line or sentence ends with it.
Piece = tuple[str, bool]

_BLANK_LINES = r"\n(?:[ \t]*\n)+"
_WIKITEXT_START = re.compile(r" \n = [^=\n][^\n]* = \n \n")
_WIKITEXT_ARTICLE = rf"\n(?={_WIKITEXT_START.pattern})"
_SENTENCE_END = r"""[.!?؟।]["'”’)\]]*\s+|[。！？]+[”」』]*\s*|""" + _BLANK_LINES
_LONGEST_SEPARATOR = 4096
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test"},
}


class Source(Protocol):
    @property
    def files(self) -> tuple[Path, ...]:
        """The files whose content decides the text."""

    @property
    def is_one_text(self) -> bool:
        """True for a single plain file, whose documents are blocks within it."""

    def parts(self) -> Iterator[Iterable[str]]:
        """The chunks of each file or record."""


@dataclass(frozen=True)
class Files:
    files: tuple[Path, ...]
    column: str | None = None
    encoding: str | None = None

    @property
    def is_one_text(self) -> bool:
        return len(self.files) == 1 and not self._is_table(self.files[0])

    def parts(self) -> Iterator[Iterable[str]]:
        require(
            self.column is None or any(map(self._is_table, self.files)),
            f"A column ({self.column}) was named, but {self.files[0]} is read as plain text. "
            "Tables are known by their endings: .jsonl, .csv, .tsv and .parquet.",
        )
        for path in self.files:
            if self._is_table(path):
                yield from zip(tables.read_records(path, self.column, self.encoding))
            else:
                yield text.read_chunks(path, self.encoding)

    def _is_table(self, path: Path) -> bool:
        return bool(self.column if path == text.STDIN else tables.format_of(path))


def find_files(location: str) -> tuple[Path, ...]:
    """The files that a path, folder or glob names, in an order that every machine agrees on."""
    if location == "-":
        return (text.STDIN,)
    path = expand_home(location)
    if path.exists():
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(_literal_prefix(path), recursive=True)]
        require(matches, f"There is no file or folder {location} (looked for {path.absolute()}).")
    files = {file for match in matches for file in _files_under(match)}
    require(files, f"{location} holds no files, or only hidden ones.")
    return tuple(
        sorted(files, key=lambda file: [unicodedata.normalize("NFC", part) for part in file.parts])
    )


def expand_home(location: str) -> Path:
    path = Path(location)
    try:
        return path if path.exists() else path.expanduser()
    except RuntimeError:  # ~name, where name is no user
        return path


def _literal_prefix(pattern: Path) -> str:
    """A glob in which the folders that exist stand for themselves, brackets and all."""
    base = next(parent for parent in pattern.parents if parent.exists())
    return str(Path(glob.escape(str(base)), pattern.relative_to(base)))


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in path.iterdir():
        loops = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
        if not child.name.startswith(".") and not _is_generated(child) and not loops:
            yield from _files_under(child)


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
    if not folder.is_dir():
        return {}
    found: dict[str, list[Path]] = {}
    others = []
    for file in find_files(location):
        top = file.relative_to(folder).parts[0].lower()
        if split := split_named_by(top):
            found.setdefault(split, []).append(file)
        elif not top.startswith(("readme", "license", "licence", "sha256sums")):
            others.append(file)
    if "train" not in found or len(found) < 2:
        return {}
    if others:
        raise HeldoutError(
            f"{location} has files named like ready-made splits, and others such as "
            f"{others[0].name}.\nName the splits (data.path=, data.validation=, data.test=), or "
            f"take all files as one text with data.path='{folder}/**'."
        )
    return {name: tuple(files) for name, files in found.items()}


def chunks_of(source: Source) -> Iterator[str]:
    return chain.from_iterable(source.parts())


def units(source: Source, unit: str, separator: str | None = None) -> Iterator[Piece]:
    """All of a source's text, marked where each document, line or sentence ends."""
    for part in source.parts():
        chunks = iter(part)
        first = next(chunks, "")
        pattern = {"line": r"\n", "sentence": _SENTENCE_END, "document": separator}[unit]
        if pattern is None and source.is_one_text:
            pattern = _WIKITEXT_ARTICLE if _WIKITEXT_START.match(first) else _BLANK_LINES
        if first:
            yield from cut(chain([first], chunks), pattern)


def documents(source: Source, separator: str | None = None) -> Iterator[str]:
    pieces, size = [], 0
    for piece, ends in units(source, "document", separator):
        pieces.append(piece)
        size += len(piece)
        text.require_record_fits(size)
        if ends:
            yield "".join(pieces)
            pieces, size = [], 0


def compile_separator(pattern: str) -> re.Pattern[str]:
    # A marker such as <|endoftext|> stands for itself, not for three alternatives.
    pattern = re.sub(r"<\|\w+\|>", lambda marker: re.escape(marker[0]), pattern)
    try:
        return re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise HeldoutError(
            f"The separator {pattern!r} is not a regular expression: {error}."
        ) from None


def cut(chunks: Iterable[str], pattern: str | None) -> Iterator[Piece]:
    """End a unit after each match of `pattern`, and at the end of the text."""
    separator = compile_separator(pattern) if pattern else None
    buffer, start = "", 0  # buffer[:start] has been sent, and stays so that ^ can look back
    for chunk in chain(chunks, [None]):
        buffer += chunk or ""
        # A match near the end of the buffer may still grow, so it waits for the next chunk.
        settled = len(buffer) - (1 if chunk is None else _LONGEST_SEPARATOR)
        for match in separator.finditer(buffer, start) if separator else ():
            if match.end() > settled:
                settled = min(settled, match.start())
                break
            if match.end() > start:
                yield buffer[start : match.end()], True
                start = match.end()
        if chunk is None:
            yield buffer[start:], True
        elif settled > start:
            yield buffer[start:settled], False
            start = settled
        kept = max(0, start - 1)
        buffer, start = buffer[kept:], start - kept
