"""Each default stands in configs/, and config.yaml holds what was really used."""

import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, parts, prose, weight_gap

import heldout
from heldout.cli import hydra_app
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.folder import Run
from heldout.support import schema
from heldout.training.config import defaults
from heldout.training.jobs.mixture_members import MixtureSettings

DATA = ["data=custom", "data.path=short.txt", "trainer=cpu", "sample_tokens=1"]


@pytest.fixture(autouse=True)
def short_text():
    Path("short.txt").write_text(prose(12))


@pytest.fixture
def retuned(monkeypatch):
    shutil.copytree(ROOT / "configs", "retuned")
    for name, old, new in [
        ("optimizer/muon", "\nlr: 0.02", "\nlr: 3e-2"),
        ("optimizer/muon", "weight_decay: 0.05", "weight_decay: 0.07"),
        ("train", "batch_size: auto", "batch_size: 48"),
        ("model/transformer", "width: 96", "width: 120"),
    ]:
        path = Path("retuned", f"{name}.yaml")
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
    for module in (hydra_app, defaults):
        monkeypatch.setattr(module, "config_folder", Path("retuned").absolute)


def test_a_retuned_default_is_still_a_default(cli, retuned, gpt2_folder):
    assert (
        cli("train", *DATA, f"init_from=hf:{gpt2_folder}", "trainer.max_steps=1", "out=a").code == 0
    )
    config = Run("a").config()
    assert (config["optimizer"]["lr"], config["optimizer"]["weight_decay"]) == (1e-5, 0.01)
    assert config["batch_size"] == 8
    assert cli("train", *DATA, "budget.epochs=5", "out=b").code == 0
    assert Run("b").config()["model"]["width"] == 64
    assert "batch_size" in Run("b").meta()["chosen"]
    assert parts()[0].optimizer_settings.lr == 0.03


def test_a_value_from_a_users_file_is_kept_and_so_is_a_typed_default(cli):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/x.yaml").write_text("# @package _global_\nmodel:\n  width: 12\n")
    own = ["--config-dir", "mine", "experiment=x", "model.dropout=0.0", "budget.epochs=8"]
    assert cli("train", *DATA, *own, "out=run").code == 0
    model = Run("run").config()["model"]
    assert (model["width"], model["dropout"]) == (12, 0)
    assert model["input_dropout"] == Run("run").meta()["chosen"]["model.input_dropout"] > 0


@pytest.mark.parametrize(
    ("name", "constructor"),
    [
        ("transformer", heldout.Transformer),
        ("lstm", heldout.LSTM),
        ("ngram", NgramSettings),
        ("mixture", MixtureSettings),
    ],
)
def test_a_constructor_has_the_defaults_of_its_yaml_file(name, constructor):
    """A class that is built from Python, or from an export, cannot read that file."""
    parameters = schema.parameters_of(constructor)
    # Programs and saved runs rely on these, so only the YAML file's may be retuned.
    released = {"context": 64, "word_rows": 0} if name == "transformer" else {}
    for key, value in (defaults.defaults_in(f"model/{name}") | released).items():
        if key not in ("_target_", "head", "net"):
            assert parameters[key].default == value, key


def test_config_yaml_holds_the_context_and_batch_size_that_a_tiny_text_allowed(cli, signal_at):
    job = ["train", *DATA, "model.context=64", "batch_size=32", "trainer.max_steps=4"]
    assert "uses a context of" in cli(*job, "out=straight").err
    config, used = Run("straight").config(), json.loads(Path("straight/model.json").read_text())
    assert config["model"]["context"] == used["arguments"]["context"] < 64
    assert config["batch_size"] == Run("straight").meta()["training"]["batch_size"]

    with signal_at(1):
        assert cli(*job, "out=resumed").code == 143
    assert cli(*job, "out=resumed", "resume=true").code == 0
    assert Run("resumed").meta()["training"]["resumes"] == []
    assert "already finished" in cli(*job, "out=resumed", "resume=true").err
    saved = ["--config-path", Path("straight").absolute(), "--config-name", "config"]
    assert cli("train", *saved, "out=again").code == 0
    assert weight_gap("straight", "resumed") == weight_gap("straight", "again") == 0
