import csv
import dataclasses
import io
import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CASES, ROOT, prose

import heldout
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.scoring.items import ScoredTexts
from heldout.support.files import to_json_lines


@pytest.fixture
def score(cli, trained):
    return lambda *arguments: cli("score", trained["ngram"], *arguments)


def column(rows, key):
    return [row[key] for row in rows]


def test_rows_have_the_numbers_of_their_records(score):
    assert column(score(CASES / "ids.jsonl", "--per", "document").rows(), "document") == [1, 4, 6]
    assert column(score(CASES / "stimuli.csv").rows(), "line") == [1, 2, 4]
    assert column(score(CASES / "ids.jsonl").rows(), "document") == [1, 4, 4, 4, 6]
    rows = score(CASES / "ids.jsonl", "--per", "document", "--keep", "id").rows()
    assert column(rows, "id") == list("abcdef")
    assert [row["nats"] is None for row in rows] == [False, True, True, False, True, False]
    assert len({tuple(row) for row in rows}) == 1


def test_kept_columns_come_through_unchanged_and_overwrite_nothing(score, trained):
    record = {"id": "e\u0301", "n": 2**70, "tokens": [1], "input_tokens": 2, "text": "a\r\n"}
    Path("a.jsonl").write_text(json.dumps(record, ensure_ascii=False), "utf-8")
    [row] = score("a.jsonl", "--keep", "all").rows()
    names = ["id", "n", "input_tokens", "input_input_tokens", "input_text", "text", "tokens"]
    assert [row[name] for name in names] == [*record.values(), "a", 2]
    assert list(heldout.load(trained["ngram"]).score_files("a.jsonl", keep="all")) == [row]
    assert score("a.jsonl", "--keep", "id,nope").refused("no column 'nope'")
    assert score(CASES / "gibberish.txt", "--keep", "id").refused("plain text")


def test_equal_documents_score_alike(score):
    Path("a.txt").write_text("\n\n\nthe cat<|end|>\nthe cat\n \n<|end|>the cat")
    for arguments in ([CASES / "same-three.txt"], ["a.txt", "--separator", "<|end|>"]):
        rows = score(*arguments, "--per", "document").rows()
        assert column(rows, "document") == [1, 2, 3]
        assert len({(row["text"], row["nats"]) for row in rows}) == 1


@pytest.mark.parametrize("marker", ["\n<|endoftext|>\n", "<|endoftext|>", " <|endoftext|>\n\n"])
def test_an_end_of_text_marker_ends_documents_in_place_of_blank_lines(score, cli, trained, marker):
    stories = ["One.\n\nMore.", "Two.", "Three.", "Four.", "Five."]
    Path("a.txt").write_text(marker.join(stories))
    rows = score("a.txt", "--per", "document").rows()
    assert [row["text"].strip() for row in rows] == stories
    pooled = cli("eval", trained["ngram"], "--text", "a.txt", "--per", "document", "--json").json()
    assert pooled["tokens"] == sum(column(rows, "tokens"))
    Path("a.txt").write_text("GPT-2 has `<|endoftext|>`.\n\nThe <|endoftext|> token ends a text.")
    assert len(score("a.txt", "--per", "document").rows()) == 2


def test_a_separator_in_brackets_is_a_marker(score):
    rows = score(CASES / "separator.txt", "--per", "document", "--separator", "[SEP]").rows()
    assert column(rows, "text") == ["Sam ran home.", "Eve and Pat stayed."]


def test_an_empty_document_keeps_its_number_and_the_last_loses_its_separator(score):
    Path("a.txt").write_text("a\n---\n---\na\n---\n")
    rows = score("a.txt", "--per", "document", "--separator", "^---\n").rows()
    assert [(row["document"], row["text"]) for row in rows] == [(1, "a"), (3, "a")]


def test_shards_of_several_files_are_the_whole(score):
    Path("a.txt").write_text(prose(20))
    files = ["a.txt", CASES / "stimuli.csv"]
    whole = score(*files).rows()
    assert whole == score(files[0]).rows() + score(files[1]).rows()
    assert column(whole, "file") == ["a.txt"] * 24 + [str(files[1])] * 3
    parts = [score(*files, "--shard", f"{index}/3").rows() for index in (1, 2, 3)]
    assert all(parts)
    assert sorted((row for part in parts for row in part), key=whole.index) == whole
    assert score("a.txt", "--shard", "0/3").refused("from 1")


def test_a_csv_holds_the_same_rows_and_no_formula(score):
    texts = ["=1+1", "-a;=2", "@b", 'plain, "quoted"']
    records = [{"text": each, "=id": "-7"} for each in texts] + [{"late": {"a": 1}}]
    Path("a.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    table = list(csv.DictReader(io.StringIO(score("a.jsonl", "--keep", "all", "--csv").out)))
    assert column(table, "text") == ["'=1+1", "'-a;=2", "'@b", texts[3], ""]
    assert (table[0]["'=id"], table[4]["late"]) == ("-7", '{"a": 1}')
    [row, *_] = score("a.jsonl").rows()
    assert float(table[0]["bits"]) == row["bits"] == pytest.approx(row["nats"] * 1.442695)
    assert row["bits_per_byte"] == pytest.approx(row["bits"] / 5)


def test_a_bad_record_names_its_line_after_the_rows_before_it(score):
    Path("a.jsonl").write_text('{"text": "a"}\n\n{"text": "b"}\n{"text": \n{"text": "c"}\n')
    result = score("a.jsonl")
    assert result.refused("a.jsonl", "line 4")
    assert [json.loads(line)["text"] for line in result.out.splitlines()] == ["a", "b"]


def test_rows_keep_their_order_when_many_groups_are_scored_at_once(score, monkeypatch):
    lines = prose(30).splitlines()
    Path("a.jsonl").write_text("".join(json.dumps({"text": each}) + "\n" for each in lines))
    expected = score("a.jsonl").out
    monkeypatch.setattr("heldout.analysis.rows._NGRAM_GROUP_CHARACTERS", 100)
    assert score("a.jsonl").out == expected
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() + "{\n")
    result = score("a.jsonl")
    assert (result.code, result.out) == (2, expected)


def test_a_piped_table(score, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"id,b\n7,x"))))
    [row] = score("-", "--column", "b", "--keep", "id").rows()
    assert (row["id"], row["text"]) == ("7", "x")


@pytest.mark.parametrize("per", ["line", "document"])
def test_eval_pools_the_rows_of_score(cli, trained, per):
    Path("a.txt").write_text(prose(30, seed=1))
    for kind in ("lstm", "ngram"):
        rows = cli("score", trained[kind], "a.txt", "--per", per).rows()
        options = ["--text", "a.txt", "--per", per, "--json", "--out", f"scores/{kind}"]
        pooled = cli("eval", trained[kind], *options).json()
        assert pooled["tokens"] == sum(column(rows, "tokens"))
        assert pooled["nats"] == pytest.approx(sum(column(rows, "nats")))
        assert pooled["protocol"]["per"] == per
    assert heldout.load(trained["ngram"]).evaluate(prose(30, seed=1), per=per) == pooled
    assert len(cli("compare", "scores", "--json").json()["runs"]) == 2


def test_a_mixtures_validation_lines_get_the_other_halfs_weights(mixed):
    model, text = load_model(mixed), Run(mixed).scores("validation").text.decode()
    pooled, halves = heldout.Model(model).evaluate(text, per="line"), []
    assert pooled["protocol"]["mixing"] == "cross-fitted"
    for gate in (model.gates.second, model.gates.first):
        model.gates = dataclasses.replace(model.gates, whole=gate)
        lines = text.splitlines(keepends=True)
        halves.append(ScoredTexts(model, lines, [""] * len(lines)).log_probs.values.tolist())
    [cut] = model.gates.cuts  # the middle of the tokens that are no repeats
    assert cut == pytest.approx(len(text) / 2, rel=0.05)
    middle = len(text[:cut].rstrip())
    middle += len(text[middle:]) - len(text[middle:].lstrip())
    expected = -sum(halves[0][:middle] + halves[1][middle:])
    assert pooled["nats"] == pytest.approx(expected, rel=1e-7) != -sum(halves[0])


def test_the_recipe_keeps_the_good_documents(cli, text_file):
    shutil.copy(text_file, "good.txt")
    draws = [prose(2, seed) if seed % 2 else f"zxqv kkjw {seed} qpzm" for seed in range(10)]
    records = [json.dumps({"id": n, "text": each}) + "\n" for n, each in enumerate(draws)]
    Path("corpus.jsonl").write_text("".join(records) + '{"id": 10, "text": null}\n')
    guide = (ROOT / "docs/scoring.md").read_text("utf-8").split("## Filtering a corpus")[1]
    for line in re.search(r"```sh\n(.*?)```", guide, re.S)[1].splitlines():
        command, _, target = line.partition(" > ")
        result = cli(*command.split()[1:])
        assert result.code == 0, result.err
        Path(target or "log").write_text(result.out)
    exec(re.search(r"```python\n(.*?)```", guide, re.S)[1], {})
    assert Path("kept.jsonl").read_text() == "".join(records[1::2])


@given(st.lists(st.text('\\xUu"é\x85\u2028😀\n\0')))
def test_rows_are_ascii_json_whatever_their_text(texts):
    lines = to_json_lines({"text": each, "nats": math.inf} for each in texts)
    assert lines.isascii()
    assert list(map(json.loads, lines.splitlines())) == [{"text": e, "nats": None} for e in texts]


def test_piped_records_with_no_column_are_refused(cli, trained, monkeypatch):
    run = trained["ngram"]
    commands = (
        ["score", run, "-"],
        ["eval", run, "--text", "-"],
        ["data", "data=custom", "data.path=-"],
    )
    for command in commands:
        piped = io.BufferedReader(io.BytesIO(b'{"text": "a"}\n'))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
        assert cli(*command).refused("--column")
