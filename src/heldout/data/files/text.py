"""Turns a file's bytes into the text that every count, hash and result refers to.

The bytes are decompressed, decoded and normalised. Normalising strips a leading byte-order mark,
makes line ends LF, composes accents (NFC) and adds a missing final newline. The text is streamed
in chunks, so a file need not fit in memory.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from heldout.data.files.options import option
from heldout.support.errors import HeldoutError, require

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = Path("-")
CHUNK_SIZE = 1 << 20
MAX_RECORD_CHARACTERS = 1 << 28
# Real text compresses 3 to 10 times, and logs up to about 100.
MAX_EXPANSION, EXPANSION_ALWAYS_ALLOWED = 500, 1 << 28

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(  # the second starts pzstd's files
        zstd.open,
        options={zstd.DecompressionParameter.window_log_max: 31},  # as from --long=31
    ),
}
_BYTE_ORDER_MARKS = {  # UTF-32 first: its mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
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
    return normalise_chunks(_decode(_read_bytes(path), display_name(path), encoding), nfc)


def display_name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)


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


def _read_bytes(path: Path) -> Iterator[bytes]:
    with ExitStack() as stack:
        stream: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
        for magic, decompressor in _DECOMPRESSORS.items():
            if re.match(magic, stream.peek(16)):
                yield from _decompress(stack.enter_context(decompressor(stream)), path)
                return
        # read1 returns what a pipe has now, so a slow producer's lines are not held back.
        yield from iter(lambda: stream.read1(CHUNK_SIZE), b"")


def require_expansion_fits(path: Path, size: int) -> None:
    """Refuses a decompression bomb: a file whose expanded `size` is far beyond real text's."""
    if size > EXPANSION_ALWAYS_ALLOWED and path != STDIN and path.is_file():
        require(
            size <= MAX_EXPANSION * path.stat().st_size,
            f"{path} expands to over {MAX_EXPANSION} times its size, which real text does not. If "
            "it is what you meant, unpack it and give its text.",
        )


def _decompress(stream: Any, path: Path) -> Iterator[bytes]:
    size = 0
    try:
        while block := stream.read(CHUNK_SIZE):
            size += len(block)
            require_expansion_fits(path, size)
            yield block
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise HeldoutError(
            f"{display_name(path)} is a damaged or incomplete archive ({error}). Copy it again."
        ) from None


def _decode(blocks: Iterator[bytes], name: str, encoding: str | None) -> Iterator[str]:
    head = next(blocks, b"")
    encoding = _choose_encoding(head, name, encoding)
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


def _choose_encoding(head: bytes, name: str, given: str | None) -> str:
    for magic, kind in _BINARY_SIGNATURES.items():
        require(
            not head.startswith(magic),
            f"{name} is {kind}, not plain text. Export or unpack its text and give that file.",
        )
    for bom, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(bom):
            return encoding
    if given:
        try:
            "".encode(given)
        except LookupError:
            raise HeldoutError(
                f"There is no text encoding {given!r}. Try utf-8, cp1252, shift_jis or gb18030."
            ) from None
        # With no byte-order mark, Windows and Python's own decoder both mean little-endian.
        codec = codecs.lookup(given).name
        return f"{codec}-le" if codec in ("utf-16", "utf-32") else given
    zero = head.find(b"\0", 0, 8192)
    require(
        zero < 0,
        f"{name} seems to be a binary file: it has a zero byte at position {zero}.\nIf it is "
        f"UTF-16 without a byte-order mark, pass {option(encoding='utf-16-le')}.\nIf it is UTF-8 "
        f"text with a stray zero byte, pass {option(encoding='utf-8')}.",
    )
    return "utf-8"
