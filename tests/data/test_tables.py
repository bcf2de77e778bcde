from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from heldout import HeldoutError
from heldout.data.tables import read_records

RECORDS = ["one, two; three\n", 'say "hi"\nagain\n', "a\u2028b\n"]
CSV = 'id,body\n1,"one, two; three"\n2,"say ""hi""\nagain"\n3,a\u2028b\n'


def read(name, content, column=None):
    Path(name).write_bytes(content.encode())
    return list(read_records(Path(name), column, None))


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
    assert list(read_records(Path("a.parquet"), None, None)) == RECORDS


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
        ("a.jsonl", '{"id": "a1", "messages": [{"content": "hi"}]}', None, "'id', 'messages'"),
    ],
    ids=range(12),
)
def test_what_would_lose_text_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)
