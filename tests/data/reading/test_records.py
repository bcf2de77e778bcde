from pathlib import Path

import pytest
from data.reading.table_support import RECORDS_AS_CSV, json_lines, lines, read, texts
from support import CASES, ROOT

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
    nested = json_lines([{"meta": None}, {"n": 1, "meta": {"Body": "in here"}}])
    assert read("a.jsonl", nested) == read("a.jsonl", nested, "meta.body") == lines("in here")


@pytest.mark.parametrize("column", [None, "absent"])
def test_an_error_lists_only_the_first_of_many_columns(column):
    record = {f"key {number}": "a whole sentence of words" for number in range(1000)}
    with pytest.raises(HeldoutError, match=r"'key 0', .* and more") as refusal:
        read("a.jsonl", json_lines([record]), column)
    assert len(str(refusal.value)) < 600


NGRAM_RUN = ROOT / "tests/released/v2/ngram"


def chat(*turns):
    return json_lines([{"title": "a long title of many words", "messages": turns}])


def test_turns_with_parts_are_read():
    assert texts(CASES / "chat-parts.jsonl") == lines("hello there my friend\nfine thanks")


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "user", "content": "hello", "name": "Ann"},
        {"from": "human", "value": "hello"},
        {"role": "user", "message": "hello"},
        {"role": "user", "parts": ["hello"]},
        {"role": "user", "content": None, "parts": [{"text": "hello"}]},
        {"role": "user", "content": [{"type": "text", "text": "hello"}, {"type": "image"}]},
        {"type": "user", "message": {"role": "user", "content": "hello"}},
    ],
    ids=range(7),
)
def test_each_form_of_a_turn_gives_its_line_with_no_warning(turn, cli):
    turns = [turn, {"role": "assistant", "content": None}, {"role": "tool", "content": "bye"}]
    Path("a.jsonl").write_text(chat(*turns))
    result = cli("score", NGRAM_RUN, "a.jsonl", "--per", "document")
    assert [row["text"] for row in result.rows()] == ["hello\nbye"]
    assert "left out" not in result.err


@pytest.mark.parametrize("options", [[], ["--column", "title", "--prefix-column", "messages"]])
def test_a_turn_with_an_unknown_key_is_refused_by_that_key(cli, options):
    Path("a.jsonl").write_text(chat({"role": "a", "content": "x"}, {"role": "b", "said": "lost"}))
    assert cli("score", NGRAM_RUN, "a.jsonl", *options).refused("record 1", "'said'")


@pytest.mark.parametrize("options", [[], ["--column", "title", "--prefix-column", "messages"]])
def test_what_a_chat_holds_besides_its_content_is_counted_in_a_warning(cli, options):
    turns = [
        {"role": "assistant", "tool_calls": [{"function": {"name": "weather"}}]},
        {"role": "assistant", "content": "Rain.", "reasoning": "The tool says so."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Is it cold?"}]},
    ]
    Path("a.jsonl").write_text(chat(*turns) * 2)
    result = cli("score", NGRAM_RUN, "a.jsonl", *options)
    assert len(result.rows()) == 2
    assert result.err.count("'tool_calls' (2), 'reasoning' (2), 'thinking' (2)") == 1


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.jsonl", '{"text": ["a"]}\n', None, "holds list"),
        ("a.jsonl", '{"id": "a1", "parts": ["one two three", "four"]}', None, "holds list"),
    ],
    ids=range(2),
)
def test_a_list_that_is_no_chat_is_refused(name, content, column, message):
    with pytest.raises(HeldoutError, match=message):
        read(name, content, column)


@pytest.mark.parametrize("answer", ["42", 42, 0, False, "2024-01-05"])
def test_a_turn_that_holds_only_a_number_or_date_never_vanishes(cli, answer):
    first, last = {"role": "user", "content": "First row."}, {"role": "a", "answer": answer}
    Path("a.jsonl").write_text(chat(first, last))
    assert cli("score", NGRAM_RUN, "a.jsonl").refused("'answer'")
    Path("a.jsonl").write_text(chat(first, last | {"content": None}))  # as Parquet gives it
    assert "'answer' (1)" in cli("score", NGRAM_RUN, "a.jsonl").err
