"""Training on named sources: their weights, and a result for each."""

import csv
import math
import random
from pathlib import Path

import numpy as np
import pytest
from support import HELDOUT, TINY, finish, losses, metrics, prose, weight_gap

from heldout import TextDataModule, load
from heldout.runs.folder import Run
from heldout.runs.loading import load_model

SOURCES = ["+data.sources.prose.path=prose.txt", "+data.sources.digits.path=digits.txt"]
WEIGHTS = ["+data.sources.prose.weight=1", "+data.sources.digits.weight=3"]


@pytest.fixture(autouse=True)
def texts(work_in_a_temporary_folder):
    Path("prose.txt").write_text(prose(1500))
    numbers = random.Random(0)
    Path("digits.txt").write_text("".join(f"{numbers.getrandbits(30)}\n" for _ in range(100)))


@pytest.fixture
def train(cli):
    def run(*overrides, model="transformer", ok=True):
        result = cli("train", *SOURCES, *TINY[model], *overrides)
        assert result.code == 0 or not ok, result.err
        return result

    return run


def test_the_data_module_serves_the_weights():
    def share_of_digits(**weight):
        sources = {"prose": {"path": "prose.txt"}, "digits": {"path": "digits.txt", **weight}}
        data = TextDataModule({"sources": sources})
        rows = [row for batch in data.train_dataloader() for row in batch.tokens.numpy()]
        text = "".join(data.tokenizer.decode(row) for row in rows)
        return sum(map(str.isdigit, text)) / len(text)

    sizes = [Path(name).stat().st_size for name in ("digits.txt", "prose.txt")]
    by_size = sizes[0] / sum(sizes)  # and nine in ten characters of that source are digits
    assert share_of_digits() == pytest.approx(0.9 * by_size, abs=0.005)
    # The prose has no weight, so its weight is its fraction of the text.
    assert share_of_digits(weight=1) == pytest.approx(0.9 / (2 - by_size), abs=0.01)


def test_weights_are_reported_recorded_and_compared(train, cli):
    plain = train("budget.steps=60", "out=plain")
    weighted = train(*WEIGHTS, "budget.steps=60", "out=weighted")
    assert "weights" not in plain.err
    epochs = 0.75 * 60 * 6 * 16 / (0.9 * Path("digits.txt").stat().st_size)
    recorded = Run("weighted").record.training.model_dump()["sources"]
    assert recorded["digits"] == pytest.approx(
        {"share": 0.75, "tokens": 4320, "epochs": epochs}, 0.02
    )
    assert (
        f"digits   75.0% of the tokens, {recorded['digits']['epochs']:.3g} epochs" in weighted.err
    )
    assert weighted.err.count("The weights repeat the source") == 1
    assert "repeat the source digits" in weighted.err

    before, after = (Run(name).summary()["validation"] for name in ("plain", "weighted"))
    assert after["protocol"] == before["protocol"]  # the same tokenizer and validation text
    assert after["sources"]["digits"]["loss"] < before["sources"]["digits"]["loss"]
    assert after["sources"]["prose"]["loss"] > before["sources"]["prose"]["loss"]
    assert "data.sources.digits.weight=3" in cli("compare", "plain", "weighted").out


@pytest.mark.slow
@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_a_weighted_run_resumes_exactly_and_keeps_its_weights(train, signal_at, model):
    train(*WEIGHTS, "out=straight", model=model)
    with signal_at(5):
        train(*WEIGHTS, "out=stopped", model=model, ok=False)
    assert not Run("stopped").finished
    other = WEIGHTS[0], "+data.sources.digits.weight=2"
    assert train(*other, "out=stopped", "resume=true", model=model, ok=False).refused(
        "data.sources.digits.weight: 3 -> 2"
    )
    with signal_at(8):
        train(*WEIGHTS, "out=stopped", "resume=true", model=model, ok=False)
    training = Run("stopped").record.training.model_dump()
    tokens = sum(each["tokens"] for each in training["sources"].values())
    assert tokens == training["cost"]["train_tokens"] > 0
    train(*WEIGHTS, "out=stopped", "resume=true", model=model)
    assert weight_gap("straight", "stopped") == 0


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_an_ngram_counts_a_source_of_three_times_the_weight_as_if_it_were_there_thrice(
    cli, tokenizer
):
    texts = {"a": prose(200, seed=1), "b": prose(100, seed=2).replace("the", "one"), "v": prose(9)}
    for name, text in (texts | {"ab": texts["a"] + texts["b"] * 3}).items():
        Path(name).write_text(text)
    model = ["model=ngram", "model.order=3", "model.smoothing=add-k", "model.k=1e-9"]
    model += [
        f"tokenizer={tokenizer}",
        "data=custom",
        "data.validation=v",
        "data.score_repeats=true",
    ]
    assert cli("train", *model, "data.path=ab", "out=repeated").code == 0
    a, b = (len(load_model("repeated").tokenizer.encode(texts[name])) for name in "ab")
    source = "+data.sources.b={path:b,split:[1,0],weight:%r}" % (3 * b / (a + b))
    assert cli("train", *model, "data.path=a", source, "out=weighted").code == 0
    seen = texts["a"][200:2000].partition("\n")[2].rpartition("\n")[0] + "\n"
    repeated, weighted = (load(run).evaluate(seen)["loss"] for run in ("repeated", "weighted"))
    assert weighted == pytest.approx(repeated, abs=2e-3)


def test_kneser_ney_follows_the_weights_and_still_sums_to_one(train):
    weights = {"plain": [], "digits": WEIGHTS, "prose": ["+data.sources.prose.weight=50"]}
    digits = {}
    for name, overrides in weights.items():
        train(*overrides, f"out={name}", model="ngram")
        digits[name] = Run(name).summary()["validation"]["sources"]["digits"]["loss"]
    assert digits["digits"] + 0.05 < digits["plain"] < digits["prose"] - 0.05
    model = load_model("digits")
    context = np.tile(model.tokenizer.encode("the 12"), (model.tokenizer.size, 1))
    targets = np.c_[context[:, 1:], np.arange(len(context))]
    scored = np.broadcast_to(np.arange(6) == 5, context.shape)
    assert np.exp(model.log_probs(context, targets, scored)).sum() == pytest.approx(1, abs=1e-5)


def test_an_ngram_that_cannot_count_all_of_a_folder_counts_some_of_each_file(cli):
    Path("d").mkdir()
    for letter in "abcd":
        Path("d", letter).write_text("".join(f"{letter * 20} {i}\n" for i in range(1000)))
    model = ["model=ngram", "model.order=1", "model.smoothing=mle", "model.max_tokens=20000"]
    assert cli("train", *model, "data=custom", "data.path=d", "out=run").code == 0
    assert Run("run").record.cost.train_tokens == 20_000
    model = load_model("run")
    shares = model.tables[0].weights[model.tokenizer.encode("abcd")]
    assert shares == pytest.approx([0.2] * 4, abs=0.03)


ADDED = ["+data.sources.more.path=more.txt", "+data.sources.more.split=[1,0]"]


@pytest.mark.parametrize(
    "text", [["data.path=prose.txt"], ["data.path=[prose.txt,digits.txt]"], SOURCES]
)
def test_a_source_that_only_trains_leaves_the_held_out_text_as_it_is(cli, text):
    Path("more.txt").write_text(prose(3000, seed=1))
    common = ["train", "data=custom", *text, "data.split=[0.8,0.1,0.1]", *TINY["ngram"]]
    assert cli(*common, "out=without").code == cli(*common, *ADDED, "out=with").code == 0
    before, after = (Run(name).record for name in ("without", "with"))
    assert [name for name in after.splits if after.splits[name] != before.splits[name]] == ["train"]
    added = after.cost.train_tokens - before.cost.train_tokens
    assert added == Path("more.txt").stat().st_size
    assert len(cli("compare", "without", "with", "--json").json()["runs"]) == 2
    assert cli("eval", "with", "--split", "test").code == 0


def test_some_text_must_be_validated_on(cli):
    Path("more.txt").write_text(prose(30))
    assert cli("data", "data=custom", *ADDED).refused("data.validation")
    assert cli("data", "data=custom", *SOURCES, "data.split=[0.9,0,0.1]").refused("two ratios")


@pytest.mark.parametrize("tokenizer", ["char", "word"])
def test_logs_summary_and_eval_agree_on_each_source(train, cli, tokenizer):
    result = train(f"tokenizer={tokenizer}", "logger=csv", "out=run")
    summary, row = Run("run").summary()["validation"], metrics("run")[-1]
    evaluated = cli("eval", "run", "--json").json()["sources"]
    with Path("run/csv/metrics.csv").open() as file:
        logged = [each for each in csv.DictReader(file) if each["val_loss"]][-1]
    assert list(summary["sources"]) == ["digits", "prose"]
    for name, source in summary["sources"].items():
        assert f"{name} {row[f'val_loss/{name}']:.4f}" in result.err
        assert row[f"val_tokens/{name}"] == source["tokens"]
        for loss in (row[f"val_loss/{name}"], logged[f"val_loss/{name}"], evaluated[name]["loss"]):
            assert float(loss) == pytest.approx(source["loss"], abs=1e-5)
    for key in ("tokens", "bytes", "nats"):
        assert sum(each[key] for each in evaluated.values()) == pytest.approx(summary[key])
    low, high = map(math.log, summary["sources"]["prose"]["perplexity_ci95"])
    assert row["val_loss_margin/prose"] == pytest.approx((high - low) / 2)
    assert "val_loss_margin/digits" not in row  # it has too little text for an interval


def test_eval_scores_another_runs_split(train, cli):
    train("out=both", model="ngram")
    assert cli("train", "data=custom", "data.path=prose.txt", *TINY["ngram"], "out=one").code == 0
    own, sources = (cli("eval", "one", *data, "--json").json() for data in ([], ["--data", "both"]))
    prose_alone, digits = sources["sources"]["prose"], sources["sources"]["digits"]
    assert prose_alone["loss"] == pytest.approx(own["loss"], abs=0.01)  # only the start differs
    assert digits["loss"] > 5 * prose_alone["loss"]
    assert cli("eval", "one", "--data", "prose.txt").refused("prose.txt")


@pytest.mark.slow
def test_two_ranks_follow_one_process_on_each_source(train):
    train(*WEIGHTS, "out=one", model="lstm")
    ranks = ["trainer=ddp", "trainer.devices=2"]
    finish([*HELDOUT, "train", *SOURCES, *WEIGHTS, *TINY["lstm"], *ranks, "out=two"])
    np.testing.assert_allclose(losses("two"), losses("one"), atol=1e-4)
    one, two = (
        {key: value for key, value in metrics(run)[-1].items() if "/" in key}
        for run in ("one", "two")
    )
    assert len(one) == 7
    assert two == pytest.approx(one, rel=1e-4, abs=1e-5)
