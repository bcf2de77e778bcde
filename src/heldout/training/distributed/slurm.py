"""Reads SLURM's environment variables. Here a "step" is a job step, which is one srun call."""

import os
import re
from dataclasses import dataclass

from heldout.support.errors import require

# Higher numbers stand for salloc's shell, a batch script and the like.
_LAST_ORDINARY_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Step:
    nodes: int
    tasks_per_node: int


def granted_tasks() -> int:
    return int(os.environ.get("SLURM_NTASKS", 1))


def is_task() -> bool:
    """Tell whether srun started this program, and not a shell in which someone then typed it."""
    if int(os.environ.get("SLURM_STEP_ID", _LAST_ORDINARY_STEP + 1)) > _LAST_ORDINARY_STEP:
        return False
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return True
    # Below `srun --pty bash`. A further srun inherits its variables, but not its terminal.
    return _step_tasks() > 1 and not _has_terminal()


def step() -> Step:
    tasks = _step_tasks()
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_NNODES", "1"))
    # Such as "4", "4(x2)", or the uneven "4,3".
    spread = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE")
    counts = {int(count) for count in re.findall(r"(?:^|,)(\d+)", spread or "")}
    require(
        tasks == 1 or (counts == {tasks // nodes} and tasks % nodes == 0),
        f"SLURM started {tasks} tasks on {nodes} node(s) with no fixed number on each. Request "
        "them with --nodes and --ntasks-per-node, not --ntasks.",
    )
    return Step(nodes, tasks // nodes)


def first_node() -> str:
    """Return the first node of a list such as gpu[03-05,09],big7."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def port() -> int:
    """Return a port that a step's tasks share, and that differs from other steps' ports."""
    job, number = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return 15_000 + (job + 101 * number) % 10_000


def _step_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or granted_tasks())


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
