"""A result is credited only to the text, the parent and the code that produced it."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import HELDOUT, TINY, finish, prose, snapshot

from heldout.cli.launcher import HydraLauncher
from heldout.runs.folder import Run
from heldout.support import user_code

TEXT = prose(700)
DATA = ["data=custom", "data.path=my.txt", "data.split=[0.6,0.2,0.2]", "data.score_repeats=true"]
NET = [*DATA, *TINY["transformer"], "budget.steps=2", "sample_tokens=0"]
ONCE = ["--tune", "none", "--seeds", "1", "out=study"]
COUNTS = ["study", *DATA, "model=ngram", "model.order=2", "--change", "model.order=3", "out=study"]
PART = "import heldout\nclass Own(heldout.MLP):\n    def activation(self, x): return x.relu()\n"
OWN = ["study", *NET, "--change", "+model.mlp._target_=my_part.Own", *ONCE]


def write_part(source):
    """Stands for an edit between two commands, each of which would have its own process."""
    Path("my_part.py").write_text(source)
    sys.modules.pop("my_part", None)
    user_code._running.pop("my_part", None)


@pytest.fixture(autouse=True)
def project(work_in_a_temporary_folder, undrawn, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my.txt").write_text(TEXT)
    write_part(PART)
    yield
    sys.modules.pop("my_part", None)


@pytest.fixture
def after_first_job(monkeypatch):
    def arrange(act):
        def launch(self, jobs, launch=HydraLauncher._launch):
            launch(self, jobs)
            monkeypatch.setattr(HydraLauncher, "_launch", launch)
            act()

        monkeypatch.setattr(HydraLauncher, "_launch", launch)

    return arrange


def interrupt():
    raise KeyboardInterrupt


def runs():
    return sorted(meta.parent for meta in Path("study").rglob("meta.json"))


def test_a_text_that_is_replaced_meanwhile_is_never_trained_on(cli, after_first_job):
    after_first_job(lambda: Path("my.txt").write_text(prose(700, seed=1)))
    assert cli(*COUNTS).refused("the train text")
    assert cli("study", "study").refused("the train text")
    assert len(runs()) == 1
    Path("my.txt").write_text(TEXT)
    assert cli("study", "study").code == 0
    first, second = (Run(each).record.splits for each in runs())
    assert first == second


@pytest.mark.parametrize("moves", [False, True])
def test_a_study_goes_on_and_is_tested_from_elsewhere(cli, after_first_job, monkeypatch, moves):
    after_first_job(interrupt)
    assert cli(*COUNTS).code == 130
    monkeypatch.chdir("..")
    study = (
        shutil.move("project", "moved") + "/study" if moves else shutil.move("project/study", ".")
    )
    [found] = cli("study", study, "--test", "--json").json()["results"]
    losses = [Run(e.parent).summary()["test"]["loss"] for e in sorted(Path(study).rglob("meta.*"))]
    assert found["difference"] == pytest.approx(losses[1] - losses[0])


def test_a_finished_study_opens_without_its_text_but_not_with_other_settings(cli):
    results = cli(*COUNTS, "--json").json()["results"]
    saved = Path("study/study.yaml").read_text()
    Path("study/study.yaml").write_text(saved.replace("model.order=2", "model.order=4"))
    assert cli("study", "study").refused("model.order: 2 -> 4")
    Path("study/study.yaml").write_text(saved)
    Path("my.txt").unlink()
    assert cli("study", "study", "--json").json()["results"] == results


def test_no_table_or_report_outlives_its_change(cli, after_first_job):
    assert cli(*COUNTS).code == 0
    after_first_job(interrupt)
    assert cli("study", "study", "--change", "model.order=4").code == 130
    assert {each.name for each in Path("study").glob("[!.]*") if each.is_file()} == {
        "study.yaml",
        "final_runs.json",
        "places.json",
    }


def test_the_users_own_files_stay_beside_the_results(cli):
    assert cli(*COUNTS).code == 0
    own = {
        "table.tex": "edited",
        "report.html": "mine",
        "v1.md": Path("study/table.md").read_text(),
    }
    for name, text in own.items():
        Path("study", name).write_text(text)
    for arguments in (["--test"], ["--change", "model.order=4"]):
        assert cli("study", "study", *arguments).code == 0
    assert {name: Path("study", name).read_text() for name in own} == own
    ours = {each.name: each.read_text("utf-8") for each in Path("study").glob("*.new*")}
    assert ours.keys() == {"table.new1.tex", "report.new1.html"}
    assert all("order=4" in text for text in (*ours.values(), Path("study/table.md").read_text()))


@pytest.mark.slow
def test_the_tables_of_a_study_without_a_record_are_set_aside(cli):
    assert cli(*COUNTS).code == 0
    Path("study/.heldout-files").unlink()
    Path("study/table.tex").write_text("edited")
    assert cli("study", "study").code == 0
    assert Path("study/earlier-results/table.tex").read_text() == "edited"
    assert "baseline" in Path("study/table.tex").read_text("utf-8")


@pytest.mark.parametrize("has_places", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_stored_path_never_leads_to_another_text_of_that_name(cli, monkeypatch, has_places):
    def texts(folder):
        return {Run(each.parent).record.splits["train"] for each in Path(folder).rglob("meta.json")}

    assert cli(*COUNTS).code == 0
    if not has_places:  # as in format version 2
        Path("study/places.json").unlink()
    original, again = texts("study"), ["study", "../project/study/study.yaml"]
    assert cli(*again, "data.path=/no/such/my.txt", "out=typo").refused("/no/such/my.txt")
    Path("../other").mkdir()
    monkeypatch.chdir("../other")
    Path("my.txt").write_text(prose(700, seed=1))
    assert cli(*again, "--change", "model.order=4").code == cli(*again, "out=stored").code == 0
    assert texts("../project/study") == texts("stored") == original
    assert cli(*again, "data.path=my.txt", "out=typed").code == 0
    assert texts("typed").isdisjoint(original)
    Path("../project/my.txt").rename("../project/renamed.txt")
    assert cli(*again, "out=gone").refused("project/my.txt")


def test_only_a_study_that_was_stopped_says_how_to_continue(cli, after_first_job):
    after_first_job(lambda: signal.raise_signal(signal.SIGTERM))
    stopped = cli(*COUNTS)
    assert stopped.code == 128 + signal.SIGTERM
    assert "To continue: heldout study study/study.yaml" in stopped.err
    Path("my.txt").unlink()
    assert "To continue" not in cli("study", "study").err


@pytest.mark.parametrize("tokenizer", ["char", pytest.param("word", marks=pytest.mark.slow)])
def test_an_arm_may_add_a_text_that_is_only_trained_on(cli, tokenizer):
    Path("more.txt").write_text(
        prose(700, seed=1) + "Some further words.\n" * (tokenizer == "word")
    )
    change = "+data.sources.my-plays.path=more.txt +data.sources.my-plays.split=[1,0]"
    study = [*COUNTS[:-3], f"tokenizer={tokenizer}", "--change", change, "out=study", "--json"]
    [found] = cli(*study).json()["results"]
    assert found["ci95"]
    assert not found["caveats"]
    baseline, more = (Run(each).record.splits for each in runs())
    assert baseline["validation"] == more["validation"]
    assert baseline["train"] != more["train"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--across", "model.order=range(1,100000000)"],
        ["--across", "data.shuffle=range(30)", "--across", "sample_tokens=range(30)"],
        ["--across", "sample_tokens=range(20)", "--seeds", "1000"],
        ["--change", f"+model.x={'[' * 3000}{']' * 3000}"],
        [f"--change=model.order={order}" for order in range(4, 300)],
        [f"seed={2**32 - 1}"],
    ],
)
def test_an_absurd_study_is_refused_at_once(cli, arguments):
    result = cli(*COUNTS, *arguments)
    assert result.refused()
    assert len(result.err) < 500
    assert not Path("study").exists()


@pytest.mark.parametrize(
    "value", ["[" * 3000 + "]" * 3000, "[&a [x, x], &b [*a, *a], [*b, *b]]"], ids=["deep", "alias"]
)
def test_so_is_an_absurd_study_file(cli, value):
    Path("mine.yaml").write_text(f"changes: [a=1]\noverrides: {value}\n")
    assert cli("study", "mine.yaml").refused("mine.yaml")


def train_parent(cli, *overrides):
    shutil.rmtree("parent", ignore_errors=True)
    assert cli("train", *NET, *overrides, "out=parent").code == 0


@pytest.mark.slow
def test_a_parent_that_was_trained_again_is_credited_to_no_change(cli, monkeypatch):
    train_parent(cli)
    study = ["study", "init_from=parent", "budget.steps=2", "sample_tokens=0", "trainer=cpu"]
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/half.yaml").write_text("# @package _global_\nlr_scale: 0.5\n")
    assert cli(*study, "--config-dir", "mine", "--change", "experiment=half", *ONCE).code == 0
    monkeypatch.chdir(shutil.move(Path.cwd(), Path.cwd().with_name("moved")))
    rows = cli("study", "study", "--seeds", "2", "--json").json()["results"]
    assert rows[0]["ci95"]
    train_parent(cli, "budget.steps=4")
    before = snapshot("study")
    assert cli("study", "study", "--change", "checkpoint_seconds=5").refused("init_from")
    assert snapshot("study") == before


@pytest.mark.slow
def test_a_continuation_without_a_checkpoint_resumes_only_from_its_parent(cli, signal_at, trained):
    shutil.copytree(trained["transformer"], "parent")
    with signal_at(0, None), pytest.raises(ZeroDivisionError):
        cli("train", "init_from=parent", "budget.steps=2", "trainer=cpu", "out=run")
    shutil.move("parent", "moved")
    train_parent(cli)
    assert cli("train", "out=run", "resume=true").refused("init_from")
    assert cli("train", "out=run", "resume=true", "init_from=moved").code == 0
    assert Run("run").record.continuation.parent_sha256 == Run("moved").weights_sha256()


@pytest.mark.slow
def test_a_finished_study_is_tested_with_the_code_in_its_runs(cli):
    assert cli(*OWN).code == 0
    shutil.copytree("study", "copy")
    write_part(PART + "class Unused: ...\n")
    assert cli(*OWN).refused("the code of my_part")
    [appended] = cli("study", "study", "--test", "--json").json()["results"]
    write_part(PART.replace("relu", "tanh"))
    [edited] = cli("study", "copy", "--test", "--json", "trust_code=true").json()["results"]
    assert appended["difference"] == edited["difference"]


@pytest.mark.slow
def test_an_edit_is_named_before_anything_trains(cli, monkeypatch):
    def write_code(folder, code, write=sys.modules["heldout.runs.saved_code"].write_code):
        if write(folder, code):
            interrupt()

    with monkeypatch.context() as patch:
        patch.setattr("heldout.training.records.run_writer.write_code", write_code)
        assert cli(*OWN).code == 130
    shutil.copytree("study", "copy")
    write_part(PART.replace("relu", "tanh"))
    before = snapshot("study")
    assert cli(*OWN).refused("the code of my_part")
    for trust in ([], ["trust_code=true"]):
        refusal = cli("study", "study", *trust)
        assert refusal.refused("my_part.py", "study/Own")
        assert "To continue" not in refusal.err
    assert cli("study", "study", "out=new").refused("my_part.py", "trust_code=true")
    assert snapshot("study") == before
    write_part(PART)
    assert cli(*OWN).code == 0

    monkeypatch.chdir("..")
    sys.modules.pop("my_part")
    assert cli("study", "project/copy").refused("trust_code=true")
    assert cli("study", "project/copy", "trust_code=true").code == 0


@pytest.mark.slow
def test_submitit_runs_the_same_study_which_then_opens_here(cli):
    pytest.importorskip("submitit")
    output = finish([*HELDOUT, *OWN, "hydra/launcher=submitit_local", "out=submitted"])
    assert "[2/2]" in output
    assert cli(*OWN).code == 0
    for here in runs():
        submitted = Run(Path("submitted", *here.parts[1:]))
        assert submitted.record.job
        losses = (each.summary()["validation"]["loss"] for each in (submitted, Run(here)))
        assert next(losses) == pytest.approx(next(losses), abs=1e-5)
    assert cli("study", "submitted").code == 0
    assert cli("study", "submitted", "hydra/launcher=basic", "--seeds", "2").code == 0
    assert len(json.loads(Path("submitted/final_runs.json").read_text())) == 4
