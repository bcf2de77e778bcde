"""Which runs count as independent seeds of one experiment."""

import json
import shutil
from pathlib import Path

import pytest
from support import TINY, prose, skip_the_sample_of_mix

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
    skip_the_sample_of_mix(monkeypatch)
    return lambda *runs: sorted(
        sorted(row["members"]) for row in cli("compare", *runs, "--json").json()["runs"]
    )


def edit_config(folder, change):
    config = Run(folder).config()
    change(config)
    Run(folder).write_config(config)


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
    Run("sweep/2").update_meta(splits=Run("sweep/2").meta()["splits"] | {"train": "edited"})
    rows = cli("compare", "sweep/0", "sweep/2", "--json").json()["runs"]
    assert {row["name"]: row["settings"] for row in rows}["sweep/2"] == {"text.train": "edited"}


def test_a_net_is_not_taken_for_an_ngram_by_its_name(groups):
    for seed in "01":
        edit_config(f"sweep/{seed}", lambda c: c["model"].update(_target_="mine.NgramModel"))
    assert groups("sweep/0", "sweep/1") == [["sweep/0", "sweep/1"]]


@pytest.mark.parametrize("older", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mixtures_are_seeds_only_if_they_share_no_net(cli, groups, older):
    for out, *members in [
        ("ab", "sweep/0", "sweep/1"),
        ("ba", "sweep/1", "sweep/0"),
        ("bc", "sweep/1", "sweep/2"),
        ("an", "sweep/0", "ngram"),
        ("nb", "ngram", "sweep/1"),
    ]:
        assert cli("mix", *members, "--out", out).code == 0
        if older:  # it recorded no weights, and the seed of the first net that was named
            meta = Run(out).meta()
            del meta["training"]["net_weights"]
            Path(out, "meta.json").write_text(json.dumps(meta))
    if older:
        edit_config("ba", lambda config: config.update(seed=1))
    assert groups("ab", "ba", "bc", "an", "nb") == [["ab"], ["an", "nb"], ["ba"], ["bc"]]
    for name in ("ab", "bc", "an", "nb"):
        assert cli("eval", name, "--out", f"e/{name}").code == 0
    assert groups("e") == [["e/ab"], ["e/an", "e/nb"], ["e/bc"]]
