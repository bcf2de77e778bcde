import shutil
from pathlib import Path

import numpy as np
import pytest
from support import prose, snapshot

import heldout
from heldout.models.gate import log_sum
from heldout.models.mixture import Gates, expert_outputs_of
from heldout.runs.folder import Run


def test_a_mixture_is_an_ordinary_run_that_needs_no_other(cli, trained):
    for kind in ("lstm", "ngram"):
        shutil.copytree(trained[kind], kind)
    result = cli("mix", "lstm", "ngram", "--out", "both")
    assert "What each member adds" in result.out
    assert "cross-fitted" in result.out
    alone = [Run(kind).summary()["validation"]["loss"] for kind in ("lstm", "ngram")]
    for kind in ("lstm", "ngram"):
        shutil.rmtree(kind)

    saved, members = Run("both").summary()["validation"], Run("both").meta()["members"]
    assert saved["loss"] < min(alone) + 1e-3
    assert [each["loss"] for each in members] == pytest.approx(alone, abs=1e-5)
    assert [each["loss_without"] for each in members] == pytest.approx(alone[::-1], abs=1e-5)
    again = cli("eval", "both", "--json").json()
    assert again["loss"] == pytest.approx(saved["loss"], abs=1e-5)
    assert again["protocol"]["mixing"] == "cross-fitted"
    on_test = cli("eval", "both", "--split", "test", "--json").json()
    assert on_test["protocol"]["mixing"] == "fitted on validation"
    Path("lines.txt").write_text(prose(3))
    assert len(cli("score", "both", "lines.txt").rows()) == 3
    assert len(cli("generate", "both", "--tokens", "80").out) > 70
    assert cli("compare", "both", trained["lstm"], "--json").json()["runs"][0]["name"] == "both"
    assert cli("report", "both").code == 0
    assert "rise in loss without it" in Path("report.html").read_text("utf-8")


def test_each_half_of_validation_is_weighed_by_the_other():
    """One expert is right in the first half, and the other in the second."""
    good, bad = np.full((500, 1), -0.1, np.float32), np.full((500, 1), -5, np.float32)
    evidence = expert_outputs_of([np.r_[good, bad], np.r_[bad, good]])
    crossed = log_sum(Gates.fit(evidence).crossed(evidence) + evidence.log_probs)
    assert crossed.mean() < -3  # equal weights would give -0.79


def test_mix_refuses_what_it_cannot_add_up(cli, train, trained):
    lstm, split = trained["lstm"], "data.split=[0.8,0.1,0.1]"
    train(split, "tokenizer=word", "out=words", model="ngram")
    train("out=other-text", "data.split=[0.5,0.5]", model="ngram")
    train(split, "model.smoothing=mle", "out=mle", model="ngram")
    for other, cause in [
        ("words", "different tokenizers"),
        ("other-text", "different validation texts"),
        ("mle", "smoothing=mle"),
        (lstm, "the same model"),
        ("hf:gpt2", "no run"),
    ]:
        assert cli("mix", lstm, other, "--out", "mix").refused(cause)
    assert cli("mix", lstm, "--out", "mix").refused("only one run")
    assert cli("mix", lstm, trained["ngram"], "--out", "words").refused("never overwritten")
    assert not Path("mix").exists()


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
    assert any("no ranking of the models" in note for note in comparison["notes"])


def test_an_adapting_model_samples_as_the_saved_one_does(trained):
    model = heldout.load(trained["transformer"])
    assert model.adapting().generate(tokens=80, seed=0) == model.generate(tokens=80, seed=0)


def test_members_may_have_trained_on_different_texts(cli, train):
    for seed in range(3):
        Path(f"{seed}.txt").write_text(prose(50, seed))
    train("data.path=1.txt", "data.validation=0.txt", "out=1")
    train("data.path=2.txt", "data.validation=0.txt", "init_from=1", "out=2")
    assert cli("mix", "1", "2", "--out", "both").code == 0
    assert cli("eval", "both", "--out", "scores").code == 0
