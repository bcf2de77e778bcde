"""Held-out text that a model or its ancestors were trained on does not count."""

import random
import shutil
import textwrap
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from support import TINY, metrics, own_trainer, skip_the_sample_of_mix

import heldout
from heldout.cli import main
from heldout.data import repeats
from heldout.runs import leakage
from heldout.runs.folder import Run

SKETCHES = "training_texts.safetensors"
ONE_STEP = [*TINY["lstm"], "budget.steps=1", "sample_tokens=0", "data=custom"]
NGRAM = [*TINY["ngram"], "data=custom"]


def lines(count, seed):
    """Lines of 24 bytes, of which no two texts share one."""
    pick = random.Random(seed).choices
    return "".join(
        f"{' '.join(map(''.join, (pick('abcdef', k=7) for _ in 'abc')))}\n" for _ in range(count)
    )


def splits(train, validation):
    Path("train.txt").write_text(train)
    Path("valid.txt").write_text(validation)
    return ["data.path=train.txt", "data.validation=valid.txt"]


def result(folder):
    return Run(folder).summary()["validation"]


def seen(folder, text):
    return repeats.find_repeats(text.encode(), leakage.texts_of(Run(folder))).mean()


@pytest.fixture(scope="module")
def family(tmp_path_factory, isolated_environment):
    """Three generations. Half of the last one's validation text is the first's training text."""
    folder = tmp_path_factory.mktemp("family")
    for seed, name in enumerate(["first", "second", "third", "clean"]):
        (folder / f"{name}.txt").write_text(lines(300, seed))
    (folder / "leaked.txt").write_text(lines(100, 0) + lines(100, 9))
    for name, parent, validation in [
        ("first", None, "clean"),
        ("second", "first", "clean"),
        ("third", "second", "leaked"),
    ]:
        data = [f"data.path={folder / name}.txt", f"data.validation={folder / validation}.txt"]
        start = [f"init_from={folder / parent}"] if parent else []
        assert main.run(["train", *ONE_STEP, *data, *start, f"out={folder / name}"]) == 0
    return folder


@pytest.mark.parametrize("copies", [1, 54, 572])
def test_repeated_lines_are_left_out_however_few_or_many(cli, copies):
    held_out = (lines(copies, 0) + lines(600 - copies, 1)).splitlines(keepends=True)
    order = random.Random(0).sample(range(600), 600)
    data = splits(lines(2000, 0), "".join(held_out[index] for index in order))
    printed = cli("train", *NGRAM, "model.order=12", *data, "out=run").out
    cli("train", *NGRAM, "model.order=12", *data, "data.score_repeats=true", "out=whole")
    by_line = Run("whole").scores("validation").log_probs.reshape(600, 24)
    summary = result("run")
    assert summary["loss"] == pytest.approx(-by_line[np.array(order) >= copies].mean())
    assert (summary["repeated_tokens"], summary["tokens"]) == (24 * copies, 24 * (600 - copies))
    assert summary["with_repeats"]["loss"] == result("whole")["loss"] < summary["loss"]
    assert (summary["bytes"], summary["words"]) == (summary["tokens"], 3 * (600 - copies))
    assert f"{24 * copies:,} tokens" in printed
    assert cli("eval", "run", "--json").json() == summary
    assert cli("eval", "run", "--per", "line", "--json").json()["tokens"] == summary["tokens"]


def test_a_copy_that_is_wrapped_at_another_width_gives_no_number(cli):
    text = lines(500, 0)
    data = splits(textwrap.fill(text, 60), textwrap.fill(text[:5000], 45))
    assert cli("train", *NGRAM, *data, "out=run").refused("data.score_repeats")
    assert "100.0%" in cli("data", "data=custom", *data).out
    Path("test.txt").write_text(text[:3000])
    assert (
        cli("train", *NGRAM, *splits(text, lines(50, 1)), "data.test=test.txt", "out=tested").code
        == 0
    )
    assert cli("eval", "tested", "--split", "test").refused("test text")


def test_a_source_that_is_all_repeats_has_no_result_of_its_own(cli):
    for name, text in {"a": lines(300, 0), "b": lines(300, 1), "new": lines(250, 2)}.items():
        Path(name).write_text(text)
    sources = "+data.sources={a:{path:a,validation:new},b:{path:b,validation:a}}"
    assert cli("train", *ONE_STEP, sources, "out=run").code == 0
    summary = result("run")
    assert summary["loss"] == summary["sources"]["a"]["loss"]
    assert metrics("run")[-1]["val_loss/a"] == pytest.approx(summary["loss"])
    assert (summary["sources"]["b"]["loss"], summary["sources"]["b"]["repeated_tokens"]) == (
        None,
        7200,
    )


def test_eval_scores_all_of_a_text_and_says_how_much_was_seen(cli, family, own_cache):
    leaked = family / "leaked.txt"
    summary = cli("eval", family / "second", "--text", leaked, "--json").json()
    assert (summary["tokens"], summary["seen_tokens"]) == (4800, 2400)
    assert summary["without_repeats"]["tokens"] == 2400
    assert heldout.load(family / "second").evaluate(leaked.read_text()) == summary
    assert "2,400 tokens" in cli("eval", family / "second", "--text", leaked).out


def test_a_grandparents_text_is_left_out_of_validation_and_the_result(family):
    summary, scores = result(family / "third"), Run(family / "third").scores("validation")
    assert result(family / "second")["repeated_tokens"] == 0
    assert summary["repeated_tokens"] == 2400
    assert summary["loss"] == pytest.approx(-scores.log_probs[2400:].mean())
    assert summary["with_repeats"]["loss"] == pytest.approx(-scores.log_probs.mean())
    best = min(metrics(family / "third"), key=lambda row: row["val_loss"])
    assert (best["val_tokens"], best["val_capped"]) == (2400, False)
    assert best["val_loss"] == pytest.approx(summary["loss"])


def test_another_runs_split_leaves_out_what_either_was_trained_on(cli, family):
    cli("train", *NGRAM, *splits(lines(50, 9), lines(100, 0) + lines(100, 9)), "out=owner")
    summary = cli("eval", family / "first", "--data", "owner", "--json").json()
    assert (summary["repeated_tokens"], summary["tokens"]) == (3600, 1200)


def test_a_parents_text_that_is_gone_is_found_by_its_sketch(cli, family, own_cache):
    shutil.copytree(family / "first", "parent")
    texts = [repeats.replace(each, data=None) for each in leakage.texts_of(Run("parent"))]
    leakage.write_texts(Run("parent"), texts)
    assert texts[0].path() is None
    data = splits(lines(300, 5), lines(100, 0) + lines(100, 9))
    assert cli("train", *ONE_STEP, *data, "init_from=parent", "out=child").code == 0
    assert result("child")["repeated_tokens"] == 2400


def test_a_parents_text_that_was_moved_with_it_is_searched_whole(cli, own_cache):
    Path("project").mkdir()
    Path("project/old.txt").write_text(old := lines(60_000, 0))  # too many for its sketch
    data = splits(lines(300, 1), "".join(old[n * 24 :][:24] + lines(1, n + 2) for n in range(50)))
    parent = ["data.path=project/old.txt", "data.validation=train.txt", "out=project/run"]
    assert cli("train", *ONE_STEP, *parent).code == 0
    shutil.move("project", "elsewhere")
    shutil.rmtree(own_cache)
    assert cli("train", *ONE_STEP, *data, "init_from=elsewhere/run", "out=child").code == 0
    assert Run("child").scores("validation").repeats[::24].tolist() == [True, False] * 50


def test_a_named_corpus_is_scored_whole_unless_an_ancestor_saw_its_validation_text(cli):
    assert (
        cli(
            "train", *TINY["ngram"], "data=tinyshakespeare", "data.name=python-docs", "out=named"
        ).code
        == 0
    )
    assert "repeated_tokens" not in result("named")
    corpus = heldout.TextDataModule("python-docs").corpus
    data = splits(corpus.splits["validation"].read()[:5000], lines(10, 0))
    cli("train", *NGRAM, *data, "out=parent")
    marks = leakage.with_ancestors(corpus, None, Run("parent")).repeats("validation")
    assert marks[10:5000].all()
    assert marks.mean() < 0.5


def test_a_mixtures_weights_and_result_ignore_the_repeats(cli, monkeypatch):
    skip_the_sample_of_mix(monkeypatch)
    data = splits(lines(1000, 0), lines(900, 0) + lines(100, 1))
    for order in (1, 12):
        cli("train", *NGRAM, f"model.order={order}", *data, f"out=order{order}")
    assert cli("mix", "order1", "order12", "--out", "mixed").code == 0
    summary, members = result("mixed"), Run("mixed").record.members
    assert summary["tokens"] == pytest.approx(2400, abs=3)  # a span may go on by chance
    assert [e.loss for e in members] == pytest.approx(
        [result(f"order{n}")["loss"] for n in (1, 12)]
    )
    assert summary["loss"] < min(each.loss for each in members) + 0.02
    assert cli("eval", "mixed", "--json").json()["loss"] == pytest.approx(summary["loss"])
    # The repeats alone would give the 12-gram nearly all of the weight.
    assert summary["with_repeats"]["loss"] > result("order12")["with_repeats"]["loss"] + 0.05


class Unigram(lightning.LightningModule):
    def validation_step(self, batch):
        logits = torch.arange(300.0).expand(batch.targets.numel(), -1) / 100
        self.log("loss", torch.nn.functional.cross_entropy(logits, batch.targets.flatten()))


def test_any_lightning_module_validates_without_the_repeats():
    splits(lines(300, 0), lines(200, 0) + lines(20, 1) + lines(200, 0))
    data = heldout.TextDataModule(Path("train.txt"), batch_size=2, validation="valid.txt")
    [logged] = own_trainer().validate(Unigram(), data, verbose=False)
    new = data.tokenizer.encode(lines(20, 1)).astype(int)
    assert logged["loss"] == pytest.approx(-(torch.arange(300.0) / 100).log_softmax(0)[new].mean())


def test_a_module_remembers_the_texts_of_its_earlier_fits():
    first = heldout.TextDataModule({"train": [lines(300, 0)], "validation": [lines(20, 1)]})
    network = heldout.Network(heldout.LSTM, first.tokenizer.size, width=8, hidden=8, layers=1)
    trainer = own_trainer(max_steps=1)
    trainer.fit(heldout.LanguageModule(network, first.tokenizer), first)
    trainer.save_checkpoint("last.ckpt")
    texts = {"train": [lines(300, 2)], "validation": [lines(30, 0) + lines(20, 1)]}
    module = heldout.LanguageModule.load_from_checkpoint("last.ckpt")
    second = heldout.TextDataModule(texts, module.tokenizer)
    own_trainer(heldout.RunWriter("run"), max_steps=1).fit(module, second)
    assert (result("run")["repeated_tokens"], metrics("run")[-1]["val_tokens"]) == (720, 480)
    assert seen("run", lines(100, 0)) == 1


@pytest.mark.slow
def test_a_mixture_keeps_every_members_text_when_it_is_mixed_again(cli, family, monkeypatch):
    skip_the_sample_of_mix(monkeypatch)
    data = [f"data.path={family}/third.txt", f"data.validation={family}/clean.txt"]
    assert cli("train", *ONE_STEP, *data, f"init_from={family}/first", "out=other").code == 0
    assert cli("mix", family / "first", "other", "--out", "inner").code == 0
    assert cli("mix", "inner", family / "second", "--out", "outer").code == 0
    assert [seen("outer", lines(300, seed)) for seed in range(4)] == [1, 1, 1, 0]


def test_a_member_is_checked_by_its_mixtures_sketches(family):
    shutil.copytree(family / "third", "mixture")
    for name, source in {"continued": "third", "fresh": "first"}.items():
        ignore = shutil.ignore_patterns(SKETCHES)
        shutil.copytree(family / source, f"mixture/members/{name}", ignore=ignore)
    assert [seen("mixture/members/continued", lines(300, seed)) for seed in range(3)] == [1, 1, 1]
    assert [seen("mixture/members/fresh", lines(300, seed)) for seed in range(3)] == [0, 0, 1]


def test_a_run_folder_holds_none_of_the_training_text(family):
    content = (family / "third" / SKETCHES).read_bytes()
    assert not any(word.encode() in content for word in lines(300, 2).split())


def test_the_sketches_of_many_ancestors_share_a_bounded_file(family):
    Path("text").write_text(text := "".join(f"{index:040}\n" for index in range(40_000)))
    sketch = repeats.Sketch.of(Path("text"))
    shutil.copytree(family / "first", "run")
    leakage.write_texts(
        Run("run"), [repeats.TrainingText(str(e), str(e), None, sketch) for e in range(30)]
    )
    assert Path("run", SKETCHES).stat().st_size < 2_200_000
    assert seen("run", text[:50_000]) == 1


@pytest.mark.slow
def test_resuming_keeps_the_ancestors_when_the_parent_is_gone(cli, family, signal_at):
    shutil.copytree(family / "first", "parent")
    data = [f"data.path={family}/second.txt", f"data.validation={family}/leaked.txt"]
    with signal_at(1):
        cli("train", *ONE_STEP, "budget.steps=4", *data, "init_from=parent", "out=run")
    assert not Run("run").finished
    shutil.rmtree("parent")
    assert cli("train", "out=run", "resume=true").code == 0
    assert result("run")["repeated_tokens"] == 2400


def test_a_verdict_on_stored_runs_leaves_out_their_repeats(cli):
    data = [*splits(lines(1000, 0), lines(300, 0) + lines(300, 1)), "data.score_repeats=true"]
    for name, rules in {"chosen": [], "stored": ["+data.split_version=1"]}.items():
        for order in (1, 12):
            cli("train", *NGRAM, *data, *rules, f"model.order={order}", f"out={name}/{order}")
    chosen, stored = (
        cli("compare", name, "--json").json()["runs"] for name in ("chosen", "stored")
    )
    assert (chosen[0]["name"], stored[0]["name"]) == ("chosen/12", "stored/1")
    new_half = Run("stored/1").scores("validation").log_probs[7200:]
    assert stored[0]["loss"] == pytest.approx(-new_half.mean(), abs=1e-3)


def test_scoring_each_document_alone_still_resamples_whole_documents(cli):
    Path("docs").mkdir()
    for seed in range(100):
        Path(f"docs/{seed}.txt").write_text(lines(20 + seed, seed) + "\n")
    cli("train", *NGRAM, "data.path=docs", "out=run")
    cli("eval", "run", "--per", "document", "--out", "alone")
    whole, alone = (Run(name).scores("validation") for name in ("run", "alone"))
    assert (alone.blocks()[1] + 1).tolist() == whole.blocks()[1].tolist()
