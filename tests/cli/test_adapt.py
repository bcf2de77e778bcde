import shutil
from pathlib import Path

import pytest
from support import snapshot

import heldout


@pytest.mark.parametrize("kind", ["transformer", "ngram"])
def test_adapting_learns_a_new_text_and_leaves_the_run_alone(cli, trained, kind):
    shutil.copytree(trained[kind], "run")
    Path("new.txt").write_text("so the sea rose, and she sailed on it\n" * 60)
    before = snapshot("run")
    static = cli("eval", "run", "--text", "new.txt", "--json", "--out", "static").json()
    adapted = cli(
        "eval", "run", "--text", "new.txt", "--json", "--out", "adapted", "--adapt"
    ).json()
    assert adapted["loss"] < static["loss"] / 3
    assert "adapt" not in static["protocol"]
    assert adapted["protocol"]["adapt"].startswith("counts")
    by_python = heldout.load("run").adapting().evaluate(Path("new.txt").read_text())
    assert by_python["loss"] == pytest.approx(adapted["loss"], abs=1e-6)
    rows = cli("score", "run", "new.txt", "--adapt").rows()
    assert rows[-1]["nats"] == pytest.approx(rows[0]["nats"], abs=1e-4)
    assert cli("eval", "run", "--split", "test", "--adapt").code == 0
    assert snapshot("run") == before

    comparison = cli("compare", "static", "adapted", "--json").json()
    assert [row["settings"] for row in comparison["runs"]] == [{"adapt": True}, {}]
    assert any("does not show which model is better" in note for note in comparison["notes"])


def test_an_adapting_model_samples_as_the_saved_one_does(trained):
    model = heldout.load(trained["transformer"])
    assert model.adapting().generate(tokens=80, seed=0) == model.generate(tokens=80, seed=0)
