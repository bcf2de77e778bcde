"""Which runs count as independent seeds of one experiment."""

import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from support import TINY, prose

from heldout.cli import main
from heldout.runs.folder import Run


@pytest.fixture(scope="module")
def saved_seeds(tmp_path_factory, isolated_environment):
    folder = tmp_path_factory.mktemp("seeds")
    (folder / "text.txt").write_text(prose(200))
    data = ["data=custom", f"data.path={folder}/text.txt", "sample_tokens=0"]
    net = [*TINY["lstm"], *data, "budget.steps=2"]
    assert main.run(["train", "--multirun", *net, "seed=0,1,2", f"out={folder}/sweep"]) == 0
    assert main.run(["train", *TINY["ngram"], *data, f"out={folder}/ngram"]) == 0
    return folder


@pytest.fixture
def groups(cli, saved_seeds, monkeypatch):
    """Copies three seeds and an n-gram here, and returns a function that gives compare's rows."""
    shutil.copytree(saved_seeds, ".", dirs_exist_ok=True)
    monkeypatch.setattr("heldout.runs.writing.SAMPLE_TOKENS", 0)
    return lambda *runs: sorted(
        sorted(row["members"]) for row in cli("compare", *runs, "--json").json()["runs"]
    )


def edit_config(folder, change):
    config = Run(folder).config()
    change(config)
    Run(folder).write_config(config)


def test_a_row_has_the_mean_and_the_spread_of_its_seeds(cli, groups):
    losses = [Run(f"sweep/{seed}").summary()["validation"]["loss"] for seed in range(3)]
    rows = {row["name"]: row for row in cli("compare", "sweep", "ngram", "--json").json()["runs"]}
    row = rows["sweep/0"]
    assert (row["seeds"], rows["ngram"]["seeds"]) == ([0, 1, 2], [])
    assert (row["loss"], row["spread"]) == pytest.approx((fmean(losses), stdev(losses)))
    assert "one seed" not in cli("compare", "sweep", "ngram").out
    assert "one seed" in cli("compare", "sweep/0", "ngram").out


def test_a_folder_that_is_named_twice_counts_once(groups):
    Path("link").symlink_to("sweep/1")
    assert groups("sweep", "sweep/0", "link") == [["sweep/0", "sweep/1", "sweep/2"]]


def test_a_copy_with_another_seed_in_its_config_is_not_a_seed(cli, groups):
    shutil.copytree("sweep/0", "copy")
    edit_config("copy", lambda config: config.update(seed=7))
    assert groups("sweep/0", "copy") == [["copy"], ["sweep/0"]]
    assert "not pooled as seeds" in cli("compare", "sweep/0", "copy").out


def test_a_text_is_known_by_its_content_and_not_its_path(cli, groups):
    edit_config("sweep/1", lambda config: config["data"].update(path="moved.txt"))
    assert groups("sweep/0", "sweep/1") == [["sweep/0", "sweep/1"]]
    with Run("sweep/2").updating() as record:
        record.splits["train"] = "edited"
    rows = cli("compare", "sweep/0", "sweep/2", "--json").json()["runs"]
    assert {row["name"]: row["settings"] for row in rows}["sweep/2"] == {"text.train": "edited"}


def test_runs_of_edited_code_are_not_seeds_of_one_model(cli, groups):
    with Run("sweep/1").updating() as record:
        record.training.code = "edited"
    assert groups("sweep") == [["sweep/0", "sweep/2"], ["sweep/1"]]
    assert "code=edited" in cli("compare", "sweep").out


def test_a_net_is_not_taken_for_an_ngram_by_its_name(groups):
    for seed in "01":
        edit_config(f"sweep/{seed}", lambda c: c["model"].update(_target_="mine.NgramModel"))
    assert groups("sweep/0", "sweep/1") == [["sweep/0", "sweep/1"]]


def test_mixtures_are_seeds_only_if_they_share_no_net(cli, groups):
    for out, *members in [
        ("ab", "sweep/0", "sweep/1"),
        ("bc", "sweep/1", "sweep/2"),
        ("an", "sweep/0", "ngram"),
        ("nb", "ngram", "sweep/1"),
    ]:
        assert cli("mix", *members, "--out", out).code == 0
    assert groups("ab", "bc", "an", "nb") == [["ab"], ["an", "nb"], ["bc"]]
    for name in ("ab", "bc", "an", "nb"):
        assert cli("eval", name, "--out", f"e/{name}").code == 0
    assert groups("e") == [["e/ab"], ["e/an", "e/nb"], ["e/bc"]]
