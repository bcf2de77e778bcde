from pathlib import Path

import pytest
from data.tables.table_support import json_lines, lines, read, texts
from support import CASES, ROOT

from heldout import HeldoutError

NGRAM_RUN = ROOT / "tests/released/v2/ngram"


def chat(*turns):
    return json_lines([{"title": "a long title of many words", "messages": turns}])


def test_turns_with_parts_are_read():
    assert texts(CASES / "chat-parts.jsonl") == lines("hello there my friend\nfine thanks")


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "user", "content": "hello", "name": "Ann", "time": "2024-01-05 10:30"},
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
