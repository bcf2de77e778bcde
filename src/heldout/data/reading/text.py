"""Turns a file's bytes into the text that every count, hash and result refers to.

The bytes are decompressed, decoded and normalised. Normalising strips a leading byte-order mark,
makes line ends LF, composes accents (NFC) and adds a missing final newline. The text is streamed
in chunks, so a file need not fit in memory.
"""

import codecs
import io
import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal

from heldout.support.errors import HeldoutError, require

STDIN = Path("-")
CHUNK_SIZE = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 28
# Real text compresses 3 to 10 times, and logs up to about 100.
MAX_EXPANSION, EXPANSION_ALWAYS_ALLOWED = 500, 1 << 28

_ENCODINGS_WITH_MARK = {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}
_BINARY_SIGNATURES = {
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word, EPUB or other zip file (an Excel workbook must end in .xlsx)",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file",
    b"{\\rtf": "a rich text (RTF) file",
    b"\x89PNG": "a PNG picture",
    b"\xff\xd8\xff": "a JPEG picture",
}


def read_chunks(path: Path, encoding: str | None = None, nfc: bool = True) -> Iterator[str]:
    """Streams the normalised text of a file, or of standard input."""
    return normalise_chunks(_decode(path, encoding), nfc)


def encoding_of(path: Path, named: str | None) -> str:
    """Returns the encoding in which `read_chunks` reads a file."""
    return _stated_encoding(next(_read_bytes(path), b""), named) or "utf-8"


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def option(**values: object) -> str:
    """Spells reading options for a message, both as overrides of `train` and as flags of `eval`."""
    keys = " ".join(f"data.{key}={value}" for key, value in values.items())
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
    return f"{keys} ({flags} for eval and score)"


def read_verbatim(path: Path) -> Iterator[str]:
    """Streams a UTF-8 file unchanged, for text that has been normalised already."""
    with path.open(encoding="utf-8", newline="") as file:
        while chunk := file.read(CHUNK_SIZE):
            yield chunk


def read_characters(file: IO[str], characters: int) -> Iterator[str]:
    """Streams the next so many characters of an open file."""
    for start in range(0, characters, CHUNK_SIZE):
        yield file.read(min(CHUNK_SIZE, characters - start))


def normalise(text: str, final_newline: bool = True) -> str:
    """Returns text with LF line ends, composed accents (NFC) and no byte-order mark."""
    require(
        text.isascii() or not re.search("[\ud800-\udfff]", text),
        "The text holds bytes that are not valid UTF-8. Save or type it as UTF-8.",
    )
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text)
    return text + "\n" if final_newline and text and not text.endswith("\n") else text


def normalise_chunks(chunks: Iterable[str], nfc: bool = True) -> Iterator[str]:
    """Applies `normalise` to a stream, with the same result wherever the chunks were cut."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    pending, started = "", False
    for chunk in filter(None, chunks):
        text = newlines.decode(chunk if started else chunk.removeprefix("\ufeff"))
        text = unicodedata.normalize("NFC", pending + text) if nfc else pending + text
        started = True
        # The last letter is held back, since the next chunk may bring its accent.
        end = len(text)
        if text and not text.endswith("\n"):
            end -= 1
            while end and unicodedata.combining(text[end]):
                end -= 1
        pending = text[end:]
        if end:
            yield text[:end]
    if newlines.decode("", final=True) or pending:
        yield pending + "\n"


def line_batches(chunks: Iterable[str]) -> Iterator[list[str]]:
    """Yields the lines that each chunk completes, with their newlines. Only LF ends a line."""
    unfinished: list[str] = []
    for chunk in chunks:
        *lines, rest = chunk.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished = []
            yield [line + "\n" for line in lines]
        unfinished.append(rest)
        require_record_fits(sum(map(len, unfinished)))


def require_record_fits(characters: int) -> None:
    if characters > MAX_RECORD_CHARACTERS:
        raise HeldoutError(
            f"A single line, word or record is longer than the limit of {MAX_RECORD_CHARACTERS:,} "
            "characters. Break it into shorter ones."
        )


def require_expansion_fits(path: Path, size: int) -> None:
    """Refuses a decompression bomb: a file whose expanded `size` is far beyond real text's."""
    if size > EXPANSION_ALWAYS_ALLOWED and path != STDIN and path.is_file():
        require(
            size <= MAX_EXPANSION * path.stat().st_size,
            f"{path} expands to over {MAX_EXPANSION} times its size, which real text does not. If "
            "it is what you meant, unpack it and give its text.",
        )


def _read_bytes(path: Path) -> Iterator[bytes]:
    from xopen import xopen

    opened: Any = nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    with opened as file:
        # Without a name xopen goes by content, as it must for a .gz that a browser has unpacked.
        # Only zstd goes by name, because xopen does not know how pzstd's files begin.
        if path != STDIN:
            file.raw.name = ""
        by_name: Literal["zst"] | None = "zst" if path.suffix in (".zst", ".zstd") else None
        stream: Any = xopen(file, "rb", threads=0, format=by_name)
        # read1 returns what a pipe has now, so a slow producer's lines are not held back.
        read = stream.read1 if stream is file else stream.read
        size = 0
        while True:
            try:
                block = read(CHUNK_SIZE)
            except Exception as error:  # each decompressor has errors of its own
                raise HeldoutError(
                    f"{display_name(path)} is damaged or incomplete ({error}). Copy it again."
                ) from None
            if not block:
                return
            size += len(block)
            require_expansion_fits(path, size)
            yield block


def _decode(path: Path, named: str | None) -> Iterator[str]:
    name, blocks = display_name(path), _read_bytes(path)
    head = next(blocks, b"")
    stated = _stated_encoding(head, named)
    _refuse_binary(head, name, allow_zeros=bool(stated))
    encoding = stated or "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)()
    position, line = 0, 1
    for block in chain([head], blocks, [b""]):
        position += len(block)
        try:
            decoded = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            offset = position - len(error.object) + error.start
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise HeldoutError(
                f"{name} is not valid {encoding}: byte 0x{error.object[error.start]:02x} at "
                f"position {offset}, in line {line}.\nName its encoding, for example "
                f"{option(encoding='cp1252')}, or save it as UTF-8."
            ) from None
        line += decoded.count("\n")
        yield decoded


def _stated_encoding(head: bytes, named: str | None) -> str | None:
    """Returns the encoding that a byte-order mark states, or else the one that the user named."""
    # With no mark, Windows means little-endian by these two names.
    named = named and re.sub(r"(?i)^utf[-_]?(16|32)$", r"utf-\1-le", named)
    return _ENCODINGS_WITH_MARK.get(json.detect_encoding(head), named)


def _refuse_binary(head: bytes, name: str, allow_zeros: bool) -> None:
    for magic, kind in _BINARY_SIGNATURES.items():
        require(
            not head.startswith(magic),
            f"{name} is {kind}, not plain text. Export or unpack its text and give that file.",
        )
    zero = head.find(b"\0", 0, 8192)
    require(
        allow_zeros or zero < 0,
        f"{name} seems to be a binary file: it has a zero byte at position {zero}.\nIf it is "
        f"UTF-16 without a byte-order mark, pass {option(encoding='utf-16-le')}.\nIf it is UTF-8 "
        f"text with a stray zero byte, pass {option(encoding='utf-8')}.",
    )
