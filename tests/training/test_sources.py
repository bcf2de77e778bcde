"""Training on named sources: their weights, and a result for each."""

import csv
import math
import random
from pathlib import Path

import numpy as np
import pytest
from support import HELDOUT, TINY, finish, losses, metrics, prose, weight_gap

from heldout import TextDataModule
from heldout.runs.folder import Run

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


def test_an_ngram_says_that_it_ignores_the_weights(train):
    assert "ignores the sources' weights" not in train("out=plain", model="ngram").err
    assert "ignores the sources' weights" in train(*WEIGHTS, "out=weighted", model="ngram").err
    assert Run("plain").weights_sha256() == Run("weighted").weights_sha256()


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
