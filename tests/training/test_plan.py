"""What `auto` comes to, and that every other value holds wherever it was written."""

import json
import random
from pathlib import Path

import pytest
from support import ROOT, prose, weight_gap

import heldout
from heldout.cli import data
from heldout.runs.folder import Run
from heldout.support.schema import flatten
from heldout.training.jobs import train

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

class Declared(heldout.Transformer):
    def __init__(self, vocab_size, width: int = 96, **kwargs):
        super().__init__(vocab_size, width=width, **kwargs)

class Bigram(heldout.Net):
    def __init__(self, vocab_size, width: int = 8, context: int = 64, mode: str = "fixed"):
        super().__init__()
        self.width, self.context, self.embedding = width, context, nn.Embedding(vocab_size, width)

    def forward(self, tokens, state=None):
        return self.embedding(tokens), None
"""


TINY_TEXT, SHORT_TEXT, LONG_TEXT = 800, 1600, 8000  # sentences, of about 36 characters each


@pytest.fixture
def planned(cli, monkeypatch):
    """Returns the values that a command would train with, without training."""
    Path("own_nets.py").write_text(NETS)
    monkeypatch.syspath_prepend(Path.cwd())
    found = []
    monkeypatch.setattr(data, "describe", lambda job: found.append(train.check(job)[1].values()))

    def run(*overrides, sentences=SHORT_TEXT, **files):
        Path("text.txt").write_text(prose(sentences))
        for group, content in files.items():
            Path("mine", group).mkdir(parents=True, exist_ok=True)
            Path("mine", group, "own.yaml").write_text(content)
        own = ["--config-dir", "mine", *(f"{group}=own" for group in files)] if files else []
        result = cli("data", "data=custom", "data.path=text.txt", "trainer=cpu", *overrides, *own)
        assert result.code == 0, result.err
        return found.pop()

    return run


def without(values, *prefixes):
    return {key: value for key, value in values.items() if not key.startswith(prefixes)}


def steps_per_epoch(values, sentences):
    tokens = len(prose(sentences)) * 0.9
    return int(tokens // (values["batch_size"] * values["model.context"]))


@pytest.mark.parametrize(
    ("sentences", "epochs", "model"),
    [
        (TINY_TEXT, 12, "transformer"),
        (SHORT_TEXT, 1, "transformer"),
        (SHORT_TEXT, 9, "lstm"),
        (LONG_TEXT, 12, "transformer"),
    ],
)
def test_a_length_gets_one_plan_however_it_is_written(planned, sentences, epochs, model):
    expected = planned(f"model={model}", f"budget.epochs={epochs}", sentences=sentences)
    assert (expected["model.input_dropout"] > 0) == (epochs > 1)
    steps = epochs * steps_per_epoch(expected, sentences)
    for length in (
        f"trainer.max_epochs={epochs}",
        f"trainer.max_steps={steps}",
        f"budget.steps={steps}",
    ):
        found = planned(f"model={model}", length, sentences=sentences)
        assert without(found, "budget.", "trainer.max_") == without(
            expected, "budget.", "trainer.max_"
        )


@pytest.mark.parametrize(
    ("overrides", "epochs", "steps"),
    [
        ([], 4, 4500),
        (["budget.epochs=100"], 100, None),
        (["budget.steps=9000"], None, 9000),
        (["trainer.max_steps=7"], None, None),
        (["trainer.max_time=00:01:00:00"], 4, 4500),
    ],
)
def test_heldout_adds_no_limit_to_one_that_was_written(planned, overrides, epochs, steps):
    found = planned(*overrides, sentences=LONG_TEXT)
    assert (found["budget.epochs"], found["budget.steps"]) == (epochs, steps)


def test_a_recipes_length_gives_way_to_a_time_budget_and_a_users_file_does_not(planned):
    assert planned("experiment=demo")["budget.steps"] == 850
    assert planned("experiment=demo", "budget.minutes=5")["budget.epochs"] is None
    own = "# @package _global_\nbudget: {epochs: 2}"
    assert planned("budget.minutes=5", experiment=own)["budget.epochs"] == 2


def test_a_step_limit_keeps_the_optimizer_that_suits_a_large_vocabulary(planned):
    numbers = random.Random(0).choices(range(900), k=20_000)
    Path("many.txt").write_text(" ".join(f"w{number}" for number in numbers))
    found = planned("data.path=many.txt", "tokenizer=word", "trainer.max_steps=3")
    assert (found["optimizer.embedding_lr"], found["optimizer.epsilon"]) == (0.02, 3e-5)


def test_the_values_in_a_users_file_hold_even_where_they_are_the_usual_ones(planned):
    written = {"model": {"width": 96, "context": 256, "dropout": 0.0}, "budget": {"epochs": 4}}
    found = planned(sentences=TINY_TEXT, experiment=f"# @package _global_\n{json.dumps(written)}")
    assert found.items() >= flatten(written).items()
    left_open = planned(sentences=TINY_TEXT)
    assert [left_open[key] for key in flatten(written)] == [64, 64, 0.2, 40]


def test_regularisation_follows_the_net_that_is_really_built(planned):
    stock, plain = planned(), planned("model.ngram_rows=0", "model.word_rows=0")
    assert stock["model.ngram_dropout"] > plain["model.ngram_dropout"] == 0
    key = "optimizer.embedding_weight_decay"
    assert stock[key] > plain[key]


@pytest.mark.parametrize(
    ("written", "width", "heads"),
    [("model.width=48", 48, 3), ("model.width=128", 128, 4), ("model.heads=5", 100, 5)],
)
def test_the_width_and_the_heads_fit_each_other(planned, written, width, heads):
    found = planned(written, sentences=LONG_TEXT)
    assert (found["model.width"], found["model.heads"]) == (width, heads)


def test_a_subclass_or_another_spelling_gets_the_same_plan(planned):
    stock = planned(sentences=TINY_TEXT)
    copied = (ROOT / "configs/model/transformer.yaml").read_text()
    copied = copied.replace("heldout.nets.transformer.Transformer", "own_nets.Keywords")
    for other in [
        planned("model._target_=own_nets.Same", sentences=TINY_TEXT),
        planned("model._target_=heldout.Transformer", sentences=TINY_TEXT),
        planned(model=copied, sentences=TINY_TEXT),
        planned(model="_target_: own_nets.Same", sentences=TINY_TEXT),
    ]:
        assert without(other, "model._target_") == without(stock, "model._target_")


@pytest.mark.parametrize(("net", "width"), [("Bigram", 8), ("Narrow", 12), ("Declared", 96)])
def test_any_net_gets_the_stock_head_and_batches_and_keeps_its_own_size(planned, net, width):
    stock = planned(sentences=TINY_TEXT)
    own = planned(model=f"_target_: own_nets.{net}", sentences=TINY_TEXT)
    assert own["model.width"] == width != stock["model.width"]
    assert own["batch_size"] * own["model.context"] == stock["batch_size"] * stock["model.context"]
    same = [key for key in stock if key.startswith(("model.head.", "budget."))]
    assert [own[key] for key in same] == [stock[key] for key in same]


def test_a_size_that_a_subclass_sets_holds(planned):
    assert planned("model._target_=own_nets.Deep")["model.layers"] == 4
    assert "model.width" not in planned(model="_target_: own_nets.Wide", sentences=TINY_TEXT)


@pytest.mark.parametrize("net", [heldout.Transformer, heldout.LSTM])
def test_the_classes_have_the_commands_defaults(planned, net):
    command = planned(f"model={net.__name__.lower()}", "budget.epochs=1", sentences=LONG_TEXT)
    text = heldout.TextDataModule({"path": "text.txt"})
    network = heldout.Network(net, text.tokenizer.size)
    module = heldout.LanguageModule(network, text.tokenizer)
    built = {"model": network.arguments | {"head": vars(network.head_settings)}}
    built["optimizer"] = module.optimizer_settings.model_dump(exclude_unset=True)
    assert flatten(built).items() <= command.items()


def test_config_yaml_is_a_whole_plan_that_holds_no_outputs(train):
    train("out=run")
    saved, record = flatten(Run("run").config()), Run("run").record
    left = {key for key, value in saved.items() if value == "auto"}
    assert left == {
        "compile",
        "context_mixing",
        "data.split_by",
        "trainer.precision",
        "trainer.strategy",
    }
    assert {"optimizer.lr", "lr_scale"} <= set(record.auto) - record.chosen.keys()
    assert "model.width" not in record.auto


def test_resuming_makes_no_new_choice(cli, signal_at):
    Path("short.txt").write_text(prose(12))
    job = ["train", "data=custom", "data.path=short.txt", "trainer=cpu", "sample_tokens=1"]
    with signal_at(1):
        assert cli(*job, "budget.epochs=5", "out=run").code == 143
    assert cli(*job, "budget.epochs=10", "out=run", "resume=true").code == 0
    assert Run("run").record.training.resumes[0].changes == {"budget.epochs": [5, 10]}


@pytest.mark.slow
def test_only_a_text_too_short_for_one_batch_lowers_a_written_value(cli, signal_at):
    Path("short.txt").write_text(prose(12))
    job = ["train", "data=custom", "data.path=short.txt", "trainer=cpu", "sample_tokens=1"]
    job += ["model.context=64", "trainer.max_steps=4", "model.width=12"]
    assert cli(*job, "out=open").code == 0
    assert Run("open").config()["model"]["context"] == 64

    job.append("batch_size=32")
    assert "model.context=" in cli(*job, "out=straight").err
    config, used = Run("straight").config(), json.loads(Path("straight/model.json").read_text())
    assert config["model"]["context"] == used["arguments"]["context"] < 64
    with signal_at(1):
        assert cli(*job, "out=resumed").code == 143
    for _ in range(2):  # the second time, it has finished
        assert cli(*job, "out=resumed", "resume=true").code == 0
    assert Run("resumed").record.training.resumes == []
    saved = ["--config-path", Path("straight").absolute(), "--config-name", "config"]
    assert cli("train", *saved, "out=again").code == 0
    assert weight_gap("straight", "resumed") == weight_gap("straight", "again") == 0


@pytest.mark.slow
def test_a_parent_comes_between_the_defaults_and_a_users_file(planned, train, cli):
    train("optimizer.momentum=0.5", "optimizer.beta2=0.9", "model.dropout=0.1", "out=parent")
    own = "# @package _global_\noptimizer: {momentum: 0.9}\nmodel: {dropout: 0.0}"
    keys = ["optimizer.momentum", "optimizer.beta2", "model.dropout", "model.width"]
    assert [planned("init_from=parent")[key] for key in keys] == [0.5, 0.9, 0.1, 16]
    assert [planned("init_from=parent", experiment=own)[key] for key in keys] == [0.9, 0.9, 0, 16]
    Path("mine/experiment/own.yaml").write_text("# @package _global_\nmodel: {width: 96}")
    wider = cli("train", "init_from=parent", "experiment=own", "--config-dir", "mine")
    assert wider.refused("model.width")


@pytest.mark.slow
def test_fine_tuning_has_a_recipe_that_a_users_file_overrides(planned, gpt2_folder):
    keys = ["optimizer.kind", "optimizer.other_lr", "trainer.gradient_clip_val", "budget.epochs"]
    start = f"init_from=hf:{gpt2_folder}"
    assert [planned(start)[key] for key in keys] == ["adamw", 1e-5, 1, 2]
    own = "# @package _global_\noptimizer: {lr: 0.02}\ntrainer: {gradient_clip_val: null}"
    assert [planned(start, experiment=own)[key] for key in keys] == ["adamw", 0.02, None, 2]
    assert planned(start, "optimizer=muon")["optimizer.lr"] == 1e-4


def test_a_short_file_for_the_stock_net_gets_the_stock_plan(planned):
    own = planned(model="_target_: heldout.nets.transformer.Transformer", sentences=TINY_TEXT)
    assert own == planned(sentences=TINY_TEXT)


def test_auto_means_nothing_to_heldout_in_a_key_that_it_does_not_choose(planned, cli):
    assert planned(model="_target_: own_nets.Bigram\nmode: auto")["model.mode"] == "auto"
    assert cli("train", "optimizer=sgd", "optimizer.lr=auto").refused("optimizer.lr")
    assert cli("train", "optimizer.warmup_steps=auto").refused("'auto'")


def test_a_standard_nets_class_under_the_default_file_is_told_which_file_to_take(cli):
    assert cli("train", "model._target_=heldout.Llama").refused("model=llama")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["budget.epochs=12"], {"budget.steps": None, "optimizer.lr": 0.02}),
        (["optimizer=adamw", "budget.epochs=12"], {"optimizer.lr": 0.003}),
        (["budget.steps=5000"], {"budget.epochs": None}),
        ([], {"budget.steps": 4500}),
    ],
)
def test_choices_from_takes_what_heldout_chose_and_what_suits(
    planned, chooser, overrides, expected
):
    found = planned(f"choices_from={chooser.folder}", *overrides, sentences=LONG_TEXT)
    assert found["model.input_dropout"] == chooser.record.chosen["model.input_dropout"]
    assert found["model.layers"] == 2  # its user wrote 1
    assert found.items() >= expected.items()


@pytest.fixture(scope="module")
def chooser(tmp_path_factory, isolated_environment):
    folder = tmp_path_factory.mktemp("chooser")
    (folder / "text.txt").write_text(prose(12))
    job = ["data=custom", f"data.path={folder / 'text.txt'}", "trainer=cpu", "sample_tokens=0"]
    return Run(heldout.train(*job, "model.layers=1", "budget.epochs=12", f"out={folder / 'run'}"))


def test_a_length_that_is_typed_holds_over_a_saved_one(train, cli, signal_at):
    with signal_at(1):
        train("trainer.max_steps=3", "out=run", ok=False)
    assert cli("train", "out=run", "resume=true", "budget.steps=5").code == 0
    train("trainer.max_steps=3", "out=short")
    saved = ["--config-path", "short", "--config-name", "config"]
    assert cli("train", *saved, "budget.steps=5", "out=again").code == 0
    assert [Run(each).metrics()[-1]["step"] for each in ("run", "again")] == [5, 5]


def test_auto_on_resuming_stands_for_the_length_that_was_chosen(cli, monkeypatch):
    Path("a.txt").write_text(prose(12))
    job = ["data=custom", "data.path=a.txt", "trainer=cpu", "sample_tokens=0", "model.width=8"]
    heldout.train(*job, "++trainer.limit_train_batches=1", "early_stopping.patience=1", "out=run")
    monkeypatch.setattr(data, "describe", (jobs := []).append)
    assert cli("data", "out=run", "resume=true", "budget.steps=auto").code == 0
    assert jobs[0].config.to_dict()["budget"] == Run("run").config()["budget"]


def test_a_parents_optimizer_class_may_have_had_one_group(planned, train):
    own = ["+optimizer._target_=torch.optim.AdamW", "optimizer.embedding_lr=null"]
    train(*own, "optimizer.embedding_weight_decay=null", "budget.steps=1", "out=parent")
    found = planned("init_from=parent", *own)
    assert found["optimizer.embedding_lr"] is None
    assert 0 < found["optimizer.lr"] < Run("parent").config()["optimizer"]["lr"]


def test_a_stock_recipes_net_gives_way_to_a_parents(planned, trained):
    assert planned("experiment=demo", f"init_from={trained['transformer']}")["model.width"] == 16
