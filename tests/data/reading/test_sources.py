import gzip
import io
import json
import re
import sys
from pathlib import Path

import pytest
from data.data_support import read_splits, write_files
from data.reading.table_support import json_lines, lines
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chunked, prose

from heldout import HeldoutError
from heldout.data.reading import sources, tables, text
from heldout.data.reading.files import find_files
from heldout.data.reading.layouts import ReadOptions, TableLayout


@settings(max_examples=50)
@given(st.text("ab-\n ", min_size=1), st.lists(st.integers(0)), st.sampled_from([r"\n\n+", "^-+$"]))
def test_chunks_do_not_move_the_ends_of_units(content, cuts, pattern):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_MAX_SEPARATOR_LENGTH", 4)
        pieces = list(sources.cut(chunked(content, cuts), pattern))
    assert "".join(piece for piece, _ in pieces) == content
    ends = [sum(len(p) for p, _ in pieces[: i + 1]) for i, (_, end) in enumerate(pieces) if end]
    assert ends == sorted({m.end() for m in re.finditer(pattern, content, re.M)} | {len(content)})


def test_documents_of_wikitext_are_its_articles():
    article = " \n = Title {0} = \n \n Text . \n \n = = Part = = \n \n More . \n"
    pieces = sources.unit_chunks([article.format(1), article.format(2)], "document", None, True)
    assert list(sources.join_units(pieces)) == [article.format(1), article.format(2)]


@pytest.mark.parametrize(
    ("pattern", "written"),
    [
        *((e, e) for e in ["<|endoftext|>", "[SEP]", "[/DOC]", "[[new page]]", "--- (END) ---"]),
        *((e, e) for e in ["|||", " ||| ", "|", "***", "* * *", "...", "$$$", "^^^", "<|a b|>"]),
        ("^[SEP]$", "[SEP]"),
        (r"^***\n", "***\n"),
        ("^[IVX]+$", "XIV"),
        (r"[IVX]\.", "V."),
        ("^-+$", "----"),
        ("END|FIN", "FIN"),
        ("(END|FIN)", "FIN"),
    ],
)
def test_a_marker_stands_for_itself_and_a_pattern_stays_one(pattern, written):
    content = f"Sam <ran> (END).\n{written}\nEve and Pat.\n"
    content = content.replace(" (END)", "") if "FIN" in pattern else content
    first, _, second = content.rpartition(written)
    assert list(sources.cut([content], pattern, False)) == [(first, True), (second, True)]


def test_standard_input_is_split_like_a_file(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a\r\n" * 10)))
    assert read_splits(path="-") == {"train": "a\n" * 9, "validation": "a\n"}


def test_a_piped_table_trains_and_its_test_split_can_be_read_again(cli, monkeypatch):
    records = "".join(json.dumps({"a": "x", "b": line}) + "\n" for line in prose(50).splitlines())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(records.encode())))
    data = ["data=custom", "data.path=-", "data.column=b", "data.split=[0.8,0.1,0.1]"]
    assert (
        cli("train", "--multirun", *data, "model=ngram", "model.order=1,2", "out=sweep").code == 0
    )
    assert cli("eval", "sweep/1", "--split", "test").code == 0


@pytest.mark.parametrize("as_csv", [True, False])
def test_a_piped_table_is_scored_before_the_pipe_has_been_read_to_its_end(monkeypatch, as_csv):
    bodies = [f"line {number} of a long table" for number in range(2000)]
    content = "n;body\n" + "".join(f"1;{each}\n" for each in bodies)
    content = content if as_csv else json_lines({"n": 1, "body": each} for each in bodies)
    pipe = io.BytesIO(content.encode())
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(pipe, 100)))
    monkeypatch.setattr(text, "CHUNK_SIZE", 100)
    chunks = sources.chunks_of(sources.Files((text.STDIN,), ReadOptions(column="body")))
    first = next(chunks)
    assert pipe.tell() < len(content) / 4
    assert [first, *chunks] == lines(*bodies)


def test_layouts_say_how_each_table_was_read_and_those_that_agree_are_stored_once():
    write_files(
        {
            "d/a.jsonl": '{"body": "a"}',
            "d/b.jsonl": '{"body": "b"}',
            "d/e.jsonl": "",
            "d/n.txt": "n",
        }
    )
    Path("d/more").mkdir()
    Path("d/more/c.csv.gz").write_bytes(gzip.compress("Title\n\nn;who\n1;c\n".encode("utf-16")))
    source = sources.Files(find_files("d")).with_layouts()
    assert source.layouts == {
        "*": {"column": "body", "encoding": "utf-8"},
        "e.jsonl": {"encoding": "utf-8"},
        "more/c.csv.gz": {
            "column": "who",
            "encoding": "utf-16",
            "header_row": 3,
            "width": 2,
            "delimiter": ";",
            "space_after_delimiter": False,
            "quoted": True,
        },
    }
    assert list(sources.chunks_of(source)) == lines("a", "b", "c", "n")


def test_a_recorded_layout_is_followed_where_none_could_be_found():
    Path("a.csv").write_text("headline\nRain today|Gazette\nBridge reopens|Town News\n")
    source = sources.Files((Path("a.csv"),))
    with pytest.raises(HeldoutError, match="--delimiter"):
        source.with_layouts()
    recorded = {"a.csv": {"column": "Gazette", "delimiter": "|", "header_row": 2}}
    assert list(sources.chunks_of(source.with_layouts(recorded))) == lines("Town News")


def test_records_in_memory_give_the_text_that_a_file_of_them_gives():
    rows = [{"id": "a", "body": "cafe\u0301 au lait\r\nand tea"}, {"id": "b", "body": None}]
    source = sources.Records(lambda: rows, "the rows")
    assert list(sources.chunks_of(source)) == lines("café au lait\nand tea")
    assert source.with_layouts().layouts == {"*": {"column": "body"}}
    assert list(sources.chunks_of(source.with_layouts({"*": {"column": "id"}}))) == lines("a", "b")
    strings = sources.Records(lambda: ["one", "", None, "two\n"], "the list")
    assert list(sources.chunks_of(strings)) == lines("one", "two")


def test_a_run_rebuilds_its_test_split_by_the_layout_that_it_recorded(cli, monkeypatch, tmp_path):
    rows = (f"{number};{line}\n" for number, line in enumerate(prose(60).splitlines()))
    Path("a.csv").write_text("My export\nid;body\n" + "".join(rows), encoding="utf-16")
    data = ["data=custom", "data.path=a.csv", "data.split=[0.8,0.1,0.1]"]
    assert cli("train", *data, "model=ngram", "model.order=2", "out=run").code == 0
    record = json.loads(Path("run/meta.json").read_text())
    layout = record["tables"]["train"]["a.csv"]
    expected = {"column": "body", "delimiter": ";", "header_row": 2, "encoding": "utf-16"}
    assert {key: layout[key] for key in expected} == expected

    # With an empty cache, a detector that takes the title for the header would read other text.
    one_column = TableLayout(header_row=1, delimiter="none")
    monkeypatch.setattr(tables, "find_delimited_layout", lambda *_: one_column)
    monkeypatch.setenv("HELDOUT_CACHE", str(tmp_path / "empty cache"))
    assert read_splits(path="a.csv", split_by="contiguous")["train"].startswith("id;body\n")
    result = cli("eval", "run", "--split", "test", "--json").json()
    assert result["protocol"]["text_sha256"] == record["splits"]["test"]
