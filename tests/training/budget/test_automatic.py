"""A net gets the same automatic choices, whatever it is called."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file
from support import ROOT, prose, weight_gap

from heldout.runs.folder import Run
from heldout.training.budget import speed

NETS = """
import heldout
from torch import nn

class Same(heldout.Transformer):
    pass

class Keywords(heldout.Transformer):
    def __init__(self, vocab_size, **kwargs):
        super().__init__(vocab_size, **kwargs)

class Narrow(heldout.Transformer):
    def __init__(self, vocab_size, width: int = 12, context: int = 64):
        super().__init__(vocab_size, width=width, context=context)

class Wide(heldout.Transformer):
    def __init__(self, vocab_size, **kwargs):
        super().__init__(vocab_size, **{"width": 12} | kwargs)

class Deep(heldout.Transformer):
    def __init__(self, vocab_size, layers: int = 4, **kwargs):
        super().__init__(vocab_size, layers=layers, **kwargs)

class Earlier(heldout.Transformer):
    def __init__(
        self, vocab_size, layers, width, heads, mlp_ratio, context, ngram_rows, dropout,
        embedding_dropout, attention_dropout,
    ):
        super().__init__(vocab_size, layers, width, heads, mlp_ratio, context, ngram_rows)

class Bigram(heldout.Net):
    def __init__(self, vocab_size, width: int = 8, context: int = 64):
        super().__init__()
        self.width, self.context, self.embedding = width, context, nn.Embedding(vocab_size, width)

    def forward(self, tokens, state=None):
        return self.embedding(tokens), None
"""


@pytest.fixture
def run_with(cli, monkeypatch):
    Path("short.txt").write_text(prose(35))
    Path("own_nets.py").write_text(NETS)
    Path("mine/model").mkdir(parents=True)
    monkeypatch.syspath_prepend(Path.cwd())

    def run(name, *overrides, model_file=None):
        if model_file:
            Path("mine/model/own.yaml").write_text(model_file)
            overrides = ["--config-dir", "mine", "model=own", *overrides]
        data = ["data=custom", "data.path=short.txt", "trainer=cpu", "sample_tokens=1"]
        result = cli("train", *data, *overrides, f"out={name}")
        assert result.code == 0, result.err
        return Run(name)

    return run


def tokens_per_step(run):
    return run.config()["batch_size"] * run.config()["model"]["context"]


@pytest.mark.slow
def test_a_subclass_or_another_spelling_trains_the_same_weights(run_with):
    stock = run_with("stock", "budget.epochs=6")
    assert stock.meta()["chosen"].keys() > {"batch_size", "model.width", "model.ngram_dropout"}
    copied = (ROOT / "configs/model/transformer.yaml").read_text()
    copied = copied.replace("heldout.nets.transformer.Transformer", "own_nets.Keywords")
    for other in [
        run_with("same", "budget.epochs=6", "model._target_=own_nets.Same"),
        run_with("keywords", "budget.epochs=6", model_file=copied),
        run_with("bare", "budget.epochs=6", model_file="_target_: own_nets.Same"),
    ]:
        assert other.config()["model"]["head"] == stock.config()["model"]["head"]
        assert other.meta()["chosen"] == stock.meta()["chosen"]
        assert weight_gap(other.folder, "stock") == 0
    run_with("lstm", "budget.epochs=6", "model=lstm")
    run_with("alias", "budget.epochs=6", "model=lstm", "model._target_=heldout.LSTM")
    assert weight_gap("alias", "lstm") == 0


@pytest.mark.parametrize(("net", "width"), [("Bigram", 8), ("Narrow", 12)])
def test_any_net_gets_the_same_batches_and_length_and_keeps_its_own_size(run_with, cli, net, width):
    stock = run_with("stock", "budget.epochs=6")
    own = run_with("own", "budget.epochs=6", model_file=f"_target_: own_nets.{net}")
    assert tokens_per_step(own) == tokens_per_step(stock)
    assert own.meta()["training"]["steps"] == stock.meta()["training"]["steps"]
    assert own.config()["model"]["width"] == width
    notes = cli("compare", "own", "stock", "--json").json()["notes"]
    assert any("model.width" in note for note in notes)


def test_a_time_budget_gives_a_net_with_no_presets_as_many_tokens_a_step(run_with, monkeypatch):
    monkeypatch.setattr(speed, "seconds_per_step", lambda *args: [0.01] * len(args[3]))
    timed = ["budget.minutes=1", "trainer.max_steps=2"]
    stock, own = (
        run_with("stock", *timed),
        run_with("own", *timed, model_file="_target_: own_nets.Bigram"),
    )
    assert tokens_per_step(own) == tokens_per_step(stock) == 1024


def test_a_subclass_keeps_a_size_that_it_passes_on_and_hears_of_one_that_it_loses(run_with, cli):
    wide = run_with("wide", "budget.epochs=5", model_file="_target_: own_nets.Wide")
    assert load_file(wide.folder / "model.safetensors")["net.embedding.weight"].shape[1] == 12
    job = ["train", "data=custom", "data.path=short.txt", "trainer.fast_dev_run=true"]
    assert "add model.layers=4" in cli(*job, "model._target_=own_nets.Deep").err


def test_resuming_makes_no_new_choice_for_a_key_that_config_yaml_lacks(run_with, cli, signal_at):
    Path("mine/model/own.yaml").write_text("_target_: own_nets.Keywords")
    job = ["train", "--config-dir", "mine", "model=own", "data=custom", "data.path=short.txt"]
    with signal_at(1):
        assert cli(*job, "budget.epochs=5", "sample_tokens=1", "out=run").code == 143
    result = cli("train", "out=run", "resume=true", "budget.epochs=10")
    assert (result.code, "Chosen" in result.err) == (0, False)
    assert Run("run").meta()["training"]["resumes"][0]["changes"] == {"budget.epochs": [5, 10]}


def test_a_run_of_the_default_length_is_regularised_by_its_number_of_epochs(cli, text_file):
    Path("long.txt").write_text(text_file.read_text() * 4)
    job = ["train", "data=custom", "data.path=long.txt", "trainer.fast_dev_run=true"]
    assert "model.ngram_dropout=0.2" in cli(*job).err
    for override in ("budget.epochs=1", "trainer.max_steps=900", "model.ngram_dropout=0.0"):
        assert "ngram_dropout" not in cli(*job, override).err


def test_a_subclass_from_before_the_word_table_trains_and_is_told_what_it_lacks(run_with, cli):
    job = ["train", "data=custom", "data.path=short.txt", "trainer.fast_dev_run=true"]
    result = cli(*job, "model._target_=own_nets.Earlier")
    assert (result.code, "Earlier does not take word_rows" in result.err) == (0, True)
