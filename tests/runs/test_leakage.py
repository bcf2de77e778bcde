"""Runs that are validated or evaluated on text that they or their ancestors were trained on."""

import re
import shutil
from pathlib import Path

import pytest
from support import TINY, prose, skip_the_sample_of_mix

from heldout.cli import main
from heldout.data import overlap
from heldout.runs import leakage
from heldout.runs.folder import Run

SKETCHES = "training_texts.safetensors"
ONE_STEP = [*TINY["lstm"], "budget.steps=1", "sample_tokens=0", "data=custom"]


@pytest.fixture(scope="module")
def family(tmp_path_factory, isolated_environment):
    """Three generations. The last is validated on lines that only the first was trained on."""
    folder = tmp_path_factory.mktemp("family")
    for seed, name in enumerate(["first", "second", "third", "clean"]):
        (folder / f"{name}.txt").write_text(prose(300, seed))
    (folder / "leaked.txt").write_text(prose(150, seed=0))
    for name, parent, validation in [
        ("first", None, "clean"),
        ("second", "first", "clean"),
        ("third", "second", "leaked"),
    ]:
        data = [f"data.path={folder / name}.txt", f"data.validation={folder / validation}.txt"]
        start = [f"init_from={folder / parent}"] if parent else []
        assert main.run(["train", *ONE_STEP, *data, *start, f"out={folder / name}"]) == 0
    return folder


def leaks(folder, text=None):
    text = text or Run(folder).scores("validation").text
    return {leak.origin: leak.fraction for leak in leakage.find_leaks(Run(folder), text)}


def older_copy(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(SKETCHES))


@pytest.mark.slow
def test_another_split_of_the_parents_text_is_reported_everywhere(cli, monkeypatch):
    skip_the_sample_of_mix(monkeypatch)
    Path("text.txt").write_text(prose(400))
    data, resplit = [*ONE_STEP, "data.path=text.txt"], "data.split=[0.8,0.1,0.1]"
    assert cli("train", *data, "out=parent").code == 0
    warnings = cli("train", *data, resplit, "init_from=parent", "out=child").err
    assert f"100% of the validation text is also in the training text of {Path.cwd()}" in warnings
    assert "of the test text" not in warnings
    cli("train", *TINY["ngram"], "data=custom", "data.path=text.txt", resplit, "out=fresh")
    cli("train", *data, resplit, "init_from=parent", "seed=1", "out=twin")
    shutil.rmtree("parent")
    Path("text.txt").unlink()

    assert "100% of the validation text" in cli("mix", "twin", "child", "--out", "mixed").err
    assert "100% of this text" in cli("eval", "mixed", "--out", "scores").err
    for name in ("child", "mixed", "scores"):
        first_note = cli("compare", "fresh", name, "--json").json()["notes"][0]
        assert first_note.startswith(f"Leakage in {name}: 100% of the scored text")
    assert cli("report", "child").code == 0
    assert "Leakage in child: 100%" in Path("report.html").read_text("utf-8")


def test_a_small_source_that_was_trained_on_is_reported_everywhere(cli, family):
    Path("large.txt").write_text(prose(6500, seed=7))
    sources = ["+data.sources.large.path=large.txt", f"+data.sources.old.path={family}/first.txt"]
    trained = cli("train", *ONE_STEP, *sources, f"init_from={family}/first", "out=child")
    [large, old] = Run("child").scores("validation").by_source().values()
    assert len(old.text) < len(large.text) / 20
    assert "100% of the source old in the validation text is also in" in trained.err
    evaluated = cli("eval", family / "first", "--data", "child", "--out", "scores")
    assert "100% of the source old in this text is also in the training text" in evaluated.err
    assert "source large" not in trained.err + evaluated.err
    notes = cli("compare", "child", "scores", "--json").json()["notes"]
    assert any(each.startswith("Leakage in scores: 100% of the source old") for each in notes)


def test_continuing_an_older_run_whose_text_is_gone_warns(cli, family, own_cache):
    older_copy(family / "first", "parent")
    config = Path("parent/config.yaml")
    config.write_text(config.read_text().replace("first.txt", "gone.txt"))
    data = [*ONE_STEP, f"data.path={family}/second.txt"]
    warnings = cli("train", *data, "init_from=parent", "out=child").err
    assert re.search(f"warning: .*{re.escape(str(Path.cwd() / 'parent'))}", warnings)


def test_a_grandparents_text_is_checked(family):
    assert leaks(family / "second") == {}
    assert leaks(family / "third") == {str(family / "first"): 1}


@pytest.mark.slow
def test_a_mixture_keeps_every_members_text_when_it_is_mixed_again(cli, family, monkeypatch):
    skip_the_sample_of_mix(monkeypatch)
    data = [f"data.path={family}/third.txt", f"data.validation={family}/clean.txt"]
    assert cli("train", *ONE_STEP, *data, f"init_from={family}/first", "out=other").code == 0
    assert cli("mix", family / "first", "other", "--out", "inner").code == 0
    assert cli("mix", "inner", family / "second", "--out", "outer").code == 0
    assert leaks("outer") == {}
    assert leaks("outer", (family / "third.txt").read_bytes()) == {"other": 1}


def test_a_member_is_checked_by_its_mixtures_sketches(family):
    shutil.copytree(family / "third", "mixture")
    older_copy(family / "third", "mixture/members/continued")
    older_copy(family / "first", "mixture/members/fresh")
    assert leaks("mixture/members/continued") == {str(family / "first"): 1}
    assert leaks("mixture/members/fresh", (family / "third.txt").read_bytes()) == {None: 1}
    assert leaks("mixture/members/fresh", (family / "second.txt").read_bytes()) == {}


def test_a_run_folder_holds_none_of_the_training_text(family):
    content = (family / "third" / SKETCHES).read_bytes()
    assert b"the " not in content.replace(str(family).encode(), b"")


def test_evaluating_the_training_text_warns(cli, family):
    assert "memorising" in cli("eval", family / "first", "--text", family / "leaked.txt").err
    assert "memorising" not in cli("eval", family / "first", "--text", family / "third.txt").err


def test_an_older_run_is_checked_by_its_source_or_said_to_be_unknown(cli, family, own_cache):
    for name in ("first", "second", "third"):
        older_copy(family / name, name)
        config = Path(name, "config.yaml")
        config.write_text(config.read_text().replace(str(family), str(Path.cwd())))
        shutil.copy(family / f"{name}.txt", ".")
    shutil.copy(family / "clean.txt", ".")
    first, second = (str(Path(name).absolute()) for name in ("first", "second"))
    assert leaks("third") == {first: 1}

    shutil.rmtree(own_cache)
    Path("first.txt").write_text(prose(300, seed=9))
    assert leaks("third") == {first: None}

    shutil.rmtree("second")
    shutil.copytree(family / "first", "second")  # another run under the parent's name
    assert leaks("third") == {second: None}
    assert cli("report", "third").code == 0
    assert f"training text of {second} is unknown" in Path("report.html").read_text("utf-8")


def test_a_short_text_is_checked_against_the_source_where_the_sketch_is_too_sparse(
    family, monkeypatch
):
    shutil.copytree(family / "first", "run")
    monkeypatch.setattr(leakage, "SKETCH_SIZE", 8)
    leakage.record_evaluation(Run("run"), Run("run"))
    excerpt = prose(10, seed=0).encode()
    [text] = Run("run").sketches(leakage._parse)
    assert text.sketch.overlap(excerpt) is None
    assert leaks("run", excerpt) == {None: pytest.approx(1, abs=0.02)}


def test_the_sketches_of_many_ancestors_share_a_bounded_file():
    Path("text").write_text("".join(f"{index:040}\n" for index in range(40_000)))
    sketch = overlap.Sketch.of(Path("text"))
    texts = [overlap.TrainingText(str(index), str(index), None, sketch) for index in range(30)]
    leakage._write(Run("run"), texts)
    assert Path("run", SKETCHES).stat().st_size < 2_200_000
    assert Run("run").sketches(leakage._parse)[-1].sketch.overlap(Path("text").read_bytes()) == 1


@pytest.mark.slow
def test_resuming_keeps_the_ancestors_when_the_parent_is_gone(cli, family, signal_at):
    shutil.copytree(family / "first", "parent")
    data = [f"data.path={family}/second.txt", f"data.validation={family}/leaked.txt"]
    with signal_at(1):
        cli("train", *ONE_STEP, "budget.steps=4", *data, "init_from=parent", "out=run")
    assert not Run("run").finished
    shutil.rmtree("parent")
    assert "100% of the validation text" in cli("train", "out=run", "resume=true").err
    assert leaks("run") == {str(Path("parent").absolute()): 1}
