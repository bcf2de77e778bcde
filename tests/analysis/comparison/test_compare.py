"""`compare` on runs that were really trained and scored."""

import csv
import dataclasses
import io
import math
import re
import shutil
from pathlib import Path

import pytest
import tokenizers
from support import prose

from heldout.runs.folder import Run

pytestmark = pytest.mark.usefixtures("undrawn")


def loss(folder, key="loss"):
    return Run(folder).summary()["validation"][key]


def test_a_real_gain_is_found_and_a_copy_is_no_different(train, cli):
    train("model.order=2", "out=bigram", model="ngram")
    train("model.order=3", "out=trigram", model="ngram")
    shutil.copytree("trigram", "copy")
    result = cli("compare", "bigram", "trigram", "copy", "--json").json()
    assert [run["name"] for run in result["runs"]] == ["trigram", "copy", "bigram"]
    same, worse = result["differences"]
    assert (same["difference"], same["significant"]) == (0, False)
    assert (worse["a"], worse["b"], worse["verdict"]) == ("bigram", "trigram", "worse")
    assert worse["difference"] == pytest.approx(loss("bigram") - loss("trigram"))
    assert 0 < worse["ci95"][0] < worse["difference"] < worse["ci95"][1]


def test_tokenizers_meet_in_bits_per_byte_unless_one_loses_words(train, cli):
    for out, *overrides in [
        ("char",),
        ("bpe", "tokenizer=bpe"),
        ("few", "tokenizer=word", "tokenizer.vocab_size=3"),
    ]:
        train(*overrides, f"out={out}", model="ngram")
    result = cli("compare", "char", "bpe", "--json").json()
    assert result["unit"] == "bits per byte"
    difference = abs(loss("char", "bits_per_byte") - loss("bpe", "bits_per_byte"))
    assert result["differences"][0]["difference"] == pytest.approx(difference)
    assert cli("compare", "char", "few").refused("<unk>", "few")
    groups = cli("compare", ".", "--json").json()["groups"]
    assert sorted(len(each["runs"]) for each in groups) == [1, 2]


def test_saved_evaluations_compare_like_runs(cli, trained, gpt2_folder):
    Path("new.txt").write_text(prose(200, seed=3))
    Path("short.txt").write_text(prose(9, seed=3))
    for out, model, *options in [
        ("net", trained["transformer"], "--text", "new.txt"),
        ("narrow", trained["transformer"], "--text", "new.txt", "--window", 2),
        ("gpt2", f"hf:{gpt2_folder}", "--text", "new.txt"),
        ("short-1", trained["lstm"], "--text", "short.txt"),
        ("short-2", trained["ngram"], "--text", "short.txt"),
    ]:
        assert cli("eval", model, *options, "--out", out).code == 0
    result = cli("compare", "gpt2", "narrow", "net", "--json").json()
    assert [run["name"] for run in result["runs"]] == ["net", "narrow", "gpt2"]
    # GPT-2 and the net each saw all that they can, and `narrow` did not.
    assert [each["obstacle"] is None for each in result["differences"]] == [False, True]
    assert cli("report", "gpt2", "net").code == 0
    assert cli("compare", "net", trained["lstm"]).refused("different texts")
    [difference] = cli("compare", "short-1", "short-2", "--json").json()["differences"]
    assert (difference["ci95"], difference["significant"], difference["verdict"]) == (
        None,
        False,
        "too little text to say",
    )
    assert cli("eval", trained["ngram"], "--out", "net").refused("never overwritten")


def test_an_infinite_loss_ranks_last(cli, make_run):
    make_run("mle", math.inf)
    make_run("kn", 2.0, {"model.layers": 2})
    [difference] = cli("compare", "mle", "kn", "--json").json()["differences"]
    assert (difference["a"], difference["difference"], difference["verdict"]) == (
        "mle",
        None,
        "infinite loss",
    )
    assert cli("report", "mle").code == cli("report", "mle", "--baseline", "kn").code == 0


def test_names_stay_text_in_every_format(cli, trained):
    names = ["=1+1", "[red]a|<b>\x1b[2J"]
    for name, kind in zip(names, ["ngram", "lstm"], strict=True):
        shutil.copytree(trained[kind], name)
    assert "[red]a|<b>\\x1b[2J" in cli("compare", *names).out
    rows = list(csv.DictReader(io.StringIO(cli("compare", *names, "--csv").out)))
    assert {row["name"] for row in rows} == {"'=1+1", "[red]a|<b>\\x1b[2J"}
    assert r"\[red\]a\|\<b\>" in cli("compare", *names, "--markdown").out


def test_runs_with_other_windows_are_compared_on_one_that_they_share(cli, trained, mixed):
    def verdict(*runs):
        [found] = cli("compare", *runs, "--json").json()["differences"]
        return found["verdict"], found["ci95"]

    for kind in trained:
        shutil.copytree(trained[kind], kind, ignore=shutil.ignore_patterns("validation.*.*"))
    before = cli("compare", *trained, "--json").json()
    [command] = re.findall(r"`heldout (eval [^`]+)`", cli("compare", "lstm", "transformer").out)
    assert command == "eval lstm --window 16 --stride 8"
    assert verdict("lstm", "transformer") == ("not comparable", None)
    assert verdict("lstm", "ngram")[1]
    assert verdict(mixed, "transformer")[1]  # its members keep their own windows
    assert cli("eval", "lstm", "--window", 16, "--stride", 8, "--per", "line").code == 0
    assert cli("compare", *trained, "--json").json() == before
    shared, after = (
        cli(*command.split(), "--json").json(),
        cli("compare", *trained, "--json").json(),
    )
    losses = [{row["name"]: row["loss"] for row in each["runs"]} for each in (before, after)]
    assert losses[1] == losses[0] | {"lstm": shared["loss"]} != losses[0]
    assert verdict("lstm", "transformer")[1]
    assert "window 16 and stride 8" in " ".join(after["notes"])
    assert cli("report", *trained).code == 0
    alone = cli("compare", "lstm", "ngram", "--json").json()
    assert {row["name"]: row["loss"] for row in alone["runs"]}["lstm"] == losses[0]["lstm"]


def test_every_table_names_its_split_and_another_split_is_refused(cli, trained):
    for kind in ("ngram", "lstm"):
        shutil.copytree(trained[kind], kind)
        assert cli("eval", kind, "--out", f"validation/{kind}").code == 0
        assert cli("eval", kind, "--split", "test", "--out", f"test/{kind}").code == 0
    for command in ("compare", "report"):
        assert cli(command, "validation", "--split", "test").refused("--split test")
        assert cli(command, "test", "--split", "validation").refused("--split validation")
    for split in ("validation", "test"):
        assert cli("compare", split, "--split", split, "--json").json()["split"] == split
        rows = csv.DictReader(io.StringIO(cli("compare", split, "--csv").out))
        assert {row["split"] for row in rows} == {split}
        assert f"the {split} split of prose.txt" in cli("compare", split).out
        assert f"the {split} split of prose.txt" in cli("compare", split, "--markdown").out
    assert cli("report", "test").code == 0
    assert "Comparison on the test split" in Path("report.html").read_text("utf-8")

    Path("test.txt").write_bytes(Run("ngram").scores("test").text)
    assert cli("eval", "ngram", "--text", "test.txt", "--out", "file").code == 0
    assert cli("compare", "file", "lstm", "--split", "test", "--json").json()["split"] == "test"
    assert cli("report", "file", "--split", "test").refused("file", "--split")


@pytest.mark.parametrize("has_rules_hash", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_one_vocabulary_with_other_merges_is_another_tokenizer(train, cli, has_rules_hash):
    vocabulary = {piece: index for index, piece in enumerate([*sorted(set(prose(99))), "th", "ox"])}
    for name, merge in [("th", ("t", "h")), ("ox", ("o", "x"))]:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [merge]))
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.save(f"{name}.json")
        train("tokenizer=pretrained", f"tokenizer.name={name}.json", f"out={name}", model="ngram")
        if not has_rules_hash:
            scores = Run(name).scores("validation")
            protocol = dataclasses.replace(scores.protocol, tokenizer_rules_sha256=None)
            Run(name).write_scores("validation", dataclasses.replace(scores, protocol=protocol))
    result = cli("compare", "th", "ox", "--json").json()
    assert result["unit"] == "bits per byte"
    for row in result["runs"]:
        assert row["value"] == pytest.approx(loss(row["name"], "bits_per_byte"))
    assert cli("mix", "th", "ox", "--out", "both").refused("different tokenizers")


def test_a_note_names_the_automatic_choices_that_differ(cli, trained):
    def note(**chosen):
        for name, values in chosen.items():
            with Run(name).updating() as record:
                record.chosen = values
        notes = cli("compare", "lstm", "transformer", "ngram", "--json").json()["notes"]
        return "".join(each for each in notes if "heldout chose" in each)

    for kind in trained:
        shutil.copytree(trained[kind], kind)
    Run("lstm").write_config(Run("lstm").config() | {"batch_size": 7})
    assert note(lstm={}, transformer={}) == ""  # the user typed both
    assert note(lstm={"model.width": 16}) == ""  # equal for the nets, and nothing to an n-gram
    found = note(lstm={"batch_size": 7, "model.hidden": 24, "model.width": 16})
    assert re.search(r"batch_size \((6, 7|7, 6)\), model.hidden \((24, not set|not set, 24)", found)
    assert "width" not in found
