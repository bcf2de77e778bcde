"""`heldout.train` and `heldout.compare`, called in a user's own process."""

import signal
import sys
from pathlib import Path

import pytest
from support import TINY, finish

import heldout
from heldout.runs.folder import Run

HOST = """
import gc, logging, os, random, signal, sys, warnings
import hydra, lightning, numpy, torch
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf
import heldout

def state():
    names = ["", "heldout", "lightning", "lightning.pytorch", "lightning.fabric"]
    return {
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [(g.level, g.handlers[:], g.propagate) for g in map(logging.getLogger, names)],
        "warnings": warnings.filters[:],
        "process": (dict(os.environ), sys.argv[:], os.getcwd(), gc.get_freeze_count()),
        "random": (torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[2]),
        "torch": (torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()),
        "hydra": (GlobalHydra.instance().is_initialized(), OmegaConf.create({"a": "${first:}"}).a),
    }

signal.signal(signal.SIGUSR1, print)
OmegaConf.register_new_resolver("first", lambda: "mine")
with hydra.initialize(version_base=None):
    before = state()
    runs = [heldout.train(*sys.argv[1:], f"seed={s}", f"optimizer.lr=0.0{s}") for s in (1, 2)]
    ranked = heldout.compare(*runs)["runs"]
    print("changed:", [name for name, value in state().items() if value != before[name]])
    print("ranked:", len(ranked), "composed:", hydra.compose(overrides=["+a=1"]))
"""


@pytest.fixture
def job(text_file):
    return ["data=custom", f"data.path={text_file}", *TINY["lstm"]]


@pytest.mark.slow
def test_training_twice_leaves_the_process_as_it_was(job):
    Path("host.py").write_text(HOST)
    output = finish([sys.executable, "host.py", *job, "trainer.deterministic=true"])
    assert "changed: []" in output
    assert "ranked: 2 composed: {'a': 1}" in output


def test_a_sweep_returns_its_folder_and_compare_what_the_command_prints(text_file, cli):
    job = ["data=custom", f"data.path={text_file}", "model=ngram", "sample_tokens=0"]
    folder = heldout.train("--multirun", *job, "model.order=2,3")
    assert heldout.compare(folder) == cli("compare", folder, "--json").json()
    with pytest.raises(heldout.HeldoutError, match="argument of its own"):
        heldout.compare([folder])
    assert heldout.train(*job, "out=one") == Path("one")


def test_mistakes_raise_and_an_interrupt_saves_first(job, signal_at):
    for overrides, message in [
        (["model.widht=3"], "model.widht"),
        (["trainer=ddp", "trainer.devices=2"], "torchrun"),
        (["--multirun", "model.width=0,0"], "failed"),
    ]:
        with pytest.raises(heldout.HeldoutError, match=message):
            heldout.train(*job, *overrides)
    with signal_at(3, signal.SIGINT), pytest.raises(KeyboardInterrupt):
        heldout.train(*job, "out=run")
    assert Run("run").checkpoint.exists()
    assert Run(heldout.train("out=run", "resume=true")).finished
