import pytest
from data.tables.table_support import RECORDS_AS_CSV, json_lines, lines, read, texts
from support import CASES

from heldout import HeldoutError


def test_the_text_is_found_beside_gaps_labels_and_after_many_nulls():
    assert read("a.csv", "n,ratio,body\nN/A,#DIV/0!,one\n2,0.5,two\n") == lines("one", "two")
    assert texts(CASES / "stimuli.csv")[0] == "The horse raced past the barn fell.\n"
    assert read("a.csv", "kind,body\n好,这部电影非常好看\n") == lines("这部电影非常好看")
    late = [{"id": f"a{n}", "body": None} for n in range(12_000)]
    late.append({"id": "z", "body": "at last some text"})
    assert read("a.jsonl", json_lines(late)) == lines("at last some text")


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.csv", "title,body\nab,cd\n", None, r"(?s)'title', 'body'.*data.column="),
        ("a.csv", RECORDS_AS_CSV, "txt", "no column 'txt'"),
        ("a.csv", "a,b\n1,2\n", None, "holds no text"),
    ],
    ids=range(3),
)
def test_a_table_with_no_clear_text_column_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)


def test_a_nested_key_is_found_or_named():
    nested = json_lines([{"meta": None}, {"n": 1, "meta": {"Body": "inside"}}])
    assert read("a.jsonl", nested) == read("a.jsonl", nested, "meta.body") == lines("inside")


@pytest.mark.parametrize("column", [None, "absent"])
def test_an_error_lists_only_the_first_of_many_columns(column):
    record = {f"key {number}": "a whole sentence of words" for number in range(1000)}
    with pytest.raises(HeldoutError, match=r"'key 0', .* and more") as refusal:
        read("a.jsonl", json_lines([record]), column)
    assert len(str(refusal.value)) < 600
