"""`compile=auto` on a simulated GPU: it compiles where it can, and trains on where it cannot."""

import sys
from pathlib import Path

import pytest
import torch
from gpu.simulated_gpu import simulated_gpu
from support import ROOT, TINY, finish, prose, weight_gap

from heldout.runs.folder import Run
from heldout.training.environment import hardware

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="has a real GPU"),
]
NOTICE = "Training without torch.compile"
JOB = ["compile=auto", "trainer.accelerator=auto", "trainer.max_steps=3", "model.dropout=0.3"]


def no_triton(*_):
    raise RuntimeError("Cannot find a working\ntriton installation.")


def compiler(calls, fails_in):
    """Stands in for torch.compile, which builds the backward pass only when that first runs."""

    def compile(function, **_):
        def compiled(*arguments):
            calls.append(function)
            loss, *rest = no_triton() if fails_in == "forward" else function(*arguments)
            if fails_in == "backward":
                loss.register_hook(no_triton)
            return loss, *rest

        return compiled

    return compile


def test_the_result_is_that_of_plain_training_whether_or_not_the_compiler_works(train, monkeypatch):
    monkeypatch.setattr(hardware, "COMPILE_SECONDS", 0)
    with simulated_gpu():
        train(*JOB, "compile=false", "out=plain")
        for fails_in in ("nothing", "forward", "backward"):
            monkeypatch.setattr(torch, "compile", compiler(calls := [], fails_in))
            lines = train(*JOB, f"out={fails_in}").err.splitlines()
            notices = [line for line in lines if NOTICE in line and "triton" in line]
            assert (len(calls), len(notices)) == ((4, 0) if fails_in == "nothing" else (1, 1))
    assert [weight_gap("plain", each) for each in ("nothing", "forward", "backward")] == [0, 0, 0]
    assert Run("nothing").config()["compile"] == "auto"


ONE_RANK_FAILS = """
import os, runpy, torch
from heldout.training.environment import hardware

def compile(function, **_):
    def compiled(*arguments):
        assert os.environ.get("LOCAL_RANK") != "1", "no compiler on this node"
        print("a compiled step", file=open("compiled.log", "a"))
        return function(*arguments)
    return compiled

torch.compile, hardware.COMPILE_SECONDS = compile, 0
with runpy.run_path({simulator!r})["simulated_gpu"](count=2):
    runpy.run_module("heldout", run_name="__main__")
"""


def test_two_gpus_are_told_of_a_short_text_and_give_up_compiling_together():
    simulator = str(ROOT / "tests/gpu/simulated_gpu.py")
    Path("job.py").write_text(ONE_RANK_FAILS.format(simulator=simulator))
    Path("short.txt").write_text(prose(60))
    job = [*TINY["transformer"], *JOB, "data=custom", "data.path=short.txt"]
    job += ["trainer=ddp", "budget.minutes=5", "out=run"]
    output = finish([sys.executable, "job.py", "train", *job])
    assert output.count(NOTICE) == output.count("cannot use 2 GPUs") == 1
    assert output.index("cannot use 2 GPUs") < output.index("Chosen for")
    assert Path("compiled.log").read_text().count("step") == 1  # the first rank's trial
    assert Run("run").record.training.ranks == 2
