from pathlib import Path

import pytest
from data.tables.table_support import RECORDS, RECORDS_AS_CSV, lines, read, texts
from support import CASES

from heldout import HeldoutError
from heldout.data.files import text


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


def test_zstd_is_read_across_frames_and_refused_when_truncated():
    packed = b"".join(text.zstd.compress(each) for each in (b'{"text":"a"}\n', b'{"text":"b"}\n'))
    Path("a.jsonl.zst").write_bytes(packed)
    assert texts("a.jsonl.zst") == lines("a", "b")
    Path("a.jsonl.zst").write_bytes(packed[:-3])
    with pytest.raises(HeldoutError, match="damaged or incomplete"):
        texts("a.jsonl.zst")
