"""`compare` on a job that has not finished."""

import shutil

import pytest

from heldout import LanguageModule
from heldout.runs.folder import Run

STEPS = "trainer.max_steps=8", "trainer.val_check_interval=3", "sample_tokens=0"


@pytest.fixture
def copy_while_training(train, monkeypatch):
    """Trains `done`, and keeps its folder as it was after 2 and 7 steps, as `at2` and `at7`."""
    original = LanguageModule.training_step

    def copying(self, batch):
        if self.steps_done in (2, 7):
            shutil.copytree("done", f"at{self.steps_done}")
        return original(self, batch)

    monkeypatch.setattr(LanguageModule, "training_step", copying)
    return lambda *overrides: train(*STEPS, *overrides, "out=done")


def test_a_running_job_is_marked_and_never_settles_anything(cli, copy_while_training):
    copy_while_training()
    result = cli("compare", "at7", "--baseline", "done", "--json").json()
    rows = {row["name"]: row for row in result["runs"]}
    assert (rows["done"]["running"], rows["at7"]["running"]) == (None, {"step": 6, "steps": 8})
    best_so_far = min(row["val_loss"] for row in Run("at7").metrics())
    assert rows["at7"]["loss"] == pytest.approx(best_so_far)
    assert rows["at7"]["train_tokens"] == 6 * 6 * 16
    assert result["differences"][0]["verdict"] == "worse (so far)"
    assert "running, step 6 of 8" in cli("compare", "at7", "done").out
    assert cli("compare", "at7", "--baseline", "done", "--require", "worse").code == 1
    assert Run("done").scores_so_far().nats == Run("done").scores("validation").nats

    assert cli("compare", "at2", "done").refused("no validation scores yet")
    assert cli("compare", "at7", "done", "--split", "test").refused("no test scores")
    sweep = cli("compare", ".", "--json")
    assert len(sweep.json()["runs"]) == 2
    assert "Leaving out at2" in sweep.err


def test_a_part_of_the_validation_text_is_not_ranked_against_the_whole(cli, copy_while_training):
    copy_while_training("validation.max_tokens=500")
    assert cli("compare", "at7", "done").refused("only a part", "validation.max_tokens=null")
