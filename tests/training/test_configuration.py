import json
import pickle
from pathlib import Path

import pytest
import torch
import yaml
from support import ROOT, prose, weight_gap

from heldout.runs.folder import Run

RECIPES = sorted(path.stem for path in ROOT.glob("configs/experiment/*.yaml"))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.widht=64", "Did you mean model.width?"),
        ("+model.widht=64", "Did you mean model.width?"),
        ("+model.vocab_size=9", "tokenizer.vocab_size"),
        ("+typo=1", "no setting typo"),
        ("sead=1", "Did you mean seed?"),
        ("model=lstn", "lstm"),
        ("model=null", "model"),
        ("model.width=wide", "model.width"),
        ("model.width=true", "model.width"),
        ("model.width=100 model.heads=3", "must divide"),
        ("model.dropout=1.5", "model.dropout"),
        ("model.head.cutoffs=[9,3]", "model.head.cutoffs"),
        ("optimizer.lr=-1", "optimizer.lr"),
        ("trainer.max_steps=0", "trainer.max_steps"),
        ("trainer.precision=8", "bf16-mixed"),
        ("trainer.precision=bf16-true", "float32 weights"),
        ("trainer.min_epochs=2", "++trainer.min_epochs=VALUE"),
        ("++trainer.min_epohcs=2", "Did you mean trainer.min_epochs?"),
        ("model=ngram ++trainer.min_epohcs=2", "Did you mean trainer.min_epochs?"),
        ("++trainer.min_epochs=many", "trainer.min_epochs"),
        ("++trainer.gradient_clip_algorithm=guess", "Trainer refuses"),
        ("++trainer.use_distributed_sampler=true", "repeats validation text"),
        ("++trainer.logger=true", "logger=csv"),
        ("trainer.max_time=60", "DD:HH:MM:SS"),
        ("trainer.max_time=soon", "DD:HH:MM:SS"),
        ("trainer.max_steps=-1", "trainer.max_steps"),
        ("+callbacks.a.patience=1", "+callbacks.a._target_="),
        ("model=ngram +callbacks.a.patience=1", "+callbacks.a._target_="),
        ("+callbacks.a._target_=no.Such", "PYTHONPATH"),
        ("+callbacks.a._target_=pathlib.Path", "callbacks.a._target_"),
        ("+callbacks.a._target_=lightning.pytorch.callbacks.EarlyStopping", "'monitor'"),
        ("optimizer=sgd +optimizer.momentun=1", "Did you mean optimizer.momentum?"),
        ("optimizer=sgd optimizer.lr=-1", "Invalid learning rate"),
        ("scheduler.kind=wavy", "cosine"),
        ("logger=csv logger.nmae=a", "Did you mean logger.csv.name?"),
        ("logger=[csv,tensorboard] logger.name=a", "which logger it is for"),
        ("validation.window=9999", "at most"),
        ("model=ngram model.smoothing=good-turing", "kneser-ney"),
        ("data=custom", "data.path=FILE"),
        ("data.path=a.txt", "data=custom"),
        ("+data.path=a.txt", "data=custom"),
        ("data=custom data.path=a.txt data.split=[0.8,0.1]", "sums to 0.9"),
        ("data=custom data.path=missing.txt", "no file or folder"),
        ("resume=true", "out=DIR"),
        ("seed=1,2", "--multirun"),
        ("~seed", "seed needs a value"),
        ("seed=${nothing}", "nothing"),
        ("stray", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_refused_before_any_work(cli, own_cache, overrides, message):
    assert cli("train", *overrides.split()).refused(message)
    assert not list(Path().iterdir())


def test_an_empty_file_and_a_model_too_large_are_refused(train):
    Path("empty.txt").touch()
    assert train("data.path=empty.txt", ok=False).refused("empty.txt is empty")
    assert train("model.width=65536", "model.layers=99", ok=False).refused("GB of memory")
    assert not Path("runs").exists()


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="has a GPU"
)
def test_asking_for_a_missing_gpu_is_an_error(cli):
    assert cli("train", "trainer=gpu").refused("finds none", "trainer=cpu")


@pytest.mark.parametrize(
    ("content", "fix"),
    [
        ("# @package _global_\noptimizer:\n  learning_rate: 1\n", "optimizer.learning_rate"),
        ("model:\n  width: 48\n", "# @package _global_"),
        ("# @package _global_\ndata: custom\n", "override /data"),
        ("# @package _global_\nbudget: 5\n", "budget"),
    ],
)
def test_a_mistake_in_a_users_yaml_is_refused_with_the_fix(cli, content, fix):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/x.yaml").write_text(content)
    assert cli("train", "--config-dir", "mine", "experiment=x").refused(fix)


@pytest.mark.parametrize(
    "name",
    ["données/été.txt", "a b, c (1) [2].txt", "1984", "it's=~!.txt", "${x}\\${y}.txt", "null", "*"],
)
def test_a_path_that_exists_is_taken_literally(cli, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(prose(20))
    Path("decoy").write_text(prose(20, seed=1))
    assert cli("train", "model=ngram", "data=custom", f"data.path={name}", "out=é, [1]").code == 0
    assert Run("é, [1]").config()["data"]["path"] == str(Path(name).absolute())
    assert prose(20).endswith(Run("é, [1]").scores("validation").text.decode())


def test_it_is_a_hydra_application(cli):
    assert "wikitext-2" in cli("train", "--help").out
    config = yaml.safe_load(cli("train", "--cfg", "job", "data=wikitext-2").out)
    assert config["tokenizer"]["kind"] == "word"
    assert config["optimizer"]["lr"] == config["model"]["width"] == "auto"
    chosen = cli("train", "data=wikitext-2", "tokenizer=bpe", "--cfg", "job").out
    assert yaml.safe_load(chosen)["tokenizer"]["kind"] == "bpe"


def test_a_saved_configuration_trains_again(cli, trained):
    again = ["--config-path", trained["ngram"], "--config-name", "config", "out=again"]
    assert cli("train", *again).code == 0
    assert Run("again").summary()["validation"] == Run(trained["ngram"]).summary()["validation"]
    assert [path.name for path in Path().iterdir()] == ["again"]
    assert cli("train", "--config-path=again", "--config-name=config", "out=third").code == 0


@pytest.mark.parametrize("recipe", [*RECIPES, "wikitext2-gpu model=lstm"])
@pytest.mark.slow
def test_every_recipe_takes_a_step_on_cpu(cli, recipe):
    Path("a.txt").write_text(prose(100))
    small = ["data=custom", "data.path=a.txt", "trainer=cpu", "batch_size=1", "sample_tokens=1"]
    result = cli(
        "train", *f"experiment={recipe}".split(), *small, "trainer.max_steps=1", "compile=false"
    )
    assert result.code == 0, result.err


def test_a_sweep_goes_on_past_a_failed_job(train, cli):
    result = train("--multirun", "model.order=2,0,3", "out=sweep", model="ngram", ok=False)
    assert result.code == 1
    assert "1 of 3 jobs" in result.err
    ranked = cli("compare", "sweep", "--json").json()["runs"]
    assert [run["settings"] for run in ranked] == [{"model.order": 3}, {"model.order": 2}]


def test_a_sweep_with_local_ranks_is_refused_at_once(train):
    result = train("--multirun", "seed=0,1", "trainer=ddp", "trainer.devices=2", ok=False)
    assert result.refused("submitit_slurm", "for s in")


@pytest.mark.slow
def test_submitit_runs_a_sweep_and_gets_the_losses_back(train):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    train(
        "--multirun", "hydra/launcher=submitit_local", "model.order=2,3", "out=sweep", model="ngram"
    )
    results = [
        pickle.loads(p.read_bytes())[1] for p in Path("sweep/.submitit").glob("*/*_result.pkl")
    ]
    saved = [
        json.loads(p.read_text())["validation"]["loss"]
        for p in Path("sweep").glob("*/summary.json")
    ]
    assert sorted(result.return_value for result in results) == sorted(saved)
    assert len(saved) == 2


@pytest.mark.slow
def test_a_submitit_job_saves_on_its_signal_and_is_requeued_and_resumes(train, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    Path("warned.py").write_text(
        "import lightning, signal\n"
        "class Warned(lightning.Callback):\n"
        "    def on_train_batch_end(self, trainer, *_):\n"
        "        if trainer.global_step == 5:\n"
        "            signal.raise_signal(signal.SIGUSR2)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()), prepend=":")
    launcher = [
        "--multirun",
        "hydra/launcher=submitit_local",
        "+callbacks.a._target_=warned.Warned",
    ]
    train(*launcher, "out=sweep")
    train("out=straight")
    assert "Resuming from step 5" in next(Path("sweep/.submitit").glob("*/*.err")).read_text()
    assert weight_gap("sweep/0", "straight") == 0
