"""Real CPU processes, over gloo on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import HELDOUT, TINY, finish, losses, metrics, prose, started, wait_for, weight_gap

from heldout import TextDataModule
from heldout.runs.folder import Run


def job(kind, text, *overrides):
    return ["train", "data=custom", f"data.path={text}", *TINY[kind], "trainer=ddp", *overrides]


def assert_same_course(first, second):
    assert [row["val_tokens"] for row in metrics(first)] == [
        row["val_tokens"] for row in metrics(second)
    ]
    for ours, theirs in zip(losses(first), losses(second), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
def test_three_ranks_with_uneven_shares_and_one_validation_span(train, cli, as_nccl):
    Path("short.txt").write_text(prose(30))
    train("data.path=short.txt", "batch_size=7", "out=one", model="lstm")
    output = finish(
        [*HELDOUT, *job("lstm", "short.txt", "trainer.devices=3", "batch_size=7", as_nccl)]
    )
    [run] = Path("runs").iterdir()
    left = [path.stat().st_mtime for path in Path().glob("left-*")]
    assert len(left) == 3
    assert max(left) <= (run / "summary.json").stat().st_mtime
    assert output.count("Validation on") == 1
    assert_same_course("one", run)
    best = min(row["val_loss"] for row in metrics(run))
    assert cli("eval", run, "--json").json()["loss"] == pytest.approx(best, abs=1e-5)


@pytest.fixture
def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    return [sys.executable, "-m", "torch.distributed.run", *address]


# Python imports this first, so its handler is the last to run.
COUNT_THREADS = """
import atexit, contextlib, os, pathlib

def count(when):
    if "RANK" in os.environ:
        threads = 0
        for name in pathlib.Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                threads += "gloo" in name.read_text()
        pathlib.Path(f"{when}-{os.environ['RANK']}").write_text(str(threads))

atexit.register(count, "exit")
"""


@pytest.fixture
def gloo_threads(monkeypatch):
    """Their number on each rank. One that outlives Python aborts the process now and then."""
    Path("sitecustomize.py").write_text(COUNT_THREADS)
    monkeypatch.setenv("PYTHONPATH", ".", prepend=os.pathsep)
    return lambda when: [int(Path(f"{when}-{rank}").read_text()) for rank in (0, 1)]


@pytest.mark.slow
def test_two_torchrun_nodes_follow_one_process(
    train, cli, text_file, own_cache, torchrun, gloo_threads
):
    def node(rank):
        arguments = job("transformer", text_file, "out=two")
        return [*torchrun, "--nnodes=2", f"--node-rank={rank}", "-m", "heldout", *arguments]

    with started(node(0)) as first:
        finish(node(1))
        output = first.communicate(timeout=60)[0]
        assert first.returncode == 0, output
    assert gloo_threads("exit") == [0, 0]
    assert len(list(own_cache.glob("tokenizers/[!.]*"))) == 1
    train("out=one")
    assert_same_course("one", "two")
    assert Run("two").record.training.ranks == 2
    assert Run("two").record.training.code == Run("one").record.training.code
    assert cli("eval", "two", "--json").json()["loss"] == pytest.approx(
        losses("two")[0][2], abs=1e-5
    )


TRAIN_TWICE = """
import sys
import heldout, sitecustomize, torch.distributed as dist

for out in ("first", "second"):
    heldout.train(*sys.argv[1:], f"out={out}")
    dist.barrier()
sitecustomize.count("trained")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
def test_a_script_under_torchrun_trains_twice_and_keeps_only_the_default_group(
    text_file, torchrun, gloo_threads
):
    Path("script.py").write_text(TRAIN_TWICE)
    finish([*torchrun, "--nproc-per-node=2", "script.py", *job("lstm", text_file)[1:]])
    assert weight_gap("first", "second") == 0
    assert [2 * left for left in gloo_threads("exit")] == gloo_threads("trained") != [0, 0]


@pytest.mark.slow
def test_a_signal_to_one_rank_stops_all_and_resumes_exactly(train, text_file):
    settings = ["trainer.max_steps=40", "trainer.val_check_interval=10", "model.dropout=0.2"]
    settings += ["validation.max_tokens=100"]
    settings += ["trainer.accumulate_grad_batches=2", "resume=true"]
    command = [*HELDOUT, *job("lstm", text_file, "trainer.devices=2", *settings)]
    finish([*command, "out=straight"])
    with started([*command, "out=run"]) as process:
        wait_for(lambda: Path("run/metrics.jsonl").exists() or process.poll() is not None)
        [child] = subprocess.check_output(["pgrep", "-P", str(process.pid)]).split()
        os.kill(int(child), signal.SIGUSR1)
        assert process.wait(30) == 128 + signal.SIGUSR1
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    shutil.copytree("run", "on-one-rank")
    assert "Resuming" in finish([*command, "out=run"])
    assert weight_gap("run", "straight") == 0
    assert losses("run") == losses("straight")
    train(*settings, "trainer.devices=1", "out=on-one-rank", model="lstm")
    assert losses("on-one-rank")[-1] == pytest.approx(losses("straight")[-1], abs=0.05)


# Counts what ten steps read back from tensors, and their collectives.
# `Centred` has a buffer that each rank changes in its own way.
COUNT = """
import collections, json, pathlib, traceback
import heldout, lightning, torch
from torch.utils._python_dispatch import TorchDispatchMode

READS = {"_local_scalar_dense", "nonzero", "masked_select", "bincount", "equal", "_unique2"}

class Counter(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in READS or func.namespace == "c10d":
            files = [each.filename for each in traceback.extract_stack()[:-1]]
            is_gradient = name == "allreduce_" and not any("ranks.py" in e for e in files)
            is_gradient &= any(each.endswith("torch/autograd/graph.py") for each in files)
            self.seen["gradients" if is_gradient else name] += 1
        return func(*args, **(kwargs or {}))

class Count(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.global_step, batch.micro_batch) == (3, 0):
            self.counter = Counter().__enter__()
            self.counter.seen = collections.Counter()
        if (trainer.global_step, batch.micro_batch) == (13, 0):
            self.counter.__exit__(None, None, None)

    def on_validation_batch_end(self, trainer, module, *_):
        found = {name: count / 10 for name, count in self.counter.seen.items()}
        state = [each.sum().item() for each in module.network.state_dict().values()]
        file = pathlib.Path(f"{trainer.default_root_dir}-{trainer.global_rank}.json")
        file.write_text(json.dumps([found, state]))

class Centred(heldout.Transformer):
    def __init__(self, vocab_size, **settings):
        super().__init__(vocab_size, **settings)
        self.register_buffer("mean", torch.zeros(self.width))

    def forward(self, tokens, state=None):
        hidden, state = super().forward(tokens, state)
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * hidden.detach().mean((0, 1))
        return hidden if self.training else hidden - self.mean, state

if __name__ == "__main__":
    import sys
    for out, overrides in json.loads(sys.argv[1]).items():
        heldout.train(*overrides, "+callbacks.count._target_=count.Count", f"out={out}")
"""


@pytest.mark.slow
def test_a_step_reads_no_tensor_and_has_one_collective_besides_the_gradients(text_file, torchrun):
    plain = job("transformer", text_file, "trainer.max_steps=14", "validation.max_tokens=100")[1:]
    clocks = ["trainer.max_time=01:00:00:00", "trainer.val_check_interval=00:01:00:00"]
    jobs = {
        "timed": [*plain, *clocks, "trainer.accumulate_grad_batches=2", "logger=csv"],
        "centred": [*plain, "model._target_=count.Centred"],
    }
    Path("count.py").write_text(COUNT)
    finish([*torchrun, "--nproc-per-node=2", "count.py", json.dumps(jobs)])
    for out in jobs:
        first, second = (json.loads(Path(f"{out}-{rank}.json").read_text()) for rank in (0, 1))
        assert first == second  # the counts, and every weight and buffer
        counts = first[0]
        assert counts.pop("gradients") >= 1
        assert (counts.pop("broadcast_", 0) > 0) == (out == "centred")
        assert counts == {"allreduce_": 1}, out


# So small a net has one bucket of gradients, and DDP would leave its graph whole.
COMPILED = """
import functools, sys
import heldout, torch, torch.distributed as dist

dist._DEFAULT_FIRST_BUCKET_BYTES = 1000
torch.compile = functools.partial(torch.compile, backend="aot_eager")  # it needs no C++ compiler
for compile in ("false", "true"):
    heldout.train(*sys.argv[1:], f"compile={compile}", f"out={compile}-run")
    dist.barrier()
counters = torch._dynamo.utils.counters
assert counters["stats"]["unique_graphs"] == 1 < counters["aot_autograd"]["ok"], counters
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_compiled_ranks_learn_what_plain_ones_do(torchrun):
    Path("short.txt").write_text(prose(60))
    Path("script.py").write_text(COMPILED)
    settings = ["tokenizer=word", "model.head.cutoffs=[4,12]", "batch_size=5"]
    settings += ["trainer.max_steps=4", "trainer.accumulate_grad_batches=2"]
    ddp = "{_target_:lightning.pytorch.strategies.DDPStrategy,bucket_cap_mb:0.01}"
    arguments = job("transformer", "short.txt", *settings, f"trainer.strategy={ddp}")[1:]
    finish([*torchrun, "--nproc-per-node=2", "script.py", *arguments])
    assert_same_course("false-run", "true-run")
    assert weight_gap("false-run", "true-run") < 1e-4


def test_ranks_and_steps_draw_different_dropout_masks():
    first = next(iter(TextDataModule([prose(30)]).train_dataloader()))

    def mask(rank, step):
        batch = replace(first, step=step)
        batch.seed_torch(seed=0, earlier_steps=0, rank=rank, stream=0)
        return tuple(torch.nn.functional.dropout(torch.ones(64)).tolist())

    assert len({mask(0, 0), mask(0, 0), mask(1, 0), mask(0, 1)}) == 3


# In place of NCCL, whose ranks wait for each other when they end the group, at exit if not before.
AS_NCCL = """
import atexit, os, pathlib, time
import lightning, torch.distributed as dist

def destroy(group=None, *, destroy=dist.destroy_process_group):
    if group is not None:
        destroy(group)
    elif dist.is_initialized():
        pathlib.Path(f"left-{dist.get_rank()}").touch()
        while len(list(pathlib.Path().glob("left-*"))) < dist.get_world_size():
            time.sleep(0.01)
        destroy()

dist.destroy_process_group = destroy

class AsNccl(lightning.Callback):
    def __init__(self, failing_rank=None):
        self.failing_rank = failing_rank

    def setup(self, trainer, module, stage):
        atexit.register(destroy)

    def on_train_batch_end(self, trainer, *_):
        assert (trainer.global_rank, trainer.global_step) != (self.failing_rank, 3), "on purpose"
"""


@pytest.fixture
def as_nccl(monkeypatch):
    Path("as_nccl.py").write_text(AS_NCCL)
    monkeypatch.setenv("PYTHONPATH", ".", prepend=os.pathsep)
    return "+callbacks.nccl._target_=as_nccl.AsNccl"


@pytest.mark.slow
def test_a_failure_on_rank_0_alone_ends_every_rank(text_file, as_nccl):
    settings = [as_nccl, "+callbacks.nccl.failing_rank=0", "trainer.devices=2", "out=run"]
    assert "on purpose" in finish([*HELDOUT, *job("lstm", text_file, *settings)], code=1)
    assert Run("run").record.status == "failed"


@pytest.mark.slow
def test_tasks_of_srun_inside_salloc_train_one_run_or_all_end(train, text_file):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        step = {"MASTER_PORT": str(probe.getsockname()[1]), "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= {"SLURM_JOB_NAME": "interactive", "SLURM_STEP_ID": "0", "SLURM_NODEID": "0"}
    step |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
    first, second = (
        os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"
    )
    command = [*HELDOUT, *job("transformer", text_file, "out=two")]
    with Run("two").locked(), started(command, env=second) as other:
        assert "Another job" in finish(command, code=2, env=first)
        assert other.wait(60) == 2
    with started(command, env=second) as other:
        finish(command, env=first)
        assert other.wait(60) == 0
    train("out=one")
    assert_same_course("one", "two")


SIGNAL_IN_VALIDATION = """
import signal, lightning
from heldout.training.validation import ExactLoss

class Send(lightning.Callback):
    def setup(self, trainer, module, stage):
        if trainer.global_rank == 1:
            total = ExactLoss._total
            ExactLoss._total = lambda *a: signal.raise_signal(NUMBER) or total(*a)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_to_one_rank_before_the_first_step_stops_all(train, number):
    train("out=parent", model="lstm")
    Path("sending.py").write_text(f"{SIGNAL_IN_VALIDATION}\nNUMBER = {number:d}")
    ranks = "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2", "budget.steps=2"
    own = "init_from=parent", "+callbacks.s._target_=sending.Send", "out=run"
    assert "Traceback" not in finish([*HELDOUT, "train", *ranks, *own], 128 + number)
    assert Run("run").record.status == "interrupted"
