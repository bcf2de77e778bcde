"""Works out how this process was launched, and refuses a launch that would hang or miscount."""

import os
import re
import threading
import time
from dataclasses import dataclass
from typing import Literal

from heldout.support.errors import log, require
from heldout.support.machine import output_of, require_memory

_BYTES_PER_RANK = 3e8  # Python with torch and Lightning
# Higher SLURM step numbers stand for salloc's shell, a batch script and the like.
_LAST_ORDINARY_STEP = 0xFFFFFFF0

Auto = Literal["auto"]
Launcher = Literal["torchrun", "slurm", "local"]


@dataclass(frozen=True)
class Topology:
    """How many ranks a job has on how many nodes, and what started them."""

    launcher: Launcher
    nodes: int
    ranks_per_node: int

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node


def launcher() -> Launcher:
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    return "slurm" if _is_slurm_task() else "local"


def global_rank() -> int:
    name = {"torchrun": "RANK", "slurm": "SLURM_PROCID", "local": "LOCAL_RANK"}[launcher()]
    return int(os.environ.get(name, 0))


def is_child() -> bool:
    """Tell whether Lightning started this process from rank 0."""
    return launcher() == "local" and global_rank() > 0


def exit_with_parent() -> None:
    """End this child if rank 0 is killed. Before the rendezvous, nothing else would."""

    def watch(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    if is_child():
        threading.Thread(target=watch, args=[os.getppid()], daemon=True).start()


def plan_topology(devices: int | list[int] | Auto, num_nodes: int | Auto, gpus: int) -> Topology:
    """Check the Trainer's settings against the launcher. `gpus` counts this node's, or is 0."""
    named_gpus = devices if isinstance(devices, list) else []
    devices = len(devices) if isinstance(devices, list) else devices
    devices = "auto" if devices == -1 else devices
    if launcher() == "local":
        require(
            num_nodes in (1, "auto"),
            f"trainer.num_nodes={num_nodes} needs a launcher on every node. "
            "Start it with torchrun, or with sbatch scripts/train.sbatch.",
        )
        topology = Topology("local", 1, max(1, gpus) if devices == "auto" else devices)
        needed = (topology.world_size - 1) * _BYTES_PER_RANK
        require_memory(needed, f"Starting {topology.world_size} ranks", "Lower trainer.devices.")
        granted, nodes = (int(os.environ.get(e, 1)) for e in ("SLURM_NTASKS", "SLURM_NNODES"))
        require(
            devices != "auto" or granted == 1 or (topology.world_size > 1 and nodes == 1),
            f"SLURM granted {granted} tasks, but only this one was started. Put srun before the "
            "command, as scripts/train.sbatch does, or set trainer.devices to use this node alone.",
        )
    else:
        topology = _torchrun_topology() if launcher() == "torchrun" else _slurm_topology()
        require(
            devices in ("auto", topology.ranks_per_node) and num_nodes in ("auto", topology.nodes),
            f"{topology.launcher} started {topology.ranks_per_node} task(s) on each of "
            f"{topology.nodes} node(s), but trainer.devices={devices} and "
            f"trainer.num_nodes={num_nodes}.\n"
            f"Pass trainer=ddp trainer.devices={topology.ranks_per_node} "
            f"trainer.num_nodes={topology.nodes}, or start one task for each device "
            "(--ntasks-per-node for SLURM, --nproc-per-node for torchrun).",
        )
    highest = max(named_gpus) + 1 if named_gpus else topology.ranks_per_node
    require(
        not gpus or highest <= gpus,
        f"This needs {highest} GPUs on each node, and this task sees {gpus}. Lower "
        "trainer.devices, or give every task all of the node's GPUs (--gpus-per-node).",
    )
    require(
        gpus or not named_gpus,
        "A list in trainer.devices names GPUs. On a CPU, give the number of processes, as in "
        "trainer.devices=2.",
    )
    if devices == "auto" and topology.ranks_per_node < gpus:
        log.warning(
            "Only %d of this node's %d GPUs have a task. Start one for each (--ntasks-per-node for "
            "SLURM, --nproc-per-node for torchrun).",
            *(topology.ranks_per_node, gpus),
        )
    return topology


def _torchrun_topology() -> Topology:
    ranks, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", ranks // per_node))
    require(ranks == nodes * per_node, "Give torchrun the same --nproc-per-node on every node.")
    return Topology("torchrun", nodes, per_node)


# SLURM. Here a "step" is a job step, which is one srun call.


def is_preempted(job: str) -> bool:
    """Tell whether a job is in the GraceTime of a preemption. A cancelled one is not RUNNING."""
    query = ["--noheader", f"--jobs={job}", "--states=RUNNING", "--Format=PreemptTime"]
    return launcher() == "slurm" and bool(re.search(r"\d", output_of("squeue", *query)))


def _is_slurm_task() -> bool:
    """Tell whether srun started this program, and not a shell in which someone then typed it."""
    if int(os.environ.get("SLURM_STEP_ID", _LAST_ORDINARY_STEP + 1)) > _LAST_ORDINARY_STEP:
        return False
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return True
    # Below `srun --pty bash`. A further srun inherits its variables, but not its terminal.
    return _step_tasks() > 1 and not _has_terminal()


def _slurm_topology() -> Topology:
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
    return Topology("slurm", nodes, tasks // nodes)


def slurm_rendezvous() -> dict[str, str]:
    """Return the variables by which Lightning connects this task to the others of its step."""
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # of gpu[03-05,09],big7
    job, step = (int(env.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return {
        "MASTER_ADDR": env.get("MASTER_ADDR") or first,
        "MASTER_PORT": env.get("MASTER_PORT") or str(15_000 + (job + 101 * step) % 10_000),
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "NODE_RANK": env["SLURM_NODEID"],
    }


def _step_tasks() -> int:
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1"))


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True
