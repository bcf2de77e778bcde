import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from support import prose, skip_the_sample_of_mix

from heldout.models.gate import logsumexp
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

    saved, members = Run("both").summary()["validation"], Run("both").record.members
    assert saved["loss"] < min(alone) + 1e-3
    assert [each.loss for each in members] == pytest.approx(alone, abs=1e-5)
    assert [each.loss_without for each in members] == pytest.approx(alone[::-1], abs=1e-5)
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


def test_each_half_of_validation_is_mixed_with_weights_fitted_on_the_other():
    """One expert is right in the first half, and the other in the second."""
    good, bad = np.full((500, 1), -0.1, np.float32), np.full((500, 1), -5, np.float32)
    experts = expert_outputs_of([np.r_[good, bad], np.r_[bad, good]])
    gates = Gates.fit(experts, np.ones(1000, bool))
    crossed = logsumexp(gates.cross_fitted_log_weights(experts) + experts.log_probs)
    assert crossed.mean() < -3  # equal weights would give -0.79


def test_each_source_is_cross_fitted_on_its_own_other_half():
    """The first expert is right in the first source, and a feature tells the sources apart."""
    good, bad = np.full(400, -0.1, np.float32), np.full(400, -5, np.float32)
    feature = np.repeat(np.float32([0, 1]), 400)

    def cross_fitted(first_expert, second_expert):
        experts = expert_outputs_of([np.c_[first_expert, feature], np.c_[second_expert]])
        log_weights = Gates.fit(experts, np.ones(800, bool), [400, 800]).cross_fitted_log_weights(
            experts
        )
        return logsumexp(log_weights + experts.log_probs)

    assert cross_fitted(np.r_[good, bad], np.r_[bad, good]).mean() > -0.2
    # If the right expert changes halfway through each source, a gate that saw no target fails.
    changing = np.r_[good[:200], bad[:200], bad[:200], good[:200]]
    assert cross_fitted(changing, -5.1 - changing).mean() < -3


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
        ("hf:gpt2", "hf:gpt2"),
    ]:
        assert cli("mix", lstm, other, "--out", "mix").refused(cause)
    assert cli("mix", lstm, "--out", "mix").refused("only one run")
    assert cli("mix", lstm, trained["ngram"], "--out", "words").refused("never overwritten")
    assert not Path("mix").exists()


def test_members_may_have_trained_on_different_texts(cli, train):
    for seed in range(3):
        Path(f"{seed}.txt").write_text(prose(50, seed))
    train("data.path=1.txt", "data.validation=0.txt", "out=1")
    train("data.path=2.txt", "data.validation=0.txt", "init_from=1", "out=2")
    assert cli("mix", "1", "2", "--out", "both").code == 0
    assert cli("eval", "both", "--out", "scores").code == 0


def test_an_interrupted_mix_starts_again(cli, trained, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    skip_the_sample_of_mix(monkeypatch)
    command = ["mix", trained["lstm"], trained["ngram"], "--out", "both"]
    with monkeypatch.context() as patch:
        patch.setattr("heldout.runs.writing.Sampler", interrupt)
        assert cli(*command).code == 130
    assert cli("report", "both").refused("run its command again")
    with FileLock("both/.lock"):  # as if the first were still running
        assert cli(*command).refused("Another job")
    assert Run("both").has_scores("validation")
    assert cli(*command).code == 0
    assert Run("both").finished
