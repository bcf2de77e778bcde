import json
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import CASES

from heldout import HeldoutError
from heldout.data.files import text
from heldout.data.files.options import ReadOptions
from heldout.data.tables.formats import read_records

RECORDS = ["one, two; three\n", 'say "hi"\nagain\n', "a\u2028b\n"]
CSV = 'id,body\n1,"one, two; three"\n2,"say ""hi""\nagain"\n3,a\u2028b\n'


def texts(path, column=None, **options):
    return [e.text for e in read_records(Path(path), ReadOptions(column, **options)) if e.text]


def read(name, content, column=None, **options):
    Path(name).write_bytes(content.encode())
    return texts(name, column, **options)


def lines(*each):
    return [line + "\n" for line in each]


def json_lines(records):
    return "".join(json.dumps(each) + "\n" for each in records)


@pytest.mark.parametrize("column", [None, "body"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.tsv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", 'id;Body\n1,5;"one, two; three"\n2;"say ""hi""\nagain"\n3;a\u2028b'),
        ("a.csv", "My export\n\n" + CSV),
        ("a.csv", "My export,\n,\n" + CSV + ",\n\n4,\n"),
        ("a.csv", 'body\n"one, two; three"\n"say ""hi""\nagain"\na\u2028b\n'),
        ("a.tsv", 'id\t BODY \n1\tone, two; three\n2\t"say ""hi""\nagain"\n3\ta\u2028b\n'),
        (
            "a.jsonl",
            '{"id": 1, "body": "one, two; three"}\n\n{"Body": "say \\"hi\\"\\r\\nagain"}\n'
            '{"body": null}\n{"body": "a\u2028b"}',
        ),
    ],
    ids=range(9),
)
def test_tables_as_people_save_them(name, content, column):
    assert read(name, content, column) == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "column", "expected"),
    [
        ("a.csv", ",review\n0,first one\n1,second\n", None, ["first one", "second"]),
        ("a.csv", "id,review,note\n1,first one\n2,second\n", None, ["first one", "second"]),
        ("a.csv", "review\nGood, 5\nBad, 1\nplain\n", None, ["Good, 5", "Bad, 1", "plain"]),
        ("a.csv", "Reviews, 2024\nid,text\n1,first\n", None, ["first"]),
        ("a.csv", "My reviews\n\nreview\nfirst\nsecond\n", None, ["first", "second"]),
        ("a.csv", "Title,,\nreview,,\nfirst,,\n", "review", ["first"]),
        ("a.csv", "n,review\n1,first\n2,second\nTotal,\n", None, ["first", "second"]),
        ("a.tsv", 'id\ttext\n1\t"I went.\n2\tI slept."\n', None, ['"I went.', 'I slept."']),
    ],
    ids=range(8),
)
def test_no_record_is_taken_for_a_header_or_merged(name, content, column, expected):
    assert read(name, content, column) == [each + "\n" for each in expected]


def test_parquet():
    table = pyarrow.table({"n": [1, 2, 3, 4], "body": [*RECORDS, None]})
    parquet.write_table(table, "a.parquet")
    assert texts("a.parquet") == RECORDS


def test_quotation_marks_in_a_plain_tsv_are_text():
    assert read("a.tsv", 'n\ttext\n1\t"No," she said\n2\t"open\n') == [
        '"No," she said\n',
        '"open\n',
    ]


def test_a_cell_that_says_text_is_not_taken_for_the_header():
    assert read("a.csv", "id,body\n1,first\n2,text\n3,last\n") == ["first\n", "text\n", "last\n"]
    assert read("a.csv", "body\nfirst\ntext\nlast\n") == ["first\n", "text\n", "last\n"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", "title,body\nab,cd\n", None, r"(?s)'title', 'body'.*data.column="),
        ("a.csv", CSV, "txt", "no column 'txt'"),
        ("a.csv", "id,text\n1,a\n2,b\n3,c, d\n", None, "line 4 has 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', None, "quoting"),
        ("a.csv", "text,text\na,b\n", None, "two columns"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', None, "line 2"),
        ("a.jsonl", '{"text": ["a"]}\n', None, "holds list"),
        ("a.jsonl", '{"text": "\\ud800"}\n', None, "surrogate"),
        ("a.parquet", "PAR1 and no more", None, "not a whole Parquet"),
        ("a.tsv", "1\tfirst\n2\tsecond\n", None, "no header"),
        ("a.csv", "1,first\n2,second\n", None, "no header"),
        ("a.jsonl", '{"id": "a1", "parts": ["one two three", "four"]}', None, "holds list"),
        ("a.csv", "id,,score\n,review,\n1,good film,5\n2,bad,1\n", None, "--header-row"),
        ("a.csv", "1,first\nA2,second\n3,third\n4,fourth\n", None, "no header"),
        ("a.csv", "This is a sentence.\nSo is this one.\n", None, "no header"),
        ("a.csv", "score,review\nunrated,good\n4,bad\n", None, "more than one way"),
        ("a.csv", "names\n\nann\nbob\n", None, "more than one way"),
        ("a.csv", "a,b\n1,2\n", None, "holds no text"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}\n]', None, "line 3"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', None, "ends before its array"),
        ("a.xlsx", "not a workbook", None, "not a whole Excel"),
    ],
    ids=range(21),
)
def test_what_would_lose_text_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        (
            "type-column.csv",
            "message",
            ["Is the gate open tonight?", "A dog asleep on the stairs", "Yes, until nine."],
        ),
        ("semicolon-in-cell.csv", "review", ["Good; very", "Bad"]),
        ("text-in-cell.csv", "message", ["call me; text; whatever", "second one", "third one"]),
        ("space-after-comma.csv", "text", ["Hello there", "Bye now"]),
        ("nan.jsonl", "text", ["a good line", "another line"]),
        ("array.json", "text", ["good morrow", "fair cousin"]),
        ("messages.jsonl", "messages", ["good morrow\nand to you"]),
    ],
)
def test_files_that_guessing_gets_wrong(name, column, expected):
    assert texts(CASES / name) == texts(CASES / name, column) == lines(*expected)


def test_two_readings_are_shown_and_each_option_settles_them():
    given = (CASES / "bars-in-cells.csv").read_text()
    assert texts(CASES / "bars-in-cells.csv") == given.splitlines(keepends=True)[1:]
    path = Path("a.csv")
    path.write_text(given.replace("Town News", "Gazette", 1))
    with pytest.raises(HeldoutError) as asked:
        texts(path)
    offered = re.findall(r"--delimiter (\w+) --header-row (\d)", str(asked.value))
    assert offered == [("none", "1"), ("bar", "2")]
    whole = path.read_text().splitlines(keepends=True)[1:]
    assert texts(path, "headline") == texts(path, delimiter="none", header_row=1) == whole
    assert texts(path, "Gazette", delimiter="bar", header_row=2) == lines(*["Town News"] * 2)


def test_headers_of_two_rows_and_of_none():
    body = "1,good film,5\n2,bad,1\n"
    assert read("a.csv", "id,,score\n,review,\n" + body, "review") == lines("good film", "bad")
    assert read("a.csv", "Item,,Rating\nid,review,stars\n" + body) == lines("good film", "bad")
    assert read("a.csv", body, header_row=0) == read("a.csv", body, "2", header_row=0)
    assert read("a.csv", body, header_row=0) == lines("good film", "bad")


def test_the_text_is_found_beside_gaps_labels_and_after_many_nulls():
    assert read("a.csv", "n,ratio,body\nN/A,#DIV/0!,one\n2,0.5,two\n") == lines("one", "two")
    assert texts(CASES / "stimuli.csv")[0] == "The horse raced past the barn fell.\n"
    assert read("a.csv", "kind,body\n好,这部电影非常好看\n") == lines("这部电影非常好看")
    late = [{"id": f"a{n}", "body": None} for n in range(12_000)]
    late.append({"id": "z", "body": "at last some text"})
    assert read("a.jsonl", json_lines(late)) == lines("at last some text")


def test_nested_keys_and_chats():
    nested = json_lines([{"meta": None}, {"n": 1, "meta": {"Body": "inside"}}])
    assert read("a.jsonl", nested) == read("a.jsonl", nested, "meta.body") == lines("inside")
    turns = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "image"}]}]
    turns += [{"role": "assistant", "content": None}, {"role": "tool", "content": "b"}]
    chat = {"title": "a long title of many words", "messages": turns}
    assert read("a.jsonl", json_lines([chat])) == lines("a\nb")


@given(st.lists(st.text('a"\\]},\n é', min_size=1).filter(str.strip)), st.sampled_from([None, 1]))
def test_an_array_gives_its_records_wherever_the_chunks_end(bodies, indent):
    content = json.dumps(
        [{"n": -1.5e3, "text": each, "ok": True} for each in bodies], indent=indent
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_SIZE", 7)
        assert read("a.json", content) == [e if e.endswith("\n") else e + "\n" for e in bodies]


def test_zstd_in_several_frames_and_cut_short():
    packed = b"".join(text.zstd.compress(each) for each in (b'{"text":"a"}\n', b'{"text":"b"}\n'))
    Path("a.jsonl.zst").write_bytes(packed)
    assert texts("a.jsonl.zst") == lines("a", "b")
    Path("a.jsonl.zst").write_bytes(packed[:-3])
    with pytest.raises(HeldoutError, match="damaged or incomplete"):
        texts("a.jsonl.zst")


def test_a_workbook(monkeypatch):
    book = openpyxl.Workbook()
    for row in [["My export"], [], ["id", "Body"], *enumerate(RECORDS), [], [7, None]]:
        book.active.append(row)
    notes = book.create_sheet("Notes")
    book.save("a.xlsx")
    assert texts("a.xlsx") == texts("a.xlsx", "body") == RECORDS
    notes.append(["note"])
    notes.append(["a remark"])
    book.save("a.xlsx")
    with pytest.raises(HeldoutError, match="--sheet"):
        texts("a.xlsx")
    assert texts("a.xlsx", sheet="notes") == lines("a remark")
    monkeypatch.setattr(text, "EXPANSION_ALWAYS_ALLOWED", 0)
    with zipfile.ZipFile("a.xlsx", "a", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("padding", bytes(5_000_000))
    with pytest.raises(HeldoutError, match="expands"):
        texts("a.xlsx", sheet="notes")


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        ("My export\nid,text,2023,2024\n1,hello there,3,4\n", None, ["hello there"]),
        ("My export\nid,Tell us what you think.\n1,fine\n", None, ["fine"]),
        ("My export\n\nid,review\n1,Good, very\n2,Bad\n", None, "line 4 has 3 cells"),
        ("My export\n\n,review\n0,first\n1,second\n", None, ["first", "second"]),
        ("who,type,message\na,text,Is it open?\nb,image,A dog\n", "text", "no column 'text'"),
        (
            ",type,message\na,text,Is it open now?\nb,image,A big dog\n",
            None,
            ["Is it open now?", "A big dog"],
        ),
        ("who,quote\nAnn,Less is more\nBob,Well, no\nCy,Time flies fast\n", None, "line 3 has 3"),
        ("message\none\ncall me; text; whatever\n", None, ["one", "call me; text; whatever"]),
        ("review\nGood, five stars\nBad, 1\nMeh, 2\n", None, "more than one way"),
        (
            "review\nWell, it was good.\nNo, it was bad.\n",
            None,
            ["Well, it was good.", "No, it was bad."],
        ),
        ("who,review\nann,a b; c d\nbob,e f; g h\n", None, ["a b; c d", "e f; g h"]),
        ("Export, final\nid;price;review\n1;1,5;good\n2;2,5;bad\n", None, ["good", "bad"]),
        (",,\n,review,\n,good,\n,bad,\n", None, ["good", "bad"]),
        ("review\nfirst\n\nsecond\nthird\n", None, ["first", "second", "third"]),
        ("Review\nid,review\n1,good\n", "review", ["good"]),
        ("condition,sentence\namb,\nunamb,\n", None, "holds no text in 'sentence'"),
        ("# From the shop\nreview\nIt was very good\n", None, "more than one way"),
        ("My export\ntext\nfirst\n", None, ["first"]),
        ("type\ntext\nimage\n", None, ["text", "image"]),
        ("sep=;\nwhen;body\n5 January 2024;it was good\n", None, ["it was good"]),
        ("My export\nid,body\n1,\n2,\n3,\n4,at last\n", None, ["at last"]),
        ("Survey, March 2024\n\nid;body;n\n1;good;3,5\n2;bad;4,5\n", None, ["good", "bad"]),
        ("when,msg\nMon Apr 06 22:19:45 PDT 2009,ok thanks\n", None, ["ok thanks"]),
        ("Hello, how are you\nWell, I am fine\n", None, "no header"),
        ("text,Hi\ntext,I would not come\nimage,A dog on the stairs\n", None, "no header"),
        ("id,text\n1,a\nid,text\n1,b\n", None, ["a", "b"]),
        ("Text,text\nupper,lower\n", None, ["lower"]),
    ],
    ids=range(27),
)
def test_a_table_is_read_right_or_refused(content, column, expected):
    if isinstance(expected, str):
        with pytest.raises(HeldoutError, match=expected):
            read("a.csv", content, column)
    else:
        assert read("a.csv", content, column) == lines(*expected)


def test_with_no_header_the_commas_of_sentences_are_asked_about():
    with pytest.raises(HeldoutError, match="--delimiter none"):
        read("a.csv", "Well, yes\nNo\nOh, well, fine\n", "1", header_row=0)
