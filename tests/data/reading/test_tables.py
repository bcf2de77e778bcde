import json
import math
from pathlib import Path

import pyarrow
import pytest
from data.reading.table_support import RECORDS, RECORDS_AS_CSV, json_lines, lines, read, texts
from pyarrow import parquet
from support import CASES

from heldout import HeldoutError
from heldout.data.reading import text


@pytest.mark.parametrize("column", [None, "body"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", RECORDS_AS_CSV),
        ("a.tsv", RECORDS_AS_CSV),
        ("a.CSV", "\ufeff" + RECORDS_AS_CSV.replace("\n", "\r\n")),
        ("a.csv", 'id;Body\n1,5;"one, two; three"\n2;"say ""hi""\nagain"\n3;a\u2028b'),
        ("a.csv", "My export\n\n" + RECORDS_AS_CSV),
        ("a.csv", "My export,\n,\n" + RECORDS_AS_CSV + ",\n\n4,\n"),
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
def test_every_way_of_saving_a_table_gives_the_same_records(name, content, column):
    assert read(name, content, column) == RECORDS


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
def test_files_that_are_easy_to_misread_give_their_text(name, column, expected):
    assert texts(CASES / name) == texts(CASES / name, column) == lines(*expected)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("as_array", [True, False])
def test_json_gives_its_records_and_lines_wherever_the_chunks_end(as_array, indent, monkeypatch):
    bodies = ['a"\\]},', "é\n [", "{" * 40, "last"]
    rows = [{"n": -1.5e3, "text": each, "score": math.nan, "ok": True} for each in bodies]
    each_alone = "\n".join(json.dumps(row, indent=indent) for row in rows)
    content = json.dumps(rows, indent=indent) if as_array else each_alone
    last_line = content.count("\n", 0, content.rindex("{")) + 1
    for size in (1, 7, 1000):
        monkeypatch.setattr(text, "CHUNK_SIZE", size)
        assert read("a.json", content) == lines(*bodies)
        with pytest.raises(HeldoutError, match=f"line {last_line} "):
            read("a.json", content.replace('"last"', "last"))


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n', None, "line 2"),
        ("a.jsonl", '{"text": "\\ud800"}\n', None, "surrogate"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}\n]', None, "line 3"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', None, "ends before its array"),
    ],
    ids=range(4),
)
def test_malformed_json_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)


@pytest.mark.parametrize("column", [None, "text"])
def test_the_default_json_of_pandas_is_refused_with_the_fix(column):
    with pytest.raises(HeldoutError, match='orient="records"'):
        texts(CASES / "pandas-columns.json", column)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "table",
    [
        {
            "id": dict.fromkeys(range(1000), 1),
            "text": dict.fromkeys(range(1000), "some words here"),
        },
        {"id": {"a": 1, "b": 2}, "text": {"a": "a sentence of many words", "b": "Yes."}},
        {"a": {"id": 1, "text": "a sentence of many words"}, "b": {"id": 2, "text": "Yes."}},
        {"text": {"0": "a sentence of many words", "1": "Yes."}},
        {"0": "a sentence of many words", "1": "Yes."},
    ],
    ids=["1,000 rows", "named rows", "orient=index", "one column", "a Series"],
)
def test_any_table_in_one_object_is_refused_briefly(table, indent):
    with pytest.raises(HeldoutError, match='orient="records"') as refusal:
        read("a.json", json.dumps(table, indent=indent))
    assert len(str(refusal.value)) < 400


def test_records_with_nested_objects_are_not_taken_for_a_whole_table():
    record = {"title": {"en": "Tea", "n": 1}, "body": {"en": "The tea was hot today", "n": 2}}
    expected = lines("The tea was hot today")
    assert read("a.json", json.dumps(record), "body.en") == expected
    assert read("a.jsonl", json_lines([record, record])) == expected * 2


def test_parquet_gives_its_records():
    table = pyarrow.table({"n": [1, 2, 3, 4], "body": [*RECORDS, None]})
    parquet.write_table(table, "a.parquet")
    assert texts("a.parquet") == RECORDS


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-20],
        lambda content: content[:4] + bytes(20) + content[24:],
        lambda content: content.replace(b"again", b"\xffgain"),
        lambda content: content.replace((20_000).to_bytes(4, "little"), b"\x7f" * 4),
    ],
    ids=["truncated", "page header", "string", "date"],
)
def test_a_damaged_parquet_file_is_refused(damage):
    path = Path("a.parquet")
    days = pyarrow.array([20_000] * 3, pyarrow.date32())
    parquet.write_table(pyarrow.table({"day": days, "body": RECORDS}), path, compression="none")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(HeldoutError, match="not a whole Parquet"):
        texts(path)


def test_a_changed_letter_is_refused_where_the_file_has_checksums():
    path, table = Path("a.parquet"), pyarrow.table({"body": RECORDS})
    parquet.write_table(table, path, compression="none", write_page_checksum=True)
    path.write_bytes(path.read_bytes().replace(b"again", b"agaim"))
    with pytest.raises(HeldoutError, match="not a whole Parquet"):
        texts(path)
