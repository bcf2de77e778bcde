"""A text as a table of its units, which a split can reorder, divide and deal out.

A unit is a document, a line or a sentence. The text and the table are both temporary files, and the
table is handled in blocks, so memory does not grow with either.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from heldout.data.documents import marked
from heldout.data.reading import sources
from heldout.data.reading.text import CHUNK_SIZE
from heldout.support.terminal import ProgressMeter

# Rows of `_ROW`. A start and a size count UTF-8 bytes, and split 0 is the training text.
Units = NDArray[Any]
_FIELDS = {"start": "q", "size": "q", "hash": "Q", "file": "i", "ends_document": "?", "split": "B"}
_ROW, _pack = np.dtype(list(_FIELDS.items())), struct.Struct("=" + "".join(_FIELDS.values())).pack

WHITE_SPACE = b" \t\n\r\f\v"  # which no hash includes, so that a copy may be wrapped anew
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))  # in UTF-8, these begin no character
_HASHED_BYTES = 1 << 20  # of a unit
_BLOCK_UNITS, _RUN_UNITS = 1 << 17, 32


class Text:
    """A source's text, with each unit's place and hash. Without a `unit`, these are its parts."""

    def __init__(self, file: IO[bytes], table: IO[bytes]) -> None:
        self.file, self._table = file, table
        self.size = self.count = self.files = 0

    def copy(
        self, source: sources.Source, unit: str | None, separator: str | None, are_documents: bool
    ) -> None:
        """Read the source, in place of any earlier text."""
        for file in self.file, self._table:
            file.truncate(file.seek(0))
        self.size = self.count = self.files = 0
        is_one_text, start, head = source.is_one_text, 0, b""  # of the unit that is being read

        def note(ends_document: bool) -> None:
            nonlocal start, head
            digest = xxhash.xxh3_64_intdigest(head.translate(None, WHITE_SPACE))
            self._table.write(_pack(start, self.size - start, digest, self.files, ends_document, 0))
            start, head, self.count = self.size, b"", self.count + 1

        with ProgressMeter("Reading", None) as meter:
            for parts in source.by_file():
                for chunks in parts:
                    has_ended = False
                    for chunk, ends_unit in marked(chunks, unit, separator, is_one_text):
                        if has_ended:
                            note(are_documents)
                        meter.advance(self.file.write(content := chunk.encode()))
                        head += content[: _HASHED_BYTES - len(head)]
                        self.size, has_ended = self.size + len(content), ends_unit
                    if self.size > start:
                        note(are_documents or not is_one_text)
                self.files += 1
        self.file.flush()

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self.file.fileno(), end - start, start)

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, CHUNK_SIZE):
            yield self.read(at, min(end, at + CHUNK_SIZE))

    def characters(self, start: int, end: int) -> int:
        return sum(map(_characters, self.chunks(start, end)))

    def offset(self, start: int, characters: int) -> int:
        """Return the offset that lies so many characters after `start`."""
        for chunk in self.chunks(start, self.size):
            if (length := _characters(chunk)) > characters:
                begins = np.frombuffer(chunk, np.uint8) >> 6 != 0b10
                return start + int(np.flatnonzero(begins)[characters])
            start, characters = start + len(chunk), characters - length
        return self.size

    def units(self) -> Iterator[Units]:
        """Yield the units in blocks, in the order of the text."""
        for first in range(0, self.count, _BLOCK_UNITS):
            yield self._rows([first], _BLOCK_UNITS)

    def shuffled_units(self) -> Iterator[Units]:
        """Yield the units at random. Unless they fill several blocks, only their content counts."""
        blocks = -(-self.count // _BLOCK_UNITS)
        random = np.random.RandomState(0)  # its stream is the same in every version of NumPy
        for block in range(blocks):
            # Each block takes short runs from all through the text.
            firsts = range(block * _RUN_UNITS, self.count, blocks * _RUN_UNITS)
            units = self._rows(firsts, _RUN_UNITS)
            # The order of the hashes alone would put copies side by side.
            yield units[np.lexsort((units["size"], units["hash"]))[random.permutation(len(units))]]

    def _rows(self, firsts: Iterable[int], count: int) -> Units:
        rows = bytearray()
        for first in firsts:
            self._table.seek(first * _ROW.itemsize)
            rows += self._table.read(min(count, self.count) * _ROW.itemsize)
        return np.frombuffer(rows, _ROW)

    def deal(self, blocks: Iterable[Units], outputs: Sequence[Path]) -> None:
        """Write each unit to its split's file, and beside that the numbers that `Split` reads."""
        from_files = np.zeros((len(outputs), self.files), np.int64)
        for block in blocks:
            for split, path in enumerate(outputs):
                units = block[block["split"] == split]
                with path.open("ab") as file:
                    ends = file.tell() + np.cumsum(units["size"])
                    for start, size in units[["start", "size"]].tolist():
                        file.writelines(self.chunks(start, start + size))
                append_numbers(path, ".ends", ends[units["ends_document"]])
                append_numbers(path, ".units", ends)
                np.add.at(from_files[split], units["file"], units["size"])
        for path, sizes in zip(outputs, from_files, strict=True):
            append_numbers(path, ".files", sizes)


def divided(units: Units, cuts: ArrayLike, splits: ArrayLike) -> Units:
    """Divide units at these sorted offsets. The text after cut i goes to `splits[i]`, unless 0."""
    edges, splits = np.r_[0, cuts, 2**62].astype(np.int64), np.r_[0, splits].astype(np.uint8)
    ends = units["start"] + units["size"]
    first = np.searchsorted(edges, units["start"], side="right") - 1
    counts = np.searchsorted(edges, ends) - first
    pieces, ends = np.repeat(units, counts), np.repeat(ends, counts)
    stretch = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(len(pieces))
    pieces["start"] = np.maximum(pieces["start"], edges[stretch])
    pieces["size"] = np.minimum(ends, edges[stretch + 1]) - pieces["start"]
    pieces["ends_document"] &= ends <= edges[stretch + 1]
    pieces["split"] = np.maximum(pieces["split"], splits[stretch])
    return pieces[pieces["size"] > 0]


def _characters(content: bytes) -> int:
    return len(content if content.isascii() else content.translate(None, _CONTINUATION_BYTES))


def append_numbers(path: Path, suffix: str, numbers: ArrayLike) -> None:
    with path.with_suffix(suffix).open("ab") as file:
        file.write(np.asarray(numbers, np.int64).tobytes())


def numbers_beside(path: Path, suffix: str) -> NDArray[np.int64]:
    """Return the numbers that are saved beside a file, if there are any."""
    path = path.with_suffix(suffix)
    return np.fromfile(path, np.int64) if path.exists() else np.zeros(0, np.int64)
