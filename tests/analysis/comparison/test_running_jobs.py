"""`compare` on a job that has not finished."""

import shutil

import pytest

from heldout.runs.folder import Run


@pytest.fixture(autouse=True)
def copied_stages(stages):
    shutil.copytree(stages, ".", dirs_exist_ok=True)


def test_a_running_job_is_marked_and_never_settles_anything(cli):
    result = cli("compare", "at7", "--baseline", "done", "--json").json()
    rows = {row["name"]: row for row in result["runs"]}
    assert (rows["done"]["running"], rows["at7"]["running"]) == (None, {"step": 6, "steps": 8})
    best_so_far = min(row["val_loss"] for row in Run("at7").metrics())
    assert rows["at7"]["loss"] == pytest.approx(best_so_far)
    assert rows["at7"]["train_tokens"] == 6 * 6 * 16
    [found] = result["differences"]
    assert (found["verdict"], found["significant"], found["ci95"]) == (
        "not comparable",
        False,
        None,
    )
    assert "running, step 6 of 8" in cli("compare", "at7", "done").out
    assert cli("compare", "at7", "--baseline", "done", "--require", "worse").code == 1
    assert Run("done").scores_so_far().nats == Run("done").scores("validation").nats

    assert cli("compare", "at2", "done").refused("at2", "unfinished")
    assert cli("compare", "at7", "done", "--split", "test").refused("no test scores")
    sweep = cli("compare", ".", "--json")
    assert len(sweep.json()["runs"]) == 2
    assert [each["name"] for each in sweep.json()["unscored"]] == ["at2"]


@pytest.mark.slow
def test_a_part_of_the_validation_text_is_not_ranked_against_the_whole(cli, train, signal_at):
    steps = "trainer.max_steps=8", "trainer.val_check_interval=3"
    with signal_at(7):
        train(*steps, "validation.max_tokens=500", "out=capped", ok=False)
    with Run("capped").updating() as record:
        record.status = "running"
    assert cli("compare", "capped", "done").refused("validation.max_tokens=null")
