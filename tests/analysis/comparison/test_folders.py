"""Which runs `compare` finds, and what it makes of those without a result."""

import csv
import io
from pathlib import Path

import heldout

DEEP = {"model.layers": 2}


def members(result):
    return sorted(name for row in result["runs"] for name in row["members"])


def test_a_folder_gives_its_runs_at_any_depth_but_not_those_inside_a_run(make_run):
    names = ["runs/2024/sweep/0", "runs/2024/sweep/1", "runs/single"]
    for layers, name in enumerate([*names, "runs/single/members/1-lstm", "runs/.trash/old"]):
        make_run(name, 2.0, {"model.layers": layers + 1})
    Path("runs/2024/loop").symlink_to("..")
    assert members(heldout.compare("runs")) == names
    make_run("runs/other", 2.0, text="law")
    groups = heldout.compare("runs")["groups"]
    assert sorted(map(members, groups)) == [names, ["runs/other"]]


def test_a_crashed_run_is_a_row_that_says_so(cli, make_run, undrawn):
    make_run("runs/a", 2.0)
    make_run("runs/b", 1.0, DEEP)
    make_run("runs/c", 9.0, {"model.layers": 3}, status="failed")
    make_run("runs/d", 9.0, {"model.layers": 4}, status="interrupted")
    names = [f"runs/{each}" for each in "abcd"]
    for folders in (names, ["runs"]):
        result = heldout.compare(*folders)
        assert members(result) == names[:2]
        assert result["differences"][0]["significant"]
        assert result["unscored"] == [
            {"name": "runs/c", "settings": {"model.layers": 3}, "status": "failed"},
            {"name": "runs/d", "settings": {"model.layers": 4}, "status": "unfinished"},
        ]
    rows = csv.DictReader(io.StringIO(cli("compare", *names, "--csv").out))
    assert [row["verdict"] for row in rows][2:] == ["failed", "unfinished"]
    lines = cli("compare", "runs/a", "runs/c").out.splitlines()
    assert ["runs/c", "failed"] in [line.split() for line in lines]
    assert cli("compare", "runs/c", "runs/d").refused("no finished run")
    assert cli("compare", "runs", "--baseline", "runs/c").refused("failed")
    assert cli("report", *names).code == 0
    assert ">failed<" in Path("report.html").read_text("utf-8")


def test_require_fails_for_a_crashed_run_that_was_named(cli, make_seeds, make_run):
    make_seeds("s/a", [2.0, 2.0])
    make_seeds("s/b", [1.0, 1.0], DEEP)
    make_run("crashed", 9.0, {"model.layers": 3}, status="failed")
    flags = "--baseline", "s/a0", "--require", "better"
    assert [cli("compare", *each, *flags).code for each in (["s"], ["s", "crashed"])] == [0, 1]


def test_require_fails_for_a_condition_under_which_the_baseline_diverged(cli, make_study):
    losses = {("baseline", 16): 2.0, ("mine", 16): 1.0, ("baseline", 32): None, ("mine", 32): 1.0}
    study = make_study([(arm, {"model.width": w}, e, 1e9) for (arm, w), e in losses.items()])
    assert cli("compare", study.path, "--require", "better").code == 1


def test_a_crashed_run_stands_beside_those_on_its_own_text(cli, make_run, undrawn):
    make_run("runs/a", 2.0)
    make_run("runs/b", 1.0, DEEP)
    make_run("runs/c", 2.0, text="law")
    make_run("runs/d", 9.0, DEEP, text="law", status="failed")
    groups = heldout.compare("runs")["groups"]
    assert [[job["name"] for job in each["unscored"]] for each in groups] == [[], ["runs/d"]]
    # Named one by one, these runs would be refused, since one is alone on its text.
    assert cli("report", "runs").code == 0
    assert "heldout compare runs<" in Path("report.html").read_text("utf-8")
