"""How a command line is read: what stays text, what is refused, and what --help lists."""

import inspect
import os
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import finish

import heldout

COMMANDS = "eval score study compare report mix export generate next chat".split()  # noqa: SIM905
LIMITS = {"--samples": 10**6, "--header-row": 10**6, "--batch-size": 10**7, "--tokens": 10**9}
LIMITS |= {"--seed": 2**64}


@pytest.fixture
def run(trained):
    Path("a.txt").write_text("the cat\n")
    return trained["ngram"]


def listed_flags(cli, command):
    """Return the flags that a command's help lists, each with the kind of its value."""
    result = cli(command, "--help")
    assert (result.code, result.err) == (0, "")
    return dict(re.findall(r"^. [* ]{0,3}(--[a-z-]+) ?([A-Z]*)", result.out, re.M))


def test_help_lists_every_command(cli):
    for arguments in ([], ["-h"], ["--help"]):
        result = cli(*arguments)
        assert result.code == 0
        listed = re.findall(r"^. ([a-z]+)  ", result.out, re.M)
        assert sorted(listed) == sorted(["demo", "train", "data", "try", *COMMANDS])
    assert re.fullmatch(r"heldout \d\S+\n", cli("--version").out)


def test_help_shows_only_the_form_of_a_switch_that_changes_something(cli):
    flags = listed_flags(cli, "generate")
    assert {"--no-token-healing", "--ignore-eos"} <= flags.keys()
    assert not {"--token-healing", "--no-ignore-eos"} & flags.keys()


@pytest.mark.parametrize("command", ["compare", "study"])
def test_a_function_takes_the_flags_of_its_command(cli, command):
    parameters = inspect.signature(getattr(heldout, command)).parameters.values()
    keywords = {"--" + p.name.replace("_", "-") for p in parameters if p.kind is p.KEYWORD_ONLY}
    only_for_printing = {"--json", "--csv", "--markdown", "--latex", "--require"}
    assert keywords == listed_flags(cli, command).keys() - only_for_printing


def test_files_stand_on_both_sides_of_a_flag(cli, run):
    rows = cli("score", run, "a.txt", "--per", "word", "a.txt").rows()
    assert [row["text"] for row in rows] == ["the", "cat", ""] * 2


def test_no_flag_drops_a_value_that_is_repeated_or_empty(cli):
    lists = {
        "--keep",
        "--group",
        "--stop",
        "--by",
        "--best-of",
        "--require",
        "--change",
        "--across",
        "--ladder",
        "--tune",
    }
    tried = set()
    for command in COMMANDS:
        for flag, kind in listed_flags(cli, command).items():
            if kind and flag not in tried:
                tried.add(flag)
                words = [command, "run", *["a.txt"] * (command == "score")]
                if flag not in lists:
                    assert cli(*words, flag, 1, flag, 2).refused(flag, "multiple times")
                if flag in ("--text", "--data", "--out", "--column", "--separator", "--keep"):
                    assert cli(*words, flag, "").refused(flag, "empty")
    assert tried > {"--text", "--out", "--window", "--column", "--device", "--seeds"}
    assert cli("train", "-cd", "a", "--config-dir=b").refused("--config-dir")
    assert cli("train", "init_from=").refused("init_from", "empty")
    assert cli("study", "out=", "--change", "seed=1").refused("out", "empty")


def test_a_sources_name_is_taken_or_refused_with_the_cause(cli, text_file):
    Path("l'été (1).txt").write_bytes(text_file.read_bytes())
    assert cli("data", "+data.sources.my-plays.path=l'été (1).txt").code == 0
    assert cli("data", f"+data.sources.戏剧.path={text_file}").refused("戏剧", "ASCII")


@pytest.mark.parametrize(
    "text", ["1984", "-5", "- an item", "---", '["a"]', "{}", "None", "@a.txt"]
)
def test_a_value_stays_text(cli, run, text):
    model = heldout.load(run)
    assert cli("generate", run, "--prompt", text, "--tokens", 0).out == text + "\n"
    [row] = cli("score", run, "a.txt", "--prefix", text).rows()
    assert row["nats"] == model.score("the cat", prefix=text)[0]["nats"]
    stops = ["--stop", text, "--stop", " ."]
    [sample] = cli("generate", run, *stops, "--seed", 0, "--json").rows()
    assert sample["text"] == model.generate(seed=0).partition(" .")[0] != ""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_files_name_need_not_be_utf_8(cli, run):
    name = os.fsdecode(b"caf\xe9.txt")
    Path("a.txt").rename(name)
    assert cli("eval", run, "--text", name, "--json").json()["tokens"] == 8
    assert cli("score", run, name).rows()[0]["tokens"] == 8


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("nothing", "nothing"),
        ("score run", "FILES"),
        ("score run a.txt --jso", "--jso"),
        ("score run a.txt --per page", "--per"),
        ("score run a.txt --window 1.5", "--window"),
        ("score run a.txt --window 0", "--window"),
        ("score run a.txt --json --csv", "--csv"),
        ("score run a.txt --prefix a --prefix-column b", "--prefix-column"),
        ("eval run --data ptb --text a.txt", "--text"),
        ("eval run --out --json", "--out"),
        ("generate run --samples 0", "--samples"),
        ("generate run --temperature nan", "--temperature"),
        ("generate run --top-p 2", "--top-p"),
        ("chat run --adapt", "--adapt"),
        ("compare run --csv --latex", "--latex"),
        ("mix run", "--out"),
        ("report run --out .", "--out"),
        ("study gone.yaml", "gone.yaml"),
    ],
)
def test_a_mistake_is_refused_by_name(cli, arguments, named):
    result = cli(*arguments.split())
    assert result.refused(named)
    assert result.out == ""


def test_the_parser_starts_without_pydantic():
    """If pydantic is loaded, cyclopts validates every flag with it, slowly and at great length."""
    output = finish([sys.executable, "-X", "importtime", "-m", "heldout", "score", "--help"])
    assert "cyclopts" in output
    assert "pydantic" not in output


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("CUDA out of memory"), RuntimeError("std::bad_alloc")]
)
def test_a_lack_of_memory_is_explained(cli, monkeypatch, error):
    monkeypatch.setattr("heldout.runs.loading.load_model", Mock(side_effect=error))
    assert cli("generate", "run").refused("memory")


def test_every_number_has_its_limit(cli):
    tried = set()
    for command in COMMANDS:
        for flag, kind in listed_flags(cli, command).items():
            if kind in ("INT", "FLOAT") and flag not in tried:
                tried.add(flag)
                words = [command, "run", *["a.txt"] * (command == "score")]
                assert cli(*words, flag, LIMITS.get(flag, 10**10) + 1).refused(flag)
    assert tried > LIMITS.keys()


def test_keywords_are_checked_as_flags_are(run):
    model = heldout.load(run)
    assert model.generate(seed=2**64, tokens=3)
    for call in [
        lambda: model.generate(tokens=10**9 + 1),
        lambda: model.generate(top_k=1.5),
        lambda: model.next(top=0),
        lambda: model.evaluate("a", per="word"),
        lambda: model.score_files("a.txt", colum="a"),
        lambda: heldout.load(run, start_token="last"),
        lambda: heldout.compare(run, split="train"),
        lambda: heldout.Model(torch.nn.Linear(1, 1)),
        lambda: model.evaluate(["a"]),
        lambda: model.score([1]),
        lambda: model.score(None),
        lambda: model.score(["a"], prefix=[None]),
        lambda: model.score_words(["a", "b"]),
        lambda: model.generate(None),
        lambda: model.next(None),
        lambda: model.generate(stop=5),
        lambda: heldout.load(None),
    ]:
        with pytest.raises(heldout.HeldoutError):
            call()


def test_a_studys_overrides_stand_among_its_flags(cli):
    result = cli("study", "a=1", "--change", "b=2", "c=3", "--seeds", 2, "not an override")
    assert result.refused("not an override")
    assert re.search("warning: c=3 .*--change", result.err)
