import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import TINY_MIXTURE, prose, snapshot, tokenizer_for

import heldout
from heldout.runs import training_counts


@pytest.mark.parametrize("kind", ["transformer", "lstm", "ngram"])
def test_adapting_learns_a_new_text_and_leaves_the_run_alone(cli, trained, kind):
    shutil.copytree(trained[kind], "run")
    Path("new.txt").write_text("so the sea rose, and she sailed on it\n" * 60)
    before = snapshot("run")
    static = cli("eval", "run", "--text", "new.txt", "--json", "--out", "static").json()
    adapted = cli(
        "eval", "run", "--text", "new.txt", "--json", "--out", "adapted", "--adapt"
    ).json()
    assert adapted["loss"] < static["loss"] / 3
    assert "adapt" not in static["protocol"]
    assert adapted["protocol"]["adapt"].startswith("context mixing" if kind == "lstm" else "counts")
    Path("short.txt").write_text("so the sea rose\n" * 2)
    first, second = cli("score", "run", "short.txt", "--adapt").rows()
    assert second["nats"] == pytest.approx(first["nats"], abs=1e-4)
    by_python = heldout.load("run").adapting().evaluate("so the sea rose\n")
    assert by_python["nats"] == pytest.approx(first["nats"], abs=1e-4)
    assert by_python["protocol"]["adapt"] == adapted["protocol"]["adapt"]
    if kind == "ngram":  # the nets take seconds for a whole split
        assert cli("eval", "run", "--split", "test", "--adapt").code == 0
    assert snapshot("run") == before

    comparison = cli("compare", "static", "adapted", "--json").json()
    assert [row["settings"] for row in comparison["runs"]] == [{"adapt": True}, {}]
    assert comparison["differences"][0]["verdict"] == "not comparable"


def test_a_short_prompt_is_continued_as_the_saved_model_does(cli, trained):
    job = ["generate", trained["transformer"], "--prompt", "the cat", "--seed", "0", "--tokens", 20]
    adapted = cli(*job, "--adapt")
    assert adapted.out == cli(*job).out
    assert "too short to adapt to" in adapted.err


@pytest.mark.parametrize("kind", ["transformer", "ngram", "mixture"])
def test_a_completion_learns_from_a_long_prompt(cli, trained, mixed, kind):
    run, line = (trained | {"mixture": mixed})[kind], "so hot is the ash in this tin\n"
    prompt = line * 12 + "so hot is"
    job = ["generate", run, "--prompt", prompt, "--temperature", "0", "--tokens", "21", "--json"]
    assert cli(*job).rows()[0]["text"] != line[9:]
    assert [row["text"] for row in cli(*job, "--adapt", "--samples", "2").rows()] == [line[9:]] * 2

    result = cli("next", run, "--prompt", prompt + " the a", "--adapt", "--top", "999", "--json")
    tokens = result.json()["tokens"]
    assert (tokens[0]["text"], tokens[0]["probability"] > 0.8) == ("s", True)
    assert sum(each["probability"] for each in tokens) == pytest.approx(1, abs=1e-4)
    if kind == "ngram":
        assert heldout.load(run).adapting().next(prompt + " the a", top=999) == result.json()


def test_a_pretrained_model_heals_the_end_of_a_prompt_that_it_adapts_to(cli, gpt2_folder):
    prompt = "the old cat sleeps there\n" * 30 + "the old ca"
    flags = ["--adapt", "--tokens", "12", "--temperature", "0", "--json"]
    result = cli("generate", f"hf:{gpt2_folder}", "--prompt", prompt, *flags)
    assert result.rows()[0]["text"].startswith("t sleeps")
    assert "too short" not in result.err


@pytest.mark.slow
def test_a_mixtures_counts_are_made_outside_the_run_while_its_text_can_be_found(cli, own_cache):
    for name, seed in ("a", 0), ("b", 1):
        Path(f"{name}.txt").write_text(prose(40, seed))
    Path("new.txt").write_text(prose(6, seed=2))
    job = ["train", "data=custom", "data.path=[a.txt,b.txt]", *TINY_MIXTURE[:-1]]
    job += ["model.nets=[lstm]", "trainer.max_steps=1"]

    def adapt(run):
        result = cli("eval", run, "--text", "new.txt", "--adapt", "--json")
        assert ("without the counts" in result.err) == ("without the training text" in result.out)
        return result.json()["protocol"]["adapt"], result.json()["loss"]

    assert cli(*job, "out=auto").code == 0
    assert cli(*job, "context_mixing=false", "out=other").code == 0
    assert cli(*job, "tokenizer=word", "context_mixing=true").refused("needs tokenizer=char")
    assert cli(*job[:3], "model=ngram", "model.order=2", "out=ngram").code == 0
    assert cli("mix", "ngram", "auto", "--out", "mixed").code == 0
    before, (methods, loss) = snapshot("auto"), adapt("other")
    shutil.rmtree(own_cache)  # so that the text is read from its files
    counted = adapt("auto")
    assert (counted[0], counted[1] < loss) == (f"context mixing, {methods}", True)
    assert adapt("mixed")[0] == counted[0]
    assert snapshot("auto") == before
    assert not list(Path().glob("*/context_model.safetensors"))
    assert cli("train", "out=other", "resume=true", "context_mixing=true").code == 0

    assert cli("export", "auto", "--format", "heldout", "--out", "export").code == 0
    assert adapt("export") == (f"{methods}, without the training text", loss)
    Path("a.txt").write_text(prose(40, seed=3))
    shutil.rmtree(own_cache)
    assert adapt("auto") == (f"{methods}, without the training text", loss)
    assert adapt("other") == counted  # it holds its own


def test_the_counts_cover_the_end_of_each_source_in_proportion_to_a_budget():
    tokenizer, splits = tokenizer_for("ab"), {"train": SimpleNamespace(sha256="")}
    sources = {"a": (0, 3_000_000), "b": (3_000_000, 4_000_000)}
    corpus = SimpleNamespace(
        tokenizer=tokenizer, train=range(4_000_000), splits=splits, train_sources=sources
    )
    config = {"context_mixing": "auto", "budget": {"minutes": 1}}
    assert training_counts.plan(config | {"model": {"_target_": "a.LSTM"}}, corpus) is None
    planned = training_counts.plan(config | {"model": {"_target_": "a.MixtureModel"}}, corpus)
    assert planned.spans == [[2_625_000, 3_000_000], [3_875_000, 4_000_000]]


def test_damaged_counts_matter_only_for_adapting(cli, trained):
    shutil.copytree(trained["lstm"], "run")
    Path("a.txt").write_text("the cat\n")
    counts = Path("run/context_model.safetensors")
    counts.write_bytes(counts.read_bytes()[:-8])
    assert cli("score", "run", "a.txt", "--adapt").refused("context_model.safetensors")
    assert cli("score", "run", "a.txt").code == 0
