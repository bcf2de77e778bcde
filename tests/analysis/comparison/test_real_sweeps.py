"""`compare` on sweeps and studies that were really trained."""

from pathlib import Path

import pytest
from support import TINY, TINY_MIXTURE, prose

from heldout.runs.folder import Run

pytestmark = pytest.mark.slow
SHORT = "budget.steps=3", "sample_tokens=0"
MLP = """
from torch import nn

class Linear(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
"""


def loss(folder):
    return Run(folder).summary()["validation"]["loss"]


def test_an_added_part_is_tuned_and_compared_on_each_of_two_texts(cli, train, monkeypatch):
    Path("plain_mlp.py").write_text(MLP)
    monkeypatch.syspath_prepend(".")
    for seed, name in enumerate(["a.txt", "b.txt"]):
        Path(name).write_text(prose(300, seed))
    sweep = "--multirun", *SHORT, "data.path=a.txt,b.txt", "lr_scale=0.1,1"
    train(*sweep, "out=stock")
    train(*sweep, "+model.mlp._target_=plain_mlp.Linear", "out=own")
    expected = [
        min(loss(f"own/{job}") for job in jobs) - min(loss(f"stock/{job}") for job in jobs)
        for jobs in [(0, 1), (2, 3)]
    ]
    for baseline in ("stock", "stock/0", "model.mlp._target_=null"):
        flags = "--baseline", baseline, "--best-of", "lr_scale", "--json"
        groups = cli("compare", "stock", "own", *flags).json()["groups"]
        assert [Path(each["by"]["data.path"]).name for each in groups] == ["a.txt", "b.txt"]
        assert [each["differences"][0]["difference"] for each in groups] == pytest.approx(expected)
        assert all("The best lr_scale was the" in " ".join(each["notes"]) for each in groups)


def test_a_baseline_without_the_key_of_by_stands_in_every_comparison(cli, train):
    train("--multirun", *SHORT, "model.heads=1,2", "out=nets")
    train("out=ngram", model="ngram")
    flags = "--baseline", "model=ngram", "--by", "model.heads", "--json"
    groups = cli("compare", "nets", "ngram", *flags).json()["groups"]
    found = [(each["by"], each["differences"][0]["a"], each["baseline"]) for each in groups]
    assert found == [
        ({"model.heads": 1}, "nets/0", "ngram"),
        ({"model.heads": 2}, "nets/1", "ngram"),
    ]


def test_a_study_brings_its_own_baseline_to_require(cli, text_file):
    data = "data=custom", f"data.path={text_file}", *TINY["ngram"]
    assert cli("study", *data, "--change", "model.order=2", "out=study").code == 0
    assert cli("compare", "study", "--require", "worse").code == 0
    failed = cli("compare", "study", "--require", "better")
    assert (failed.code, "model.order=2: worse" in failed.err) == (1, True)


def test_a_mixture_shows_the_values_that_its_nets_used(cli, train):
    Path("short.txt").write_text(prose(150))
    data = "data=custom", "data.path=short.txt"
    net = "+model.net={width:12,context:16,layers:1,ngram_rows:16,word_rows:16}"
    mixture = "model=mixture", "trainer.accelerator=cpu", "sample_tokens=0", "budget.epochs=8", net
    assert cli("train", *data, *mixture, "model.nets=[transformer]", "out=mixture").code == 0
    train(*data, *SHORT, "batch_size=3", "optimizer.weight_decay=0.001", "out=net")
    [member] = Path("mixture/members").glob("*transformer")
    used = Run(member).config()
    rows = {row["name"]: row for row in cli("compare", "mixture", "net", "--json").json()["runs"]}
    shown = rows["mixture"]["settings"]
    assert shown["batch_size"] == used["batch_size"] != "auto"
    assert shown["optimizer.weight_decay"] == used["optimizer"]["weight_decay"] != 0.05


def test_a_failed_seed_of_a_mixture_bars_its_verdict(cli, train, text_file, signal_at):
    job = "train", "data=custom", f"data.path={text_file}", *TINY_MIXTURE, "budget.steps=3"
    assert cli(*job, "seed=0", "out=s/0").code == 0
    with signal_at(1, None), pytest.raises(ZeroDivisionError):
        cli(*job, "seed=1", "out=s/1")
    train("out=s/ngram", model="ngram")
    [found] = cli("compare", "s", "--json").json()["differences"]
    assert found["verdict"] == "not comparable"
    assert "s/1" in found["obstacle"]
