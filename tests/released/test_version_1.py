"""What format version 1 saved and documented. The files in v1/ never change."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, losses, own_trainer, prose, snapshot, weight_gap

import heldout
from heldout.runs.folder import Run

FINISHED = ["transformer", "lstm", "ngram"]
# Another processor rounds in another order.
CLOSE = 1e-5


@pytest.fixture(autouse=True)
def version_1(work_in_a_temporary_folder):
    shutil.copytree(ROOT / "tests/released/v1", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", FINISHED)
def test_a_run_opens_with_the_same_results(cli, name):
    saved, before = json.loads(Path(name, "summary.json").read_text())["validation"], snapshot(name)
    found = cli("eval", name, "--json").json()
    assert found.keys() >= saved.keys()
    assert found["protocol"] == saved["protocol"]
    assert found["loss"] == pytest.approx(saved["loss"], abs=CLOSE)
    assert cli("generate", name, "--tokens", 3).code == 0
    assert cli("train", f"out={name}", "resume=true").code == 0
    assert snapshot(name) == before
    assert cli("eval", name, "--split", "test").code == 0


@pytest.mark.parametrize("name", FINISHED)
def test_its_configuration_trains_the_same_model_again(cli, name):
    pytest.importorskip("tensorboard")
    result = cli(
        "train", "--config-path", Path(name).absolute(), "--config-name", "config", "out=b"
    )
    assert result.code == 0, result.err
    old, new = (Run(each).summary()["validation"]["loss"] for each in (name, "b"))
    assert new == pytest.approx(old, abs=1e-4)
    assert [row[0] for row in losses("b")] == [row[0] for row in losses(name)]


def test_runs_compare_and_report(cli):
    assert len(cli("compare", "lstm", "unbroken", "--json").json()["runs"]) == 2
    assert cli("report", "lstm", "unbroken").code == 0


@pytest.mark.parametrize("typed", [[], ["model=lstm", "data=custom", "data.path=prose.txt"]])
def test_the_stopped_run_resumes_to_where_the_unbroken_one_ended(cli, typed):
    assert "from step 12" in cli("train", *typed, "out=stopped", "resume=true").err
    for ours, theirs in zip(losses("stopped"), losses("unbroken"), strict=True):
        assert ours == pytest.approx(theirs, abs=CLOSE)
    assert weight_gap("stopped", "unbroken") < CLOSE
    assert Run("stopped").meta()["training"]["resumes"][0]["changes"].keys() == {"code"}


def test_a_checkpoint_of_a_users_own_trainer_resumes():
    data = heldout.TextDataModule({"path": "prose.txt"}, "char", batch_size=6)
    sizes = {"width": 8, "hidden": 8, "context": 16, "ngram_rows": 16}
    module = heldout.LanguageModule.load_from_checkpoint(
        "own-trainer.ckpt",
        network=heldout.Network(heldout.LSTM, data.tokenizer.size, **sizes),
        tokenizer=data.tokenizer,
    )
    torch.testing.assert_close(module.state_dict(), torch.load("own-trainer.ckpt")["state_dict"])
    own_trainer(max_steps=12).fit(module, data, ckpt_path="own-trainer.ckpt")
    loss = heldout.Model(module.model).evaluate(prose(5, seed=1))["loss"]
    assert loss == pytest.approx(4.613828646100086, abs=CLOSE)  # where version 1 ended, unbroken


def test_the_python_guides_examples_still_run(text_file):
    shutil.copytree("lstm", "runs/my-run")
    shutil.copy(text_file, "my.txt")
    scoring, training = re.findall(r"```python\n(.*?)```", Path("python.md").read_text(), re.S)
    exec(scoring, {})
    exec(training, names := {})
    assert names["module"].trainer.global_step == 20
