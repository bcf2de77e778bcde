"""`heldout try`: its rule on simulated losses, and its loop on n-grams and tiny nets."""

import csv
import json
import re
import runpy
import shlex
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from support import HELDOUT, ROOT, finish, prose, snapshot

import heldout
from heldout.studies import attempts
from heldout.support.errors import Diverged

NET = ["model=llama", "+model.block._target_=mine.Block", "trainer.accelerator=cpu"]
NET += ["model.width=16", "model.layers=1", "model.heads=2", "model.context=8", "batch_size=8"]
NET += ["data=custom", "data.path=my.txt", "data.split=[0.8,0.1,0.1]", "lr_scale=0.3"]
NET += ["trainer.max_steps=6"]
NGRAM = ["model=ngram", "model.order=1", "data=custom", "data.path=my.txt"]
BLOCK = """import heldout

class Block(heldout.Block):
    def forward(self, x):
        return {}
"""
PLAIN = BLOCK.format("super().forward(x)")
SEEDED = """
import torch

class Part(heldout.Block):
    def __init__(self, *arguments, seed=torch.manual_seed, **settings):
        seed(7)
        super().__init__(*arguments, **settings)

class Net(heldout.Llama):
    def __init__(self, vocab_size, **settings):
        torch.manual_seed(137)
        super().__init__(vocab_size, **settings)
"""


@pytest.fixture(autouse=True)
def text(monkeypatch, work_in_a_temporary_folder):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    Path("my.txt").write_text(prose(1500))


def ledger(folder="loop"):
    with Path(folder, "attempts.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def loss_of(run, split="validation"):
    return json.loads(Path(run, "summary.json").read_text())[split]["loss"]


def test_the_rule_seldom_keeps_luck_and_finds_a_gain_of_three_spreads():
    loop = runpy.run_path(str(ROOT / "scripts/benchmark_attempts.py"))["simulated_loop"]
    random = np.random.default_rng(0)
    kept, runs, covered = np.mean([loop(random, [0] * 40) for _ in range(12)], (0, 1))
    assert (kept < 0.025, runs < 2, covered > 0.95) == (True, True, True)
    # The first attempt knows least about the spread, and one after a winner faces lucky seeds.
    for before in [], [2]:
        assert np.mean([loop(random, [*before, 3])[-1][0] for _ in range(60)]) > 0.85
    assert all(loop(random, [-10])[0][:2] == (False, 1) for _ in range(20))


def test_a_loop_keeps_a_gain_discards_a_loss_and_inherits_settings(cli, undrawn):
    first = cli("try", "loop", *NGRAM, "--json").json()
    assert (first["outcome"], first["difference"], first["ci95"]) == ("baseline", None, None)
    kept = heldout.attempt("loop", "model.order=3", note="=SUM(1)\n<b>")
    expected = loss_of("loop/1/seed-1000") - loss_of("loop/0/seed-0")
    assert kept["outcome"] == "kept"
    assert kept["ci95"][0] < kept["difference"] == pytest.approx(expected)
    assert kept["ci95"][1] < 0
    lost = cli("try", "loop", "model.order=2", "--note", "--fewer", "--json").json()
    assert (lost["outcome"], lost["runs"], lost["against"]) == ("discarded", 1, 1)
    assert lost["ci95"][0] > 0
    assert lost["best"]["overrides"] == [*NGRAM[:1], *NGRAM[2:], "model.order=3"]
    same = cli("try", "loop")
    assert same.out.splitlines()[-1].endswith("discarded.")

    rows = ledger()
    assert [row["outcome"] for row in rows] == ["baseline", "kept", "discarded", "discarded"]
    assert [row["note"] for row in rows] == ["", "'=SUM(1)\n<b>", "'--fewer", ""]
    assert (rows[1]["overrides"], rows[3]["runs"]) == ("model.order=3", "0")
    assert rows[3]["loss"] == rows[1]["loss"]
    assert float(rows[1]["ci95_high"]) == kept["ci95"][1]
    assert cli("report", "loop", "--figures", "figures").code == 0
    with Path("figures/attempts.csv").open(newline="") as file:
        drawn = {int(row["attempt"]): row["measured"] for row in csv.DictReader(file)}
    assert drawn == {index: row["loss"] for index, row in enumerate(rows)}
    assert "=SUM(1)\n&lt;b&gt;" in Path("report.html").read_text()
    assert not Path("loop/final").exists()
    [row] = heldout.compare("loop")["differences"]
    assert row["difference"] == pytest.approx(expected)
    assert cli("eval", "loop", "--split", "test").refused("data.split")


@pytest.mark.slow
def test_a_mistake_leaves_no_row_and_harms_nothing(cli):
    assert cli("try", "loop", *NGRAM, "model.ordr=2").refused("model.order")
    assert cli("try", "loop", "--note", "next").refused("baseline")
    assert cli("try", *NGRAM).refused("folder")
    assert cli("try", ".", *NGRAM).refused("my.txt")
    assert cli("try", "loop", *NGRAM, "--json").json()["attempt"] == 0
    before = snapshot("loop")
    for override in "seed=1", "validation.window=8", "data.score_repeats=true", "out=other":
        assert cli("try", "loop", override).refused(override.partition("=")[0])
    assert cli("try", "loop", "data.split=[0.5,0.5]").refused("validation text")
    text = Path("my.txt").read_text()
    Path("more.txt").write_text(text[-len(text) // 50 :])
    more = "+data.sources.more.path=more.txt", "+data.sources.more.split=[1,0]"
    assert cli("try", "loop", *more).refused("% of the validation text")
    with FileLock("loop/.lock"):
        assert cli("try", "loop", "model.order=2").refused("loop")
    Path("my.txt").write_text(prose(1500, seed=1))
    assert cli("try", "loop", "model.order=2").refused("text")
    assert snapshot("loop") == before
    Path("my.txt").write_text(text)
    Path("more.txt").write_text(prose(300, seed=2))
    assert cli("try", "loop", *more, "--json").json()["loss"]


@pytest.mark.slow
def test_every_failure_is_a_row_and_the_loop_goes_on(cli, signal_at):
    def attempt(code, *overrides):
        Path("mine.py").write_text(code)
        result = cli("try", "loop", *overrides, "--json").json()
        assert Path("mine.py").read_text() == code
        return result

    assert "SyntaxError" in attempt("def (", *NET)["error"]
    assert cli("compare", "loop").refused("baseline")
    assert attempt(PLAIN)["outcome"] == "baseline"  # with the overrides of the call that failed
    assert "future" in attempt(BLOCK.format("x + x.mean(1, keepdim=True)"))["error"]
    assert "mine.py, line 1" in attempt("raise SystemExit")["error"]
    assert "diverged" in attempt(PLAIN, "optimizer.lr=1e9")["error"]
    assert "own seed" in attempt(PLAIN + SEEDED, "model._target_=mine.Net")["error"]
    assert "own seed" in attempt(PLAIN + SEEDED, "+model.block._target_=mine.Part")["error"]
    with signal_at(3, signal.SIGTERM):
        assert cli("try", "loop", "lr_scale=2").code == 128 + signal.SIGTERM
    Path("mine.py").write_text("import os\nos._exit(9)")
    finish([*HELDOUT, "try", "loop"], code=9)
    last = attempt(BLOCK.format("print(1) or x * 0"), "lr_scale=0.001")
    assert (last["outcome"], last["runs"], last["best"]["attempt"]) == ("discarded", 1, 1)

    rows = ledger()
    assert [row["outcome"] for row in rows] == ["failed", "baseline", *["failed"] * 7, "discarded"]
    assert "+        return x + x.mean" in Path(rows[2]["diff"]).read_text()
    assert Path(last["best"]["code"], "mine.py").read_text() == PLAIN
    assert sorted(each.name for each in Path().iterdir()) == ["loop", "mine.py", "my.txt"]


@pytest.mark.slow
def test_later_seeds_come_from_the_saved_code_and_the_total_from_fresh_ones(
    cli, monkeypatch, tmp_path
):
    versions = [BLOCK.format(f"super().forward(x * {scale})") for scale in (1, 1.01, 1.02)]
    Path("mine.py").write_text(versions[0])
    heldout.attempt("loop", *NET)
    monkeypatch.syspath_prepend(tmp_path)
    __import__("mine")  # so this process holds a version that is about to be outdated
    for version, steps in zip(versions[1:], [18, 54], strict=True):
        Path("mine.py").write_text(version)
        result = heldout.attempt("loop", f"trainer.max_steps={steps}")
        assert result["outcome"] == "kept"
    del sys.modules["mine"]
    assert re.findall(r"([\d.]+) times the FLOPs", result["sentence"]) == ["3.0", "9.0"]
    picked = json.loads(Path("loop/1/attempt.json").read_text())
    assert len(picked["seeds"]) >= picked["picked_on"] + 2
    assert result["runs"] == len([*Path("loop").glob("[12]/seed-*")]) - picked["picked_on"]
    later = [loss_of(f"loop/1/seed-{n}") for n in picked["seeds"][picked["picked_on"] :]]
    assert result["difference"] == pytest.approx(result["loss"] - np.mean(later))

    Path("mine.py").write_text("raise ValueError")
    with monkeypatch.context() as stranger:
        stranger.setenv("HELDOUT_CACHE", str(tmp_path / "another-cache"))
        for command in "try", "compare", "eval":
            assert cli(command, "loop").refused("trust")
    gain = cli("eval", "loop", "--split", "test", "--json").json()["gain"]
    means = [np.mean([loss_of(e, "test") for e in Path("loop/final", n).iterdir()]) for n in "02"]
    assert gain["differences"][0]["difference"] == pytest.approx(means[1] - means[0])
    for saved in Path("loop").glob("**/seed-*/code/mine.py"):
        assert saved.read_text() == versions[int(saved.parents[2].name)]
    decided = [each.name for each in Path("loop").glob("[0-9]/seed-*")]
    assert len({*decided}) == len(decided)
    assert {*decided}.isdisjoint(each.name for each in Path("loop/final").glob("*/seed-*"))
    imports = finish([sys.executable, "-X", "importtime", *HELDOUT[1:], "compare", "loop"])
    assert not re.search(r"\| +torch$", imports, re.M)


@pytest.mark.slow
def test_a_best_that_has_changed_is_never_charged_to_the_attempt(cli):
    code = BLOCK.format("super().forward(x) * float(pathlib.Path('.gain').read_text())")
    Path("mine.py").write_text(f"import pathlib\n{code}")
    Path(".gain").write_text("1")  # hidden, so that only the losses show its edit
    heldout.attempt("loop", *NET)
    assert heldout.attempt("loop", "trainer.max_steps=18", "lr_scale=5")["outcome"] == "kept"
    assert "mine.py" in heldout.attempt("loop")["sentence"]
    before = Path("loop/1/attempt.json").read_text()
    for gain in "0", "crash":
        Path(".gain").write_text(gain)
        result = cli("try", "loop", "~model.block._target_", "trainer.max_steps=54")
        assert (result.code, len(ledger()), Path("loop/3").exists()) == (2, 3, False)
        assert Path("loop/1/attempt.json").read_text() == before
        assert len([*Path("loop/1").glob("*/summary.json")]) == len(json.loads(before)["seeds"])


@pytest.mark.slow
def test_the_least_edit_to_a_file_that_the_best_reads_is_refused(cli, monkeypatch):
    gain = "float(pathlib.Path('gain.txt').read_text()) * importlib.import_module('late').GAIN"
    code = BLOCK.format(f"print(1, file=open('log.txt', 'a')) or super().forward(x) * {gain}")
    Path("mine.py").write_text(f"import importlib, pathlib\n{code}")
    contents = {"gain.txt": "1.0", "late.py": "GAIN = 1.0"}
    for name, content in contents.items():
        Path(name).write_text(content)
    monkeypatch.syspath_prepend(Path.cwd())
    assert heldout.attempt("loop", *NET)["outcome"] == "baseline"
    del sys.modules["late"]  # as in a new process
    assert heldout.attempt("loop", "trainer.max_steps=18", "lr_scale=5")["outcome"] == "kept"
    for name, content in contents.items():
        Path(name).write_text(f"{content}001")
        assert cli("try", "loop", "lr_scale=1").refused(name)
        assert cli("compare", "loop").refused(name)
        Path(name).write_text(content)
    assert heldout.attempt("loop", "lr_scale=0.001")["outcome"] == "discarded"  # the log may grow
    assert len(ledger()) == 3
    del sys.modules["late"]


@pytest.mark.slow
def test_a_divergence_of_the_best_is_passed_over(monkeypatch):
    def train(job, real=attempts.train.train):
        if job.config.seed == 1002:  # the first seed of attempt 1 after it was kept
            Path(job.config.out).mkdir()
            raise Diverged("The loss diverged.")
        return real(job)

    monkeypatch.setattr(attempts.train, "train", train)
    heldout.attempt("loop", *NGRAM)
    assert [heldout.attempt("loop", f"model.order={n}")["outcome"] for n in (2, 3)] == ["kept"] * 2
    assert json.loads(Path("loop/1/attempt.json").read_text())["seeds"][:3] == [1000, 1001, 1003]


@pytest.mark.slow
def test_under_a_clock_only_this_calls_seeds_of_the_best_count():
    Path("mine.py").write_text(PLAIN)
    heldout.attempt("loop", *NET, "trainer.max_time=00:00:10:00")
    result = heldout.attempt("loop", "lr_scale=0.001")
    assert (result["outcome"], result["runs"]) == ("discarded", 3)
    fresh = [loss_of(f"loop/0/seed-{n}") for n in (3, 4)]
    assert result["difference"] == pytest.approx(result["loss"] - np.mean(fresh))


@pytest.mark.slow
def test_an_lstm_is_judged_with_the_window_of_the_transformer_before_it(cli):
    shared = [each for each in NET if not each.startswith(("model", "+model", "lr_scale"))]
    heldout.attempt("loop", *shared, "model=llama", "model.width=16", "model.context=8")
    result = heldout.attempt("loop", "model=lstm", "trainer.max_steps=40")
    assert result["outcome"] == "kept"
    runs = Path("loop/1").glob("seed-*")
    flags = "--window", 8, "--stride", 4, "--json"
    losses = [cli("eval", each, *flags).json()["loss"] for each in runs]
    assert result["loss"] == pytest.approx(np.mean(losses))
    assert heldout.compare("loop")["differences"][0]["verdict"] == "better"


@pytest.mark.slow
def test_the_manuals_commands_run(cli, undrawn):
    page, results = (ROOT / "docs/try.md").read_text("utf-8"), []
    short = [each for each in NET if not each.startswith(("model=", "+model."))]
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page, re.S):
        if language == "python":
            is_method = block.startswith(" ")
            Path("mine.py").write_text(PLAIN.partition("    def")[0] * is_method + block)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "cp":
                shutil.copy(*arguments)
            else:
                results.append(cli(*arguments, *([] if results else short)))
    assert [each.code for each in results] == [0] * 5, [each.err for each in results]
    rows = ledger("runs/loop")
    assert [row["note"] for row in rows] == ["", "parallel attention and MLP", "wider"]
    assert all(row["loss"] for row in rows)
    assert "+        return x + self.attention(" in Path(rows[1]["diff"]).read_text()
