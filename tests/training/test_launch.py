"""What heldout makes of a launcher's variables. Those of SLURM are as version 22.05 sets them."""

import os
from pathlib import Path

import pytest

from heldout.support import machine
from heldout.training.environment import launchers

SALLOC = {"SLURM_JOB_NAME": "interactive", "SLURM_NNODES": "1", "SLURM_NTASKS": "2"}
BATCH = SALLOC | {"SLURM_JOB_NAME": "bash", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "1", "SLURM_PROCID": "1"}
STEP |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2"}
PTY = STEP | {"SLURM_JOB_NAME": "zsh", "SLURM_PTY_PORT": "41111", "SLURM_PROCID": "0"}
ONE_TASK = {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_TASKS_PER_NODE": "1"}


@pytest.mark.parametrize(
    ("variables", "has_terminal", "expected"),
    [
        (BATCH, False, "local"),
        (SALLOC, True, "local"),
        (PTY | ONE_TASK | {"SLURM_STEP_ID": "4294967290"}, True, "local"),  # salloc's own step
        (PTY, True, "local"),  # srun --pty zsh
        (PTY | ONE_TASK, False, "local"),  # and there under setsid
        (STEP, False, "slurm"),
        (STEP | {"SLURM_JOB_NAME": "interactive"}, False, "slurm"),
        (PTY, False, "slurm"),  # srun of a wrapper script, from that shell
        (PTY | {"SLURM_TASK_PID": str(os.getpid())}, True, "slurm"),  # srun --pty heldout
    ],
)
def test_a_step_is_told_from_a_shell(monkeypatch, variables, has_terminal, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launchers, "_has_terminal", lambda: has_terminal)
    assert launchers.launcher() == expected
    assert launchers.global_rank() == int(variables.get("SLURM_PROCID", 0))


def test_gpus_that_no_task_would_use_draw_a_warning(monkeypatch):
    for name, value in (STEP | ONE_TASK).items():
        monkeypatch.setenv(name, value)
    said = []
    monkeypatch.setattr(launchers.log, "warning", lambda _, *numbers: said.append(numbers))
    assert [launchers.plan_topology("auto", "auto", gpus).world_size for gpus in (1, 4)] == [1, 1]
    assert said == [(1, 4)]


def test_a_step_on_part_of_an_allocation_has_its_own_size_and_first_node(monkeypatch):
    variables = {"SLURM_NNODES": "5", "SLURM_NTASKS_PER_NODE": "8", "SLURM_NODELIST": "gpu[01-05]"}
    variables |= {"SLURM_STEP_NUM_NODES": "3", "SLURM_STEP_NODELIST": "gpu[03-04,09]-ib,big7"}
    variables |= {"SLURM_STEP_NUM_TASKS": "12", "SLURM_STEP_TASKS_PER_NODE": "4(x3)"}
    variables |= {"SLURM_LOCALID": "0", "SLURM_NODEID": "0", "MASTER_ADDR": ""}
    for name, value in (STEP | variables).items():
        monkeypatch.setenv(name, value)
    assert launchers.plan_topology("auto", "auto", gpus=0) == launchers.Topology("slurm", 3, 4)
    assert launchers.slurm_rendezvous()["MASTER_ADDR"] == "gpu03-ib"


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::", "", "memory.max"), ("4:cpu,memory:", "memory", "memory.limit_in_bytes")],
)
def test_the_memory_limit_is_the_lowest_above_this_task(tmp_path, line, folder, name):
    Path("proc/self").mkdir(parents=True)
    Path("proc/self/cgroup").write_text(f"1:pids:/other\n{line}/slurm/job_7/step_0/task_0\n")
    for group, limit in [
        ("slurm/job_7/step_0", "max"),
        ("slurm/job_7", 4000),
        ("slurm", 9000),
        ("other", 1),
    ]:
        Path("sys/fs/cgroup", folder, group).mkdir(parents=True, exist_ok=True)
        Path("sys/fs/cgroup", folder, group, name).write_text(f"{limit}\n")
    assert machine.memory_bytes(tmp_path) == 4000


SRUN = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NNODES": "1"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("environment", "overrides", "fix"),
    [
        (SRUN | {"SLURM_NTASKS": "1"}, ["trainer=ddp", "trainer.devices=2"], "--ntasks-per-node"),
        (SRUN | {"SLURM_NTASKS": "2"}, ["trainer=ddp"], "not --ntasks"),
        (SRUN | {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2"}, [], "trainer.devices=2"),
        (
            STEP
            | {
                "SLURM_STEP_NUM_NODES": "2",
                "SLURM_STEP_NUM_TASKS": "4",
                "SLURM_STEP_TASKS_PER_NODE": "3,1",
            },
            ["trainer=ddp"],
            "no fixed number",
        ),
        ({"SLURM_NTASKS": "2"}, ["trainer=ddp"], "Put srun before"),
        (TORCHRUN, ["trainer=ddp", "trainer.num_nodes=1"], "trainer.num_nodes=2"),
        ({}, ["trainer=ddp", "trainer.num_nodes=2"], "torchrun"),
        ({}, ["trainer=ddp", "trainer.devices=8"], "batch_size=6"),
    ],
)
def test_a_launch_that_disagrees_is_refused_with_the_fix(
    train, monkeypatch, environment, overrides, fix
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert train(*overrides, ok=False).refused(fix)
    assert not Path("runs").exists()
