import json

import pytest
from data.tables.table_support import json_lines, lines, read, texts
from hypothesis import given
from hypothesis import strategies as st
from support import CASES

from heldout import HeldoutError
from heldout.data.files import text


@given(st.lists(st.text('a"\\]},\n é', min_size=1).filter(str.strip)), st.sampled_from([None, 1]))
def test_an_array_gives_its_records_wherever_the_chunks_end(bodies, indent):
    content = json.dumps(
        [{"n": -1.5e3, "text": each, "ok": True} for each in bodies], indent=indent
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "CHUNK_SIZE", 7)
        assert read("a.json", content) == [e if e.endswith("\n") else e + "\n" for e in bodies]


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
    assert read("a.json", json.dumps({"body": record["body"]})) == expected
    assert read("a.jsonl", json_lines([record, record])) == expected * 2
