import json
import re
from pathlib import Path

import lightning
import pytest
import torch
from support import ROOT, losses, metrics, prose, snapshot, weight_gap

import heldout
from heldout.runs.folder import Run
from heldout.training.module import LanguageModule

NETS = ["transformer", "lstm"]


@pytest.mark.parametrize("kind", NETS)
def test_the_logged_best_loss_equals_eval(cli, trained, kind):
    best = min(row["val_loss"] for row in metrics(trained[kind]))
    assert cli("eval", trained[kind], "--json", "--device", "cpu").json()["loss"] == pytest.approx(
        best, abs=1e-7
    )
    assert Run(trained[kind]).summary()["validation"]["loss"] == pytest.approx(best, abs=1e-12)
    assert best < 1.0


@pytest.mark.parametrize("kind", NETS)
def test_a_seed_fixes_the_result(train, kind):
    for out, seed in [("a", 1), ("b", 1), ("c", 2)]:
        train(f"seed={seed}", f"out={out}", "model.dropout=0.1", model=kind)
    assert weight_gap("a", "b") == 0 < weight_gap("a", "c")


def test_the_test_file_changes_neither_vocabulary_nor_weights(train):
    Path("valid.txt").write_text(prose(20, seed=1))
    for out, text in [("a", "one thing\n"), ("b", "quite another Ω\n")]:
        Path("test.txt").write_bytes(text.encode())
        train("data.validation=valid.txt", "data.test=test.txt", "tokenizer=word", f"out={out}")
    assert weight_gap("a", "b") == 0
    assert Path("a/tokenizer.json").read_bytes() == Path("b/tokenizer.json").read_bytes()
    assert list(Run("a").summary()) == ["validation"]


@pytest.mark.parametrize("kind", NETS)
def test_accumulation_trains_the_same_model(train, kind):
    train("out=a", model=kind)
    train("out=b", "batch_size=2", "trainer.accumulate_grad_batches=3", model=kind)
    assert losses("a")[0] == pytest.approx(losses("b")[0], abs=1e-4)


def test_the_lstm_carries_its_state_within_an_epoch(train, monkeypatch):
    calls, loss = [], LanguageModule._loss

    def spy(self, tokens, state):
        result = loss(self, tokens, state)
        calls.append((tokens, state, result[2]))
        return result

    monkeypatch.setattr(LanguageModule, "_loss", spy)
    Path("short.txt").write_text(prose(12))
    train("data.path=short.txt", "trainer.max_epochs=2", model="lstm")
    assert [state is None for _, state, _ in calls] == [True, False, False, False] * 2
    assert torch.equal(calls[0][0][:, -1], calls[1][0][:, 0])
    torch.testing.assert_close(calls[1][1], calls[0][2])


def test_each_epoch_and_the_last_step_are_validated(train):
    Path("short.txt").write_text(prose(12))
    result = train("data.path=short.txt", "trainer.max_steps=10", "out=run")
    assert [(row["epoch"], row["step"]) for row in metrics("run")] == [(1, 4), (2, 8), (2.5, 10)]
    assert all(row["tokens_per_second"] > 0 for row in metrics("run"))
    assert result.err.count("perplexity") == 3
    train("data.path=short.txt", "trainer.max_epochs=5", "out=longer")  # replaces the budget
    assert metrics("longer")[-1]["step"] == 20


def test_early_stopping_keeps_the_best_model(train, cli):
    Path("short.txt").write_text(prose(12))
    result = train(
        "data.path=short.txt", "trainer.max_epochs=60", "early_stopping.patience=2", "out=run"
    )
    found = [row["val_loss"] for row in metrics("run")]
    assert found.index(min(found)) == len(found) - 3 < 57
    assert f"from epoch {len(found) - 2} " in result.out
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(min(found), abs=1e-5)


def test_an_average_is_what_is_scored_and_saved(train, cli):
    train("out=raw")
    train("out=mean", "optimizer.average=0.9")
    assert metrics("raw")[0]["train_loss"] == metrics("mean")[0]["train_loss"]
    assert weight_gap("raw", "mean") > 0
    assert cli("eval", "mean", "--json").json()["loss"] == pytest.approx(
        losses("mean")[0][2], abs=1e-5
    )


@pytest.mark.parametrize("kind", NETS)
def test_mixed_precision_trains_and_still_validates_in_float32(train, cli, kind):
    adaptive = ["tokenizer=word", "model.head.cutoffs=[4,12]", "trainer.gradient_clip_val=1"]
    train(*adaptive, "trainer.precision=bf16-mixed", "out=mixed", model=kind)
    train(*adaptive, "out=full", model=kind)
    assert weight_gap("mixed", "full") > 0
    found = cli("eval", "mixed", "--json", "--device", "cpu").json()["loss"]
    assert found == pytest.approx(losses("mixed")[0][2], abs=1e-7)
    assert found == pytest.approx(losses("full")[0][2], abs=0.05)


def test_capped_validation_is_recorded_and_the_final_result_is_whole(train, cli):
    train("validation.max_tokens=500", "out=run")
    [row], final = metrics("run"), Run("run").summary()["validation"]
    assert row["val_capped"]
    assert row["val_tokens"] < 520 < 5000 < final["tokens"] == final["bytes"]
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(final["loss"], abs=1e-5)


def test_init_from_continues_a_model_on_other_text(cli, trained):
    Path("other.txt").write_bytes((prose(300, seed=5) + "Ω\n").encode())
    common = ["train", "data=custom", "data.path=other.txt", f"init_from={trained['lstm']}"]
    assert cli(*common, "trainer.max_steps=2", "model.dropout=0.1", "out=run").code == 0
    assert losses("run")[0][2] < 1.1
    assert Run("run").config()["model"] == Run(trained["lstm"]).config()["model"] | {"dropout": 0.1}
    assert cli(*common, "model.width=32").refused("model.width")
    assert cli(*common, "tokenizer=bpe").refused("tokenizer.kind")


def test_a_short_text_shrinks_the_batch_or_is_refused_with_counts(cli):
    Path("short.txt").write_text(prose(5))
    result = cli(
        "train", "data=custom", "data.path=short.txt", "trainer.max_steps=2", "sample_tokens=1"
    )
    assert result.code == 0
    config = Run(next(Path("runs").iterdir())).config()
    assert config["batch_size"] * config["model"]["context"] < len(prose(5))
    Path("tiny.txt").write_text("hello there")
    assert cli("train", "data=custom", "data.path=tiny.txt").refused("has 10 tokens", "least 32")


def test_nan_is_reported_and_the_best_model_stays(train, cli, monkeypatch):
    loss = LanguageModule._loss

    def poisoned(self, tokens, state):
        value, *rest = loss(self, tokens, state)
        return (value * float("nan") if self.steps_done == 6 else value, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(LanguageModule, "_loss", poisoned)
        common = ["trainer.val_check_interval=4", "checkpoint_seconds=0", "out=run"]
        assert train(*common, ok=False).refused("step 7 is NaN", "optimizer.lr")
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(
        losses("run")[0][2], abs=1e-5
    )
    assert "optimizer.lr" in train(*common, "resume=true", "optimizer.lr=0.001").err
    assert [step for step, *_ in losses("run")] == [4, 8, 12]


def test_a_finished_run_and_other_files_are_never_overwritten(train):
    train("out=run")
    before = snapshot("run")
    assert train("out=run", ok=False).refused("finished run")
    assert "already finished" in train("out=run", "resume=true").err
    assert snapshot("run") == before
    Path("mine").mkdir()
    Path("mine/notes.txt").touch()
    assert train("out=mine", "resume=true", ok=False).refused("not empty")


def test_tensorboard_gets_every_validation(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train("logger=tensorboard", "trainer.val_check_interval=6", "out=run")
    logged = events.EventAccumulator("run/tensorboard").Reload().Scalars("val_perplexity")
    expected = [(row["step"], pytest.approx(row["val_perplexity"])) for row in metrics("run")]
    assert [(event.step, event.value) for event in logged] == expected


def test_the_modules_work_with_a_users_own_trainer(text_file):
    data = heldout.TextDataModule(text_file, "word", batch_size=32, score_repeats=True)
    network = heldout.Network(
        heldout.Transformer, data.tokenizer.size, width=18, layers=1, context=32
    )
    module = heldout.LanguageModule(network, data.tokenizer)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, enable_progress_bar=False, logger=False
    )
    trainer.fit(module, data)
    metrics = heldout.Model(module.model).evaluate(data.corpus.splits["validation"].read())
    assert trainer.global_step == 2 * (len(data.corpus.train) // 1024)
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(metrics["loss"], abs=1e-6)
    assert metrics["perplexity"] < 8


def test_a_net_from_outside_trains_and_loads_only_on_trust(cli, text_file, monkeypatch):
    guide = (ROOT / "docs/architectures.md").read_text()
    [code] = [each for each in re.findall(r"```python\n(.*?)```", guide, re.S) if "GRU(" in each]
    config = "_target_: gru.GRU"
    Path("my_configs/model").mkdir(parents=True)
    Path("my_configs/model/gru.yaml").write_text(config)
    Path("gru.py").write_text(code)
    Path("leaky.py").write_text(
        code.replace("self.embedding(tokens)", "self.embedding(tokens.flip(1))")
    )
    monkeypatch.syspath_prepend(Path.cwd())
    common = [
        "train",
        "--config-dir",
        "my_configs",
        "model=gru",
        "data=custom",
        f"data.path={text_file}",
    ]
    assert cli(*common, "trainer.max_steps=2", "sample_tokens=3", "out=run").code == 0
    assert json.loads(Path("run/model.json").read_text())["class"] == "gru.GRU"
    assert cli("eval", "run").refused("--trust-code")
    assert cli("train", "init_from=run").refused("trust_code=true")
    assert cli("eval", "run", "--trust-code").code == 0
    assert cli(*common, "model._target_=leaky.GRU").refused("sees the future")
