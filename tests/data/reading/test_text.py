import bz2
import gzip
import lzma
import sys
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chunked

from heldout import HeldoutError
from heldout.data.reading import text
from heldout.data.reading.layouts import ReadOptions

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CLEAN = "Café naïve 한국어\n\nsecond\u2028line\x0c 😀\n"


def read(content, encoding=None, name="file"):
    Path(name).write_bytes(content)
    return "".join(text.read_chunks(Path(name), encoding))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN[:-1].encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
        gzip.compress(CLEAN.encode("utf-16")),
        bz2.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
        zstd.compress(CLEAN[:5].encode()) + zstd.compress(CLEAN[5:].encode()),
    ],
    ids=range(13),
)
def test_every_way_of_saving_gives_the_same_text(content, monkeypatch):
    assert read(content) == CLEAN
    monkeypatch.setattr(text, "CHUNK_SIZE", 5)
    assert read(content) == CLEAN


@given(st.text("ae\r\n \ufeff\u0301\u0323\u1100\u1161\u11a8\u09c7\u09be"), st.lists(st.integers(0)))
def test_chunks_do_not_change_the_normalised_text(content, cuts):
    assert "".join(text.normalise_chunks(chunked(content, cuts))) == text.normalise(content)


def test_only_a_line_feed_ends_a_line():
    lines = [line for batch in text.line_batches(chunked(CLEAN, [3, 20])) for line in batch]
    assert lines == ["Café naïve 한국어\n", "\n", "second\u2028line\x0c 😀\n"]


def test_another_encoding_is_refused_at_its_byte_or_read_when_named(monkeypatch):
    monkeypatch.setattr(text, "CHUNK_SIZE", 4)
    content = "hello, café\n".encode("cp1252")
    with pytest.raises(HeldoutError, match=r"(?s)0xe9 at position 10\..*data.encoding="):
        read(content)
    assert read(content, "cp1252") == "hello, café\n"
    for named in ("cp1252", "latin-1", "cp1251"):  # they would garble it without an error
        with pytest.raises(HeldoutError, match="is UTF-8"):
            read("plain, a café\n".encode(), named)
    assert read(b"plain\n", "cp1252") == "plain\n"
    assert read("café\n".encode(), "cp1252!") == "cafÃ©\n"
    with pytest.raises(HeldoutError, match="no text encoding"):
        ReadOptions(encoding="klingon")


def test_a_byte_order_mark_outranks_the_encoding_named_for_a_whole_folder():
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        assert read(CLEAN.encode(marked), "cp1252") == CLEAN
    assert read(CLEAN.encode("utf-16-le"), "UTF-16") == CLEAN


def test_a_file_that_was_unpacked_and_kept_its_name_is_read():
    assert read(CLEAN.encode(), name="book.txt.gz") == CLEAN


def test_the_skippable_frame_that_pzstd_writes_first_is_skipped():
    frame = b"\x50\x2a\x4d\x18\x04\0\0\0size"
    assert read(frame + zstd.compress(CLEAN.encode()), name="book.txt.zst") == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%PDF-1.7 words", "a PDF"),
        (b"PK\x03\x04", "Word"),
        (b"ab\0\1", "binary"),
        ("hi".encode("utf-16-le"), "utf-16-le"),
        (gzip.compress(b"some text" * 50)[:-12], "damaged"),
        (zstd.compress(b"some text" * 50)[:-3], "damaged"),
        (lzma.compress(b"some text" * 50)[:30] + bytes(50), "damaged"),
        (b"cut in a character \xc3", "position 19"),
    ],
    ids=range(8),
)
def test_what_is_not_text_is_refused_by_name(content, message):
    with pytest.raises(HeldoutError, match=message):
        read(content)


def test_a_stray_zero_byte_is_refused_with_an_option_that_reads_it():
    with pytest.raises(HeldoutError, match="--encoding utf-8"):
        read(b"one\0 two\n")
    assert read(b"one\0 two\n", "utf-8") == "one\0 two\n"


def test_a_decompression_bomb_and_an_endless_line_are_refused(monkeypatch):
    monkeypatch.setattr(text, "EXPANSION_ALWAYS_ALLOWED", 1000)
    with pytest.raises(HeldoutError, match="expands"):
        read(bz2.compress(b"a" * 1_000_000))
    monkeypatch.setattr(text, "MAX_RECORD_CHARACTERS", 10)
    with pytest.raises(HeldoutError, match="longer than the limit"):
        list(text.line_batches(["a" * 6, "a" * 6]))
