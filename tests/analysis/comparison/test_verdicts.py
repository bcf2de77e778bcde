"""Neither the luck of a seed, nor repeated text, nor unknown words decide a verdict."""

import csv
import dataclasses
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from support import prose

import heldout
from heldout.runs.folder import Run

DEEP = {"model.layers": 2}
SEED_LIKE = 0.42  # two runs with this noise disagree on a token as much as real seeds do


def difference(*runs):
    [found] = heldout.compare(*runs, baseline=runs[0])["differences"]
    return found


def test_one_seed_gets_a_verdict_only_beyond_the_noise_of_seeds(make_run):
    def verdict(gain, train_tokens):
        name, options = f"{gain}-{train_tokens}", {"cost": {"train_tokens": train_tokens}}
        make_run(f"{name}/a", 2.0, noise=SEED_LIKE, **options)
        make_run(f"{name}/b", 2.0 - gain, DEEP, noise=SEED_LIKE, **options)
        found = difference(f"{name}/a", f"{name}/b")
        return found["verdict"], found["significant"]

    # The text alone gives a margin of 0.011. Seeds of so short a training differ by 0.02.
    assert verdict(0.04, 100_000) == ("no clear difference", False)
    assert verdict(0.1, 100_000) == ("better (one seed)", True)
    assert verdict(0.04, 10_000_000) == ("better (one seed)", True)


def test_a_change_that_hardly_moves_any_token_can_be_equivalent_with_one_seed(make_run):
    make_run("a", 2.0, noise=0.001)
    make_run("b", 2.0, DEEP, noise=0.001)
    [found] = heldout.compare("a", "b", min_effect=0.001)["differences"]
    assert found["verdict"] == "equivalent (one seed)"


@pytest.mark.slow
def test_real_runs_that_differ_only_by_luck_seldom_get_a_verdict(train):
    short, seeds = ["budget.steps=30", "sample_tokens=0"], range(5)
    for seed in seeds:
        idle = f"trainer.gradient_clip_val={1000 + seed}"
        train(*short, f"seed={seed}", idle, f"out={seed}")
    found = [difference(str(a), str(b)) for a, b in itertools.combinations(seeds, 2)]
    assert sum(each["significant"] for each in found) <= 1
    train(*short, "budget.steps=5", "out=brief")
    assert difference("0", "brief")["verdict"] == "worse (one seed)"


def rescore(run, part, loss, **fields):
    scores = run.scores("validation")
    log_probs = np.where(part, -loss, scores.log_probs).astype(np.float32)
    run.write_scores("validation", dataclasses.replace(scores, log_probs=log_probs, **fields))


@pytest.mark.parametrize("kind", ["repeats", "unknown words"])
def test_a_gain_on_what_one_run_has_seen_or_does_not_know_counts_nowhere(
    cli, make_run, undrawn, kind
):
    part = np.arange(12_000) % 600 < 100  # a sixth
    fields = {"repeats": part}
    if kind == "unknown words":
        fields = {"is_unknown": part, "unknown_tokens": 2000, "known_nats": 20_000.0}
    for seed in range(3):
        make_run(f"s/a{seed}", 2.0, seed=seed, noise=1e-4)
        rescore(make_run(f"s/b{seed}", 2.01, DEEP, seed, noise=1e-4), part, 0.0, **fields)
    flags = ["s", "--baseline", "s/a0"]
    result = cli("compare", *flags, "--json").json()
    assert [row["loss"] for row in result["runs"]] == pytest.approx([2.0, 2.01], abs=1e-5)
    assert result["differences"][0]["verdict"] == "worse"
    assert result["left_out"] == pytest.approx(1 / 6)
    assert "16.7%" in " ".join(result["notes"])
    assert cli("compare", *flags, "--require", "better").code == 1

    assert cli("report", *flags, "--figures", "figures").code == 0
    for name in ("difference-by-character", "difference-by-position"):
        rows = list(csv.DictReader(Path(f"figures/{name}.csv").read_text().splitlines()))
        values = [float(row["difference in loss (nats per token)"]) for row in rows]
        assert values == pytest.approx([0.01] * len(rows), abs=1e-4)
        assert 9900 < sum(int(row["tokens"]) for row in rows) <= 10_000
    page = Path("report.html").read_text("utf-8")
    assert "No passage does." in page.partition("that gain most")[2].partition("that lose most")[0]


@pytest.mark.parametrize(("new_bytes", "code"), [(3000, 0), (20, 2)])
def test_too_little_new_text_gives_no_verdict(cli, make_run, new_bytes, code):
    part = np.arange(12_000) >= new_bytes
    make_run("a", 2.0)
    rescore(make_run("b", 1.0, DEEP), part, 0.0, repeats=part)
    result = cli("compare", "a", "b")
    assert (result.code, "too little text to say" in result.out) == (code, code == 0)


@pytest.mark.parametrize("share", [0.09, 0.29])
def test_repeated_records_do_not_make_a_longer_memory_look_better(train, share):
    """The letters are random, so that a longer context can help only by memorising."""
    pick = random.Random(0)
    records = ["".join(pick.choices("abcd", k=99)) for _ in range(700)]
    seen, new = records[:600], records[600:]
    held_out = pick.sample(seen[: int(100 * share)] + new[int(100 * share) :], 100)
    for name, lines in [("train.csv", seen), ("valid.csv", held_out)]:
        Path(name).write_text("\n".join(["text", *lines]))
    data = "data.path=train.csv", "data.validation=valid.csv", "sample_tokens=0"
    for order in (2, 14):
        train(*data, f"model.order={order}", f"out={order}", model="ngram")
    short, long = (Run(each).summary()["validation"]["with_repeats"] for each in ("2", "14"))
    found = difference("2", "14")
    assert found["difference"] > max(0, long["loss"] - short["loss"] + share)
    assert found["verdict"] == "worse"


def test_word_models_are_compared_on_the_words_that_they_know(train):
    Path("known.txt").write_text(prose(400))
    Path("odd.txt").write_text(prose(200, seed=1).replace("sees a", "x1 x2 x3 x4 x5 x6 x7 x8"))
    data = "data.path=known.txt", "data.validation=odd.txt", "data.score_repeats=true"
    for order in (1, 2):
        train(*data, "tokenizer=word", f"model.order={order}", f"out={order}", model="ngram")
    for row in heldout.compare("1", "2")["runs"]:
        own = Run(row["name"]).summary()["validation"]
        assert row["perplexity"] == pytest.approx(own["perplexity_known"])
        assert row["perplexity"] < own["perplexity"] / 1.2


def test_a_difference_within_rounding_is_none(cli, make_seeds):
    make_seeds("s/a", [2.0, 2.5], noise=0)
    make_seeds("s/b", [2.000002, 2.500002], {"model.layers": 2}, noise=0)
    [found] = cli("compare", "s", "--baseline", "model.layers=1", "--json").json()["differences"]
    assert (found["ci95"], found["significant"], found["seeds_needed"]) == ([0, 0], False, None)
