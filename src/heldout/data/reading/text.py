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
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, Literal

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


def encoding_of(head: bytes, named: str | None) -> str:
    """Returns the encoding that a byte-order mark states, or else the named one, or else UTF-8."""
    # With no mark, Windows means little-endian by these two names.
    named = re.sub(r"(?i)^utf[-_]?(16|32)$", r"utf-\1-le", named or "utf-8")
    return _ENCODINGS_WITH_MARK.get(json.detect_encoding(head), named)


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


def option(**values: object) -> str:
    """Spells reading options for a message, both as overrides of `train` and as flags of `eval`."""
    keys = " ".join(f"data.{key}={value}" for key, value in values.items())
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
    return f"{keys} ({flags} for eval and score)"


def read_span(path: Path, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Streams a file's bytes as they are, by default all of them."""
    end = path.stat().st_size if end is None else end
    with path.open("rb") as file:
        file.seek(start)
        for position in range(start, end, CHUNK_SIZE):
            yield file.read(min(CHUNK_SIZE, end - position))


def read_verbatim(path: Path, start: int = 0, end: int | None = None) -> Iterator[str]:
    """Streams a span of a UTF-8 file unchanged, for text that has been normalised already."""
    return codecs.iterdecode(read_span(path, start, end), "utf-8")


def normalise(text: str, final_newline: bool = True) -> str:
    """Returns text with LF line ends, composed accents (NFC) and no byte-order mark."""
    if not isinstance(text, str):
        raise HeldoutError(f"A text must be a string, and {text!r:.60} is not one.")
    require(
        text.isascii() or not re.search("[\ud800-\udfff]", text),
        "The text is not valid UTF-8, or holds half of a surrogate pair. Save or type it as UTF-8.",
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


@contextmanager
def reporting_damage(path: Path, kind: str) -> Iterator[None]:
    """Blames the file for any error of a decoder, each of which raises errors of many types."""
    try:
        yield
    except (HeldoutError, MemoryError):
        raise
    except Exception as error:
        problem = f"{display_name(path)} is damaged: it is not a whole {kind}"
        raise HeldoutError(f"{problem} ({str(error)[:200]}). Copy or save it again.") from None


def read_bytes(path: Path) -> Iterator[bytes]:
    """Streams a file's bytes, decompressed."""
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
        with reporting_damage(path, "file"):
            yield from iter(lambda: read(CHUNK_SIZE), b"")


def _decode(path: Path, named: str | None) -> Iterator[str]:
    name, blocks = display_name(path), read_bytes(path)
    head = next(blocks, b"")
    for signature, kind in _BINARY_SIGNATURES.items():
        require(not head.startswith(signature), f"{name} is {kind}. Export or unpack its text.")
    encoding = encoding_of(head, named)
    require(
        named or encoding != "utf-8" or b"\0" not in head[:8192],
        f"{name} seems to be a binary file, since it has a zero byte. If it is text, name its "
        f"encoding, such as {option(encoding='utf-8')} or utf-16-le.",
    )
    decoder, size = codecs.getincrementaldecoder(encoding)(), 0
    # Python's codecs ignore the mark with which a user insists on an encoding.
    is_sure = encoding.endswith("!") or codecs.lookup(encoding).name.startswith("utf")
    for block in chain([head], blocks, [b""]):
        size += len(block)
        require_expansion_fits(path, size)
        require(
            is_sure or not _is_utf_8_beyond_ascii(block),
            f"{name} is UTF-8, which {encoding} would garble. Save all of your files as UTF-8, or "
            f"make each encoding a source of its own. To insist, write '{encoding}!'.",
        )
        try:
            yield decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            raise HeldoutError(
                f"{name} is not valid {encoding}: byte 0x{error.object[error.start]:02x} at "
                f"position {size - len(error.object) + error.start}.\nSave it as UTF-8. Or, if all "
                f"of your files have one encoding, name it, as in {option(encoding='cp1252')}."
            ) from None


def _is_utf_8_beyond_ascii(block: bytes) -> bool:
    """Accented text in another encoding is hardly ever valid UTF-8 by chance."""
    try:
        return not codecs.utf_8_decode(block)[0].isascii()  # its last character may be cut off
    except UnicodeDecodeError:
        return False
