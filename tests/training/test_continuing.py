"""`init_from=RUN`, for a net and for a mixture, and more training for a finished run."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import TINY, TINY_MIXTURE, Hooks, losses, prose, snapshot, weight_gap

from heldout.models import gate
from heldout.runs.folder import Run
from heldout.runs.record import Cost
from heldout.training.jobs import mix

QUICK = ["trainer=cpu", "sample_tokens=0"]
WATCHED = "+callbacks.hooks._target_=support.Hooks"


@pytest.fixture
def go(cli, monkeypatch):
    monkeypatch.setattr(gate, "_STEPS", 20)
    Path("old.txt").write_text(prose(150))
    Path("new.txt").write_text(prose(150, seed=1)[::-1])

    def run(*overrides):
        result = cli("train", *overrides, *QUICK)
        assert result.code == 0, result.err
        return result

    return run


@pytest.fixture
def parent(go):
    net = [each for each in TINY["lstm"] if not each.startswith(("budget.", "sample", "trainer."))]
    own = ["optimizer.lr=0.03", "optimizer.weight_decay=0.1", "trainer.max_steps=30"]
    go("data=custom", "data.path=old.txt", *net, *own, WATCHED, "out=parent")
    return Run("parent")


def loss_of(folder):
    return Run(folder).summary()["validation"]["loss"]


def test_it_goes_on_with_the_parents_text_and_optimizer_on_other_batches(cli, go, parent):
    seen = Hooks.last.batches
    result = go("init_from=parent", "trainer.max_steps=30", WATCHED, "out=child")
    child, hooks = Run("child"), Hooks.last
    assert child.record.splits == parent.record.splits
    assert child.record.choices.items() >= {("model", "lstm"), ("data", "custom")}
    assert child.config()["optimizer"]["weight_decay"] == 0.1
    assert hooks.batches[0].shape == seen[0].shape
    assert not any(torch.equal(*pair) for pair in zip(hooks.batches, seen, strict=True))
    assert 0.1 * 0.03 < max(hooks.learning_rates) < 0.5 * 0.03
    assert losses("child")[0] == (0, None, pytest.approx(loss_of("parent")))
    assert loss_of("child") < loss_of("parent")
    assert f"from {loss_of('parent'):.4f} to {loss_of('child'):.4f}" in result.err

    # The factor applies to the first run's learning rate, and not to its child's again.
    go("init_from=child", "trainer.max_steps=60", "out=grandchild")
    configs = [Run(each).config() for each in ("child", "grandchild")]
    assert [(e["optimizer"]["lr"], e["lr_scale"]) for e in configs] == [
        (0.03, configs[0]["lr_scale"])
    ] * 2
    assert Run("grandchild").record.continuation.earlier_tokens == 60 * 6 * 16

    rows = cli("compare", "parent", "child", "grandchild", "--json").json()["runs"]
    first, second, third = sorted(rows, key=lambda row: row["train_tokens"])
    assert [e["train_tokens"] for e in (first, second, third)] == [
        n * 6 * 16 for n in (30, 60, 120)
    ]
    assert third["train_flops"] == pytest.approx(4 * first["train_flops"])
    own_seconds = child.record.training.own_cost.train_seconds
    assert second["train_seconds"] == pytest.approx(first["train_seconds"] + own_seconds, abs=0.002)


@pytest.mark.slow
def test_a_typed_learning_rate_holds_and_a_short_run_gets_a_lower_one(go, parent):
    two_steps = ["init_from=parent", "trainer.max_steps=2", "optimizer.warmup_steps=0", WATCHED]
    go(*two_steps, "out=short")
    assert Hooks.last.learning_rates[0] < 0.15 * 0.03
    go(*two_steps, "optimizer.lr=0.007", "out=typed")
    assert Hooks.last.learning_rates[0] == 0.007
    assert Run("typed").config()["optimizer"]["other_lr"] < 0.15 * 0.02


def test_a_model_that_no_step_improves_is_kept(cli, go, parent):
    with parent.updating() as record:
        record.training.cost = Cost()  # not every run knows its cost
    result = go("init_from=parent", "trainer.max_steps=6", "lr_scale=300", "out=child")
    assert losses("child")[-1][2] > loss_of("parent")
    assert weight_gap("child", "parent") == 0
    assert loss_of("child") == pytest.approx(loss_of("parent"))
    assert "No step improved" in result.err
    assert "the best model" not in result.out
    assert Run("child").record.cost.train_tokens is None
    [difference] = cli("compare", "parent", "child", "--json").json()["differences"]
    assert difference["verdict"] == "not comparable"


def test_new_text_reports_forgetting_and_its_remedy_works(cli, go, parent):
    steps = "trainer.max_steps=30"
    result = go("init_from=parent", "data=custom", "data.path=new.txt", steps, "out=child")
    Path("held.txt").write_bytes(parent.scores("validation").text)
    after = cli("eval", "child", "--text", "held.txt", "--json").json()["loss"]
    recorded = Run("child").record.continuation.parent_validation
    assert (recorded.before, recorded.after) == pytest.approx((loss_of("parent"), after))
    assert f"rose from {loss_of('parent'):.4f} to {after:.4f}" in result.err
    assert f"{after:.4f}" in result.out

    [remedy] = [line for line in result.err.splitlines() if line.startswith("  init_from=")]
    assert "also in" not in go(*shlex.split(remedy), steps, "out=both").err
    assert Run("both").record.continuation.parent_validation.after < after - 0.2
    only_new = go("init_from=both", "+data.sources.new.path=new.txt", "trainer.max_steps=1")
    assert "name its old again" in only_new.err
    weights = ["+data.sources.old.weight=3", "+data.sources.new.weight=1"]
    go("init_from=both", *weights, "trainer.max_steps=1", "out=weighted")
    assert Run("weighted").record.splits == Run("both").record.splits
    assert Run("weighted").config()["data"]["sources"]["old"]["weight"] == 3


def test_a_source_that_only_trains_is_added_to_the_parents_text(go, parent):
    added = ["+data.sources.extra.path=new.txt", "+data.sources.extra.split=[1,0]"]
    go("init_from=parent", *added, "trainer.max_steps=1", "out=child")
    ours, theirs = Run("child").record.splits, parent.record.splits
    assert ours["validation"] == theirs["validation"]
    assert ours["train"] != theirs["train"]


def test_a_parent_that_was_copied_without_its_scores_can_be_continued(go, parent):
    shutil.rmtree("parent/scores")
    Path("parent/summary.json").unlink()
    new_text = ["data=custom", "data.path=new.txt", "budget.minutes=0.01"]
    own = ["trainer.max_steps=2", "model.weight_dropout=0.1"]
    own += ["validation.max_tokens=50", "validation.window=16"]
    result = go("init_from=parent", *new_text, *own, "out=child")
    assert "no saved validation scores" in result.err
    assert "on a sample of the text" in result.err
    assert Run("child").finished
    assert Run("child").config()["model"]["weight_dropout"] == 0.1


def test_a_larger_budget_for_a_finished_run_names_init_from(cli, parent):
    before, again = snapshot("parent"), ["train", "out=parent", "resume=true"]
    assert cli(*again, "trainer.max_steps=50").refused("init_from=parent trainer.max_steps=20")
    assert cli(*again, "budget.minutes=2").refused("init_from=parent budget.minutes=2")
    for same_or_less in ([], ["trainer.max_steps=30"], ["trainer.max_steps=10"]):
        result = cli(*again, *same_or_less)
        assert result.code == 0
        assert "already finished" in result.err
    assert snapshot("parent") == before


@pytest.fixture
def mixture(go):
    tiny = [each for each in TINY_MIXTURE if not each.startswith(("sample", "trainer."))]
    go("data=custom", "data.path=old.txt", *tiny, "model.order=3", "trainer.max_steps=8", "out=mix")
    return Run("mix")


@pytest.mark.slow
def test_a_mixtures_nets_go_on_and_its_ngram_is_counted_again(cli, go, mixture):
    go("init_from=mix", "trainer.max_steps=20", "out=more")
    for name in ("1-lstm", "2-transformer"):
        start, *_, end = losses(f"more/members/{name}")
        assert start[2] == pytest.approx(loss_of(f"mix/members/{name}"))
        assert end[2] < start[2]
        assert Run(f"more/members/{name}").config()["batch_size"] == 6
    assert loss_of("more") <= loss_of("mix")
    assert Run("more").record.cost.train_tokens == 2 * (8 + 20) * 6 * 16

    shutil.rmtree(mixture.members)
    data = ["data=custom", "data.path=new.txt"]
    assert "forgotten" in go("init_from=mix", *data, "trainer.max_steps=2", "out=other").err
    go(*data, "model=ngram", "model.order=3", "out=ngram")
    assert loss_of("other/members/0-ngram") == pytest.approx(loss_of("ngram"))
    assert cli("eval", "other", "--json").json()["loss"] == pytest.approx(loss_of("other"))

    for overrides, cause in [
        (["model=lstm"], "is a mixture"),
        (["model.dropout=0.1"], "+model.net.dropout"),
        (["+model.net.width=8"], "model.net.width"),
        (["model=mixture", "model.nets=[lstm]"], "lstm, transformer"),
    ]:
        assert cli("train", "init_from=mix", *overrides).refused(cause)


@pytest.mark.slow
def test_a_mixture_that_comes_out_worse_gives_way_to_its_parent(cli, go, mixture, monkeypatch):
    def spoilt(*arguments, fit=mix.fit_mixture):
        model, log_probs, contributions = fit(*arguments)
        return model, log_probs - 1, contributions

    monkeypatch.setattr(mix, "fit_mixture", spoilt)
    messages = go("init_from=mix", "trainer.max_steps=4", "out=more").err
    assert "this run keeps that model" in messages
    assert "unfinished" not in messages
    assert Run("more").weights_sha256() == mixture.weights_sha256()
    assert Run("more").record.members == mixture.record.members
    assert loss_of("more") == loss_of("mix")
    assert cli("eval", "more", "--json").json()["loss"] == pytest.approx(loss_of("mix"))


@pytest.mark.slow
def test_a_continued_mixture_resumes_and_repeats_exactly(cli, go, mixture, signal_at):
    job = ["init_from=mix", "trainer.max_steps=8"]
    go(*job, "out=straight")
    with signal_at(4):
        assert cli("train", *job, *QUICK, "out=run").code == 143
    shutil.move("mix", "moved")
    assert cli("train", "out=run", "resume=true").refused("mix")
    shutil.move("moved", "mix")
    go("out=run", "resume=true")
    saved = ["--config-path", Path("run").absolute(), "--config-name", "config"]
    assert cli("train", *saved, "out=again", "resume=false").code == 0
    for name in ("1-lstm", "2-transformer"):
        nets = [f"{each}/members/{name}" for each in ("straight", "run", "again")]
        assert weight_gap(nets[0], nets[1]) == weight_gap(nets[0], nets[2]) == 0


@pytest.mark.slow
def test_a_mixture_from_mix_goes_on_without_the_runs_that_it_was_made_of(cli, go, trained):
    for kind in ("lstm", "ngram"):
        shutil.copytree(trained[kind], kind)
    assert cli("mix", "lstm", "ngram", "--out", "both").code == 0
    go("init_from=both", "trainer.max_steps=4", "model.order=2", "out=with")
    assert Run("with/members/0-ngram").config()["model"]["order"] == 2
    assert Run("with/members/1-lstm").record.continuation.earlier_tokens > 0
    shutil.rmtree("lstm")
    go("init_from=both", "trainer.max_steps=4", "out=without")
    assert losses("without/members/1-lstm")[0][2] == pytest.approx(loss_of(trained["lstm"]))
    assert Run("without/members/0-ngram").config()["model"]["order"] == 4
    assert loss_of("without") <= loss_of("both")


@pytest.mark.slow
def test_a_mixture_without_nets_gets_one_and_is_compared_with_its_parent(cli, go):
    for order in (1, 3):
        go(
            "data=custom",
            "data.path=old.txt",
            "model=ngram",
            f"model.order={order}",
            f"out=n{order}",
        )
    assert cli("mix", "n1", "n3", "--out", "counts").code == 0
    net = ["model.nets=[lstm]", "+model.net.hidden=8", "+model.net.width=8"]
    result = go("init_from=counts", *net, "trainer.max_steps=2", "out=more")
    assert Run("more/members/1-lstm").finished
    assert f"from {loss_of('counts'):.4f} to {loss_of('more'):.4f}" in result.err
    assert loss_of("more") <= loss_of("counts")
