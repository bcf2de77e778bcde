"""The shipped job script under a real SLURM, which this test starts on loopback."""

import os
import re
import signal
import subprocess
import sys
import tempfile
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
PartitionName=high Nodes=localhost PriorityTier=2
"""


def output(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(monkeypatch):
    with tempfile.TemporaryDirectory() as home, ExitStack() as daemons:
        Path(home, "key").write_bytes(os.urandom(128))
        Path(home, "slurm.conf").write_text(CONFIGURATION.format(home=home))
        monkeypatch.setenv("SLURM_CONF", f"{home}/slurm.conf")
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
        wait_for(lambda: output("sinfo", "-h", "-o", "%t") == "idle", 60)
        yield
        output("scancel", "--user=root")
        wait_for(lambda: not output("squeue", "-h"), 60)


def test_a_job_survives_preemption_and_its_time_limit(slurm, text_file, monkeypatch):
    monkeypatch.setenv("HELDOUT", str(Path(sys.executable).with_name("heldout")))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    settings = ["data=custom", f"data.path={text_file}", *TINY["lstm"], "model.dropout=0.2"]
    settings += ["trainer.max_steps=800", "trainer.val_check_interval=100"]
    job = output(
        "sbatch", "--parsable", "--ntasks-per-node=2", ROOT / "scripts/train.sbatch", *settings
    )
    run = Run(f"runs/slurm-{job}")

    wait_for(run.metrics)
    output("sbatch", "--partition=high", "--ntasks=2", "--wrap=sleep 1")
    wait_for(lambda: run.meta()["status"] == "interrupted", 60)
    rows = len(run.metrics())
    wait_for(lambda: len(run.metrics()) > rows + 1, 300)
    output("scancel", f"--signal={signal.SIGUSR1.name}", job)  # as sent ahead of the time limit
    wait_for(lambda: run.finished and not output("squeue", "-h"), 300)

    log = Path(f"slurm-{job}.out").read_text()
    assert re.findall(r"Stopped by (\w+)", log) == ["SIGTERM", "SIGUSR1"], log
    assert "Restarts=2" in output("scontrol", "show", "job", job)
    finish([*HELDOUT, "train", *settings, "trainer=ddp", "trainer.devices=2", "out=straight"])
    assert weight_gap(run.folder, "straight") == 0
    assert losses(run.folder) == losses("straight")
