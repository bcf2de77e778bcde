"""The shipped job script under a real SLURM, which this test starts on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import HELDOUT, ROOT, TINY, finish, losses, started, wait_for, weight_gap

from heldout.runs.folder import Run

pytestmark = pytest.mark.slurm

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=localhost Default=YES PriorityTier=1
PartitionName=grace Nodes=localhost PriorityTier=1 GraceTime=600
PartitionName=high Nodes=localhost PriorityTier=2
"""


def output(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


def soon(condition, seconds=300):
    """Waits like `wait_for`, but spares SLURM a hundred queries a second."""
    wait_for(lambda: condition() or time.sleep(0.5), seconds)


def state(job):
    """Returns a job's state, and how often it has been requeued."""
    name, restarts = output(
        "squeue", "-h", "-t", "all", "-j", job, "-O", "State,RestartCnt"
    ).split()
    return name, int(restarts)


def preempt():
    output("sbatch", "--partition=high", "--ntasks=2", "--wrap=sleep 1")


@pytest.fixture
def slurm(monkeypatch):
    with tempfile.TemporaryDirectory() as home, ExitStack() as daemons:
        Path(home, "key").write_bytes(os.urandom(128))
        Path(home, "slurm.conf").write_text(CONFIGURATION.format(home=home))
        monkeypatch.setenv("SLURM_CONF", f"{home}/slurm.conf")
        monkeypatch.setenv("HELDOUT", str(Path(sys.executable).with_name("heldout")))
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        places = [
            f"--{name}={home}/{file}"
            for name, file in [
                ("socket", "munge.socket"),
                ("key-file", "key"),
                ("pid-file", "munge.pid"),
                ("seed-file", "seed"),
            ]
        ]
        daemons.enter_context(started(["munged", "--foreground", "--force", *places]))
        wait_for(Path(home, "munge.socket").exists, 20)
        daemons.enter_context(started(["slurmctld", "-D"]))
        daemons.enter_context(started(["slurmd", "-D", "-N", "localhost"]))
        soon(lambda: output("sinfo", "-h", "-o", "%t") == "idle", 60)
        yield
        output("scancel", "--user=root")
        soon(lambda: not output("squeue", "-h"), 60)


def test_a_job_survives_preemption_and_its_time_limit(slurm, text_file):
    settings = ["data=custom", f"data.path={text_file}", *TINY["lstm"], "model.dropout=0.2"]
    settings += ["trainer.max_steps=800", "trainer.val_check_interval=100"]
    job = output(
        "sbatch", "--parsable", "--ntasks-per-node=2", ROOT / "scripts/train.sbatch", *settings
    )
    run = Run(f"runs/slurm-{job}")

    wait_for(run.metrics)
    preempt()
    wait_for(lambda: run.record.status == "interrupted", 60)
    rows = len(run.metrics())
    wait_for(lambda: len(run.metrics()) > rows + 1, 300)
    output("scancel", f"--signal={signal.SIGUSR1.name}", job)  # as sent ahead of the time limit
    soon(lambda: run.finished and not output("squeue", "-h"), 300)

    log = Path(f"slurm-{job}.out").read_text()
    assert re.findall(r"Stopped by (\w+)", log) == ["SIGTERM", "SIGUSR1"], log
    assert "Restarts=2" in output("scontrol", "show", "job", job)
    finish([*HELDOUT, "train", *settings, "trainer=ddp", "trainer.devices=2", "out=straight"])
    assert weight_gap(run.folder, "straight") == 0
    assert losses(run.folder) == losses("straight")


# A user's own net. It trains slowly while the file `slow` exists, so a test can catch it training.
OWN_NET = """
import pathlib, time
import heldout

class Mine(heldout.LSTM):
    def forward(self, tokens, state=None):
        time.sleep(0.3 * (self.training and pathlib.Path("slow").exists()))
        return super().forward(tokens, state)
"""


@pytest.fixture
def own_net(text_file):
    Path("mine.py").write_text(OWN_NET)
    Path("slow").touch()
    settings = ["data=custom", f"data.path={text_file}", *TINY["lstm"], "model._target_=mine.Mine"]
    settings += ["model.dropout=0.2", "trainer.max_steps=150", "trainer.val_check_interval=10"]
    return [*settings, "validation.max_tokens=100"]


def submit(*arguments):
    return output("sbatch", "--parsable", "--partition=grace", *arguments)


def test_a_job_that_exits_in_its_grace_time_comes_back_with_the_code_that_it_began_with(
    slurm, own_net
):
    job = submit("--ntasks-per-node=2", ROOT / "scripts/train.sbatch", *own_net, "out=run")
    wait_for(Run("run").metrics)
    Path("mine.py").write_text(OWN_NET.replace("return", "raise"))
    preempt()
    wait_for(lambda: Run("run").record.status == "interrupted", 60)
    Path("slow").unlink()
    soon(lambda: not output("squeue", "-h"))
    assert state(job) == ("COMPLETED", 1), Path(f"slurm-{job}.out").read_text()
    Path("mine.py").write_text(OWN_NET)
    finish([*HELDOUT, "train", *own_net, "trainer=ddp", "trainer.devices=2", "out=straight"])
    assert weight_gap("run", "straight") == 0


# What stands in for heldout: it takes 5 seconds to save after a signal, and exits as heldout does.
SLOW_TO_SAVE = """#!/bin/bash
for name in TERM USR1; do trap "touch saving; sleep 5; exit $((128 + $(kill -l $name)))" $name; done
touch training
while true; do sleep 0.1; done
"""


@pytest.mark.parametrize(
    ("events", "end"),
    [
        (["scancel"], "CANCELLED"),
        (["scancel --signal=TERM"], "FAILED"),
        (["preempt", "scancel"], "CANCELLED"),
        (["scancel --signal=USR1", "scancel"], "CANCELLED"),
    ],
    ids=str,
)
def test_scancel_ends_a_job_even_while_it_saves(slurm, monkeypatch, events, end):
    Path("stand-in").write_text(SLOW_TO_SAVE)
    Path("stand-in").chmod(0o755)
    monkeypatch.setenv("HELDOUT", "./stand-in")
    job = submit(ROOT / "scripts/train.sbatch")
    wait_for(Path("training").exists)
    for event in events:
        preempt() if event == "preempt" else output(*event.split(), job)
        wait_for(Path("saving").exists)
    soon(lambda: not output("squeue", "-h"), 60)
    assert state(job) == (end, 0)


@pytest.mark.parametrize(
    "command",
    [
        ["train", "--multirun", "seed=0,1"],
        ["study", "--change", "model.dropout=0.1", "--seeds", "2", "--tune", "none"],
    ],
    ids=["sweep", "study"],
)
def test_a_submitit_job_that_exits_in_its_grace_time_comes_back(slurm, own_net, command):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=grace"]
    launcher += ["hydra.launcher.cpus_per_task=2"]  # so that one job of the array runs at a time

    def runs():
        return [Run(file.parent) for file in Path("all").rglob("metrics.jsonl")]

    with started([*HELDOUT, *command, *own_net, *launcher, "out=all"]) as process:
        soon(lambda: runs() or process.poll() is not None)
        assert runs(), process.communicate()[0]
        [run] = runs()
        preempt()
        wait_for(lambda: run.record.status == "interrupted", 60)
        Path("slow").unlink()
        assert process.wait(400) == 0, process.communicate()[0]
    soon(lambda: not output("squeue", "-h"))
    assert state(run.record.job) == ("COMPLETED", 1)
    [log] = Path("all").rglob(f"{run.record.job}_0_log.out")
    assert log.read_text().count("Requeued job") == 1  # by the job, well within its grace time
    assert all(each.finished for each in runs())


def test_scancel_ends_a_submitit_job(slurm, own_net):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.partition=grace"]
    run = Run("sweep/0")
    with started([*HELDOUT, "train", "--multirun", *own_net, *launcher, "out=sweep"]):
        wait_for(run.metrics)
        output("scancel", run.record.job)
        soon(lambda: not output("squeue", "-h"), 60)
    assert (state(run.record.job), run.record.status) == (("CANCELLED", 0), "interrupted")


# What a user types, with HELDOUT in the place of the command. `script` gives it a terminal.
IN_A_SHELL = "echo '{}; exit' | script -qec 'srun -n2 --pty sh' /dev/null"
WAYS = {
    "salloc srun": "salloc -n2 srun HELDOUT",
    "salloc": "salloc -n2 HELDOUT trainer.devices=2",
    "srun --pty": "script -qec 'srun -n2 --pty HELDOUT' /dev/null",
    "srun --pty shell": IN_A_SHELL.format("HELDOUT trainer.devices=2"),
    "srun in that shell": IN_A_SHELL.format("srun --overlap HELDOUT"),
    "sbatch": "sbatch --wait -n2 --job-name=bash --wrap 'srun HELDOUT'",
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_start_two_ranks_trains_one_run(slurm, text_file, way):
    settings = ["data=custom", f"data.path={text_file}", *TINY["lstm"], "trainer=ddp", "out=run"]
    # With no exec, so that the task is not heldout itself; but `srun --pty` needs it to be.
    command = ["exec"] * (way == "srun --pty") + [*HELDOUT, "train", *settings, '"$@"']
    Path("job.sh").write_text(f"#!/bin/bash\n{' '.join(command)}\nexit $?\n")
    Path("job.sh").chmod(0o755)
    finish(["sh", "-c", WAYS[way].replace("HELDOUT", "./job.sh")], stdin=subprocess.PIPE)
    assert Run("run").finished
    assert Run("run").record.training.ranks == 2


def test_a_submitit_job_of_two_ranks_is_requeued_and_resumes(slurm, text_file):
    settings = ["data=custom", f"data.path={text_file}", *TINY["lstm"], "model.dropout=0.2"]
    settings += ["trainer=ddp", "trainer.max_steps=500", "trainer.val_check_interval=100"]
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.tasks_per_node=2"]
    launcher += ["hydra.launcher.timeout_min=10"]  # so short that any signal counts as a time-out
    run = Run("sweep/0")
    with started([*HELDOUT, "train", "--multirun", *settings, *launcher, "out=sweep"]) as sweep:
        wait_for(lambda: run.metrics() or sweep.poll() is not None)
        output("scancel", "--signal=USR2", run.record.job)
        wait_for(lambda: run.record.status == "interrupted", 60)
        assert sweep.wait(400) == 0
    finish([*HELDOUT, "train", *settings, "trainer.devices=2", "out=straight"])
    assert weight_gap(run.folder, "straight") == 0
