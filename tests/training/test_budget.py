"""`budget.minutes` and `model=mixture`. A made-up clock stands in for the machine's speed."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import HELDOUT, TINY, TINY_MIXTURE, finish, losses, prose, weight_gap

import heldout.job
from heldout import LanguageModule
from heldout.cli import advice
from heldout.models import gate
from heldout.models.devices import has_bfloat16
from heldout.nets.head import HeadSettings
from heldout.runs.folder import Run
from heldout.runs.record import RunRecord
from heldout.training import optimizers
from heldout.training.environment import hardware
from heldout.training.jobs import mixture, time_budget, train


@pytest.fixture
def machine(monkeypatch):
    """Each step takes `machine.step_seconds`, where the speed test reads `tested_seconds`."""
    machine = SimpleNamespace(step_seconds=1.0, tested_seconds=1.0, used=0.0)
    machine.slowdowns = {}  # a factor on `tested_seconds`, by precision or by class of net
    training_step = LanguageModule.training_step

    def step(self, batch):
        machine.used += machine.step_seconds
        return training_step(self, batch)

    def seconds_per_step(network, config, text, sequences, precisions, *_):
        seconds = machine.tested_seconds * machine.slowdowns.get(type(network.net).__name__, 1)
        return [seconds * machine.slowdowns.get(each, 1) for each in precisions]

    monkeypatch.setattr(LanguageModule, "training_step", step)
    monkeypatch.setattr(time_budget, "seconds_per_step", seconds_per_step)
    clock = SimpleNamespace(monotonic=lambda: machine.used, perf_counter=time.perf_counter)
    for module in (heldout.job, time_budget):
        monkeypatch.setattr(module, "time", clock)
    return machine


@pytest.fixture
def timed(cli, text_file, monkeypatch):
    monkeypatch.setattr(gate, "_STEPS", 20)

    def run(*overrides, code=0):
        result = cli("train", "data=custom", f"data.path={text_file}", *overrides)
        assert result.code == code, result.err
        return result

    return run


NET = [each for each in TINY["lstm"] if not each.startswith("budget.")]
NET += ["data.split=[0.99,0.01]"]


def repeat(cli, folder, *overrides):
    saved = ["--config-path", Path(folder).absolute(), "--config-name", "config"]
    result = cli("train", *saved, "out=again", "resume=false", *overrides)
    assert result.code == 0, result.err


@pytest.mark.parametrize("tested_seconds", [0.4, pytest.param(2.5, marks=pytest.mark.slow)])
def test_it_ends_on_time_though_the_speed_test_was_wrong(cli, timed, machine, tested_seconds):
    machine.tested_seconds = tested_seconds
    timed(*NET, "budget.minutes=2", "out=run")
    assert 0.85 * 120 < machine.used < 120  # scoring takes none of this clock's time
    assert len(Run("run").record.ends) > 1
    machine.step_seconds = 7
    repeat(cli, "run")
    assert weight_gap("run", "again") == 0
    assert losses("run") == losses("again")
    shutil.rmtree("again")
    repeat(cli, "run", "budget.minutes=1")
    assert Run("again").metrics()[-1]["step"] < 10


@pytest.mark.slow
def test_choices_from_makes_seeds_pool_though_the_machine_seems_faster(cli, timed, machine):
    job = [*NET, "budget.minutes=1"]
    timed(*job, "out=first")
    machine.tested_seconds, machine.step_seconds = 0.001, 0.5
    timed(*job, "seed=1", "out=free")
    timed(*job, "seed=2", "choices_from=first", "out=pinned")
    assert Run("free").record.chosen != Run("first").record.chosen
    rows = cli("compare", "first", "free", "pinned", "--json").json()["runs"]
    assert sorted(row["members"] for row in rows) == [["first", "pinned"], ["free"]]
    assert Run("pinned").metrics()[-1]["step"] > 1.5 * Run("first").metrics()[-1]["step"]
    assert timed(*NET, "choices_from=first", code=2).refused("another budget.minutes")


def test_resuming_counts_the_time_already_used(timed, machine, signal_at):
    with signal_at(60):
        timed(*NET, "budget.minutes=2", "out=run", code=143)
    machine.used += 1000  # while it waits in a queue
    assert timed("out=run", "resume=true", "budget.minutes=null", code=2).refused("budget.minutes")
    timed("out=run", "resume=true")
    assert 0.85 * 120 < machine.used - 1000 < 120
    assert Run("run").record.seconds == machine.used - 1000
    assert Run("run").record.training.resumes == []


@pytest.mark.slow
def test_a_faster_machine_gets_a_larger_net_and_typed_settings_stay(timed, machine):
    for name, seconds in [("slow", 5), ("fast", 0.001)]:
        machine.tested_seconds, machine.step_seconds = seconds, 10
        typed = ["model.context=64", "model.dropout=0.0", "batch_size=32", "sample_tokens=1"]
        timed("trainer=cpu", *typed, "budget.minutes=1", f"out={name}")
    slow, fast = Run("slow").config(), Run("fast").config()
    assert slow["model"]["width"] < fast["model"]["width"]
    for config in (slow, fast):
        assert (config["model"]["context"], config["model"]["dropout"]) == (64, 0)
        assert config["batch_size"] == 32


@pytest.mark.parametrize(
    ("native", "slowdown", "settings", "expected"),
    [
        (True, 0.6, ["budget.minutes=0.1"], "bf16-mixed"),
        (True, 0.6, ["budget.minutes=0.1", "model=llama"], "bf16-mixed"),
        (True, 1.4, ["budget.minutes=0.1"], "32-true"),
        (False, 0.6, ["budget.minutes=0.1"], "32-true"),
        (True, 0.6, ["budget.minutes=0.1", "trainer.precision=32-true"], "32-true"),
        (True, 0.6, ["trainer.max_steps=2"], "32-true"),
    ],
)
def test_a_time_budget_takes_a_cpus_bfloat16_only_where_it_is_faster(
    timed, machine, monkeypatch, native, slowdown, settings, expected
):
    machine.slowdowns = {"bf16-mixed": slowdown}
    if native and not has_bfloat16("cpu"):
        pytest.skip("This CPU has no bfloat16.")
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: native)
    in_bfloat16, newton_schulz = set(), optimizers.newton_schulz
    monkeypatch.setattr(
        optimizers, "newton_schulz", lambda x: in_bfloat16.add(x.itemsize == 2) or newton_schulz(x)
    )
    net = [each for each in NET if "model=llama" not in settings or not each.startswith("model")]
    timed(*net, *settings, "out=run")
    assert max(in_bfloat16) == (expected == "bf16-mixed")  # the hash of the code takes a step too
    assert Run("run").record.training.precision == expected
    is_timed = "budget.minutes=0.1" in settings
    assert Run("run").config()["trainer"]["precision"] == (expected if is_timed else "auto")
    assert Run("run").summary()["validation"]["protocol"]["precision"] == "float32"


@pytest.mark.skipif(not has_bfloat16("cpu"), reason="This CPU has no bfloat16.")
@pytest.mark.parametrize("typed", [[], ["trainer.precision=32-true"]])
def test_resuming_without_bfloat16_is_recorded(timed, machine, monkeypatch, signal_at, typed):
    machine.slowdowns = {"bf16-mixed": 0.6}
    with signal_at(5):
        timed(*NET, "budget.minutes=0.3", "out=run", code=143)
    monkeypatch.setattr(hardware, "has_bfloat16", lambda _: False)
    timed("out=run", "resume=true", *typed)
    [resume] = Run("run").record.training.resumes
    assert resume.changes == {"trainer.precision": ["bf16-mixed", "32-true"]}


@pytest.mark.parametrize(
    ("slowdown", "net", "expected"),
    [(1, "", "1-transformer"), (10, "", "1-lstm"), (1, ",hidden:16", "1-lstm")],
)
def test_a_timed_mixture_takes_the_kind_of_net_that_suits_the_machine(
    timed, machine, monkeypatch, slowdown, net, expected
):
    monkeypatch.setattr(mixture, "_MAX_NETS", 1)
    Path("short.txt").write_text(prose(30))
    machine.slowdowns = {"Transformer": slowdown}
    job = [*TINY_MIXTURE[:-1], "+model.net={width:12,context:16" + net + "}"]
    timed(*job, "data.path=short.txt", "budget.minutes=1", "trainer.max_steps=2", "out=run")
    assert [each.name for each in Run("run").record.members] == ["0-ngram", expected]


def test_a_short_text_ends_sooner_and_says_so(timed, machine):
    Path("short.txt").write_text(prose(8))
    result = timed(
        *NET, "data.path=short.txt", "data.split=[0.9,0.1]", "budget.minutes=600", "out=run"
    )
    assert "ended before budget.minutes=600" in result.err


@pytest.mark.slow
def test_a_short_text_gets_more_epochs_unless_a_length_is_typed(timed):
    Path("short.txt").write_text(prose(8))
    timed("trainer=cpu", "data.path=short.txt", "sample_tokens=1", "out=open")
    timed("trainer=cpu", "data.path=short.txt", "sample_tokens=1", "budget.epochs=4", "out=typed")
    assert Run("open").config()["budget"]["epochs"] > 4
    assert Run("open").config()["model"]["input_dropout"] > 0
    timed("trainer=cpu", "data.path=short.txt", "budget.epochs=8", "out=8")
    assert Run("8").config()["model"]["input_dropout"] > 0
    assert Run("8").metrics()[-1]["epoch"] == 8
    assert Run("typed").config()["model"]["input_dropout"] == 0
    assert Run("typed").metrics()[-1]["epoch"] == 4


@pytest.mark.slow
def test_a_mixture_resumes_to_the_unbroken_result(cli, timed, signal_at):
    Path("short.txt").write_text(prose(60))
    job = [*TINY_MIXTURE, "data.path=short.txt", "trainer.max_steps=8"]
    assert "What each member adds" in timed(*job, "out=straight").out
    with signal_at(4):
        for _ in range(2):  # in each net
            timed(*job, "out=run", "resume=true", code=143)
            assert Run("run").record.status == "interrupted"
    assert cli("train", "out=run", "resume=true").code == 0
    assert weight_gap("run", "straight") == 0
    names = [each.name for each in Run("run").record.members]
    assert names == ["0-ngram", "1-lstm", "2-transformer"]
    plain = list(HeadSettings.cutoffs)
    assert Run("run/members/1-lstm").config()["model"]["head"]["cutoffs"] == plain
    saved = Run("run").summary()["validation"]["loss"]
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(saved, abs=1e-5)
    timed(*job, "seed=1", "out=seed")
    timed(*job, "seed=2", "optimizer.lr=0.01", "out=other")
    groups = cli("compare", "straight", "seed", "other", "--json").json()["runs"]
    assert sorted(each["members"] for each in groups) == [["other"], ["straight", "seed"]]


@pytest.mark.slow
def test_a_mixture_refuses_a_change_that_a_finished_net_has_missed(timed, signal_at):
    Path("short.txt").write_text(prose(60))
    job = [*TINY_MIXTURE, "data.path=short.txt", "trainer.max_steps=8", "out=run", "resume=true"]
    with signal_at(4):
        timed(*job, code=143)
        timed(
            *job, "optimizer.lr=0.01", code=143
        )  # changed in the first net, stopped in the second
    assert timed(*job, "optimizer.lr=0.001", code=2).refused("0.01 -> 0.001", "has finished")
    timed(*job)
    [resume] = Run("run").record.training.resumes
    assert resume.changes == {"optimizer.lr": [0.02, 0.01]}
    assert Run("run/members/2-transformer").config()["optimizer"]["lr"] == 0.01


@pytest.mark.slow
def test_a_deleted_member_of_a_timed_mixture_trains_for_its_recorded_steps(
    timed, machine, signal_at
):
    Path("short.txt").write_text(prose(60))
    job = [
        *TINY_MIXTURE,
        "data.path=short.txt",
        "model.nets=[lstm,transformer]",
        "budget.minutes=1",
    ]
    with signal_at(4):
        for _ in range(2):  # in each net
            timed(*job, "out=run", "resume=true", code=143)
    shutil.move("run/members/1-lstm", "deleted")
    timed(*job, "out=run", "resume=true")
    assert losses("run/members/1-lstm") == losses("deleted")
    assert losses("deleted")[-1][0] > 20


@pytest.mark.slow
def test_a_timed_mixture_takes_more_nets_for_a_short_text_and_repeats(cli, timed, machine):
    Path("short.txt").write_text(prose(7))
    timed(*TINY_MIXTURE, "data.path=short.txt", "budget.minutes=2", "out=run")
    assert len(Run("run").record.members) > 2
    assert 0.8 * 120 < machine.used < 120
    machine.step_seconds = 7
    repeat(cli, "run")
    assert weight_gap("run", "again") == 0


@pytest.mark.slow
def test_a_mixture_with_no_time_for_a_net_says_why_and_has_none(cli, timed, machine):
    said = timed(*TINY_MIXTURE, "budget.minutes=0.05", "out=run").err
    assert said.index("budget.minutes=0.05 cannot hold") < said.index("no time to train a net")
    assert machine.used == 0
    [member] = Run("run").record.members
    assert member.name == "0-ngram"
    assert cli("eval", "run", "--json").json()["loss"] == pytest.approx(member.loss, abs=1e-5)
    assert cli("report", "run").code == cli("eval", "run", "--adapt").code == 0
    timed(*TINY_MIXTURE, "init_from=run", "trainer.max_steps=1", "out=more")
    assert len(Run.all_in(Run("more").members)) == 3


def test_a_net_that_harms_a_timed_mixture_is_left_out(timed, machine, monkeypatch):
    monkeypatch.setattr(mixture, "_LEAST_TOKENS_TO_JUDGE_A_NET", 0)
    untrained = ["lr_scale=1e-9", "+model.net.head.pointer=false", "data.split=[0.99,0.01]"]
    said = timed(*TINY_MIXTURE, *untrained, "budget.minutes=0.6", "out=run").err
    assert "Leaving out 1-transformer" in said
    assert "cannot hold" not in said
    assert "The first net" not in said
    losses = [Run(each).summary()["validation"]["loss"] for each in ("run", "run/members/0-ngram")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize(("minutes", "warnings"), [(1, 1), (2, 0)])
def test_slow_tokenizing_is_reported(timed, machine, monkeypatch, minutes, warnings):
    def slowly(*arguments, prepare=train.prepare):
        machine.used += 40
        return prepare(*arguments)

    monkeypatch.setattr(train, "prepare", slowly)
    said = timed("model=ngram", "model.order=2", f"budget.minutes={minutes}").err
    assert said.count("`heldout data`") == warnings


@pytest.mark.slow
def test_max_time_as_the_only_limit_gets_the_dropout_of_its_epochs(timed, machine, signal_at):
    def dropout(name, *length):
        with signal_at(0):
            timed(*(e for e in NET if "dropout" not in e), *length, f"out={name}", code=143)
        return Run(name).config()["model"]["dropout"]

    endless = "trainer.max_steps=-1"  # an epoch has about 900 steps, of a second each
    assert dropout("short", endless, "trainer.max_time=00:00:10:00") == 0
    long = dropout("long", endless, "trainer.max_time=00:04:00:00")
    assert long == dropout("counted", "budget.epochs=15") > 0


def test_wrong_settings_of_a_mixture_are_refused_before_any_work(timed):
    for setting, cause in [
        ("+model.net.widht=8", "model.net.width?"),
        ("model.nets=[gru]", "gpt2 or a class"),
        ("model.order=0", "model.order"),
        ("budget.minutes=0", "budget.minutes"),
    ]:
        assert timed("model=mixture", setting, "out=run", code=2).refused(cause)
    both = ["budget.minutes=1", "trainer.max_time=00:00:01:00"]
    assert timed("model=mixture", *both, "out=run", code=2).refused("Leave trainer.max_time out")
    assert not Path("run").exists()


@pytest.mark.slow
def test_two_ranks_agree_on_a_timed_mixture():
    Path("short.txt").write_text(prose(60))
    job = [*TINY_MIXTURE, "model.nets=[lstm,transformer]", "budget.minutes=0.05", "out=run"]
    data = ["data=custom", "data.path=short.txt"]
    finish([*HELDOUT, "train", *data, *job, "trainer=ddp", "trainer.devices=2"])
    assert Run("run").record.training.ranks == 2
    assert len(Run("run").record.members) == 3


@pytest.mark.parametrize(
    ("curve", "phrase"),
    [
        (
            [2.0, 1.8, 1.7, 1.6],
            "still improving. For a better model, train with trainer.max_steps=80",
        ),
        ([2.0, 1.8, 1.9, 2.1], "overfitted after step 20 of 40. Try model.dropout=0.2"),
        ([2.0, 1.8, 1.701, 1.7], None),
    ],
)
def test_the_last_lines_name_the_setting_to_change(curve, phrase):
    run = Run("run")
    run.folder.mkdir()
    run.write_record(RunRecord(kind="training", status="finished"))
    run.write_config({"model": {"dropout": 0.0}, "budget": {"minutes": None}})
    run.write_metrics([{"epoch": i, "step": 10 * i, "val_loss": v} for i, v in enumerate(curve, 1)])
    assert [phrase in line for line in advice.suggestions(run)] == [True] * bool(phrase)
