"""A folder with a missing file gets advice that fits what was writing it."""

import shutil
from pathlib import Path

import pytest
from support import ROOT

from heldout.runs.folder import Run


@pytest.mark.parametrize(
    ("meta", "advice"),
    [
        ({"status": "running"}, "resume=true"),
        ({"status": "running", "command": "heldout mix a b"}, "again: `heldout mix a b`"),
        ({"status": "running", "own_trainer": True}, "ckpt_path"),
        ({"status": "finished"}, "Copy it again"),
    ],
)
def test_only_an_unfinished_train_command_is_told_to_resume(cli, trained, meta, advice):
    run = Run(shutil.copytree(trained["ngram"], "run"))
    run.write_record(run.record.model_copy(update=meta))
    (run.folder / "model.json").unlink()
    result = cli("eval", "run")
    assert result.refused(advice)
    assert ("resume=true" in result.err) == (advice == "resume=true")


@pytest.mark.parametrize("name", ["final_runs.json", "study.yaml"])
def test_a_study_with_a_file_that_was_cut_short_is_refused(cli, name):
    shutil.copytree(ROOT / "tests/released/v2-2e8557a/study", "study")
    Path("study", name).write_text("[{")
    assert cli("compare", "study").refused(name)
