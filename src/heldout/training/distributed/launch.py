"""Works out how this process was launched, and refuses a launch that would hang or miscount."""

import os
import threading
import time
from dataclasses import dataclass
from typing import Literal

from heldout.support.errors import log, require
from heldout.support.machine import require_memory
from heldout.training.config.trainer import TrainerSettings
from heldout.training.distributed import slurm

_BYTES_PER_RANK = 3e8  # Python with torch and Lightning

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
    return "slurm" if slurm.is_task() else "local"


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


def plan_topology(trainer: TrainerSettings, gpus: int) -> Topology:
    """Check the settings against the launcher. `gpus` counts this node's, and is 0 for CPUs."""
    devices = len(trainer.devices) if isinstance(trainer.devices, list) else trainer.devices
    devices = "auto" if devices == -1 else devices
    if launcher() == "local":
        require(
            trainer.num_nodes in (1, "auto"),
            f"trainer.num_nodes={trainer.num_nodes} needs a launcher on every node. "
            "Start it with torchrun, or with sbatch scripts/train.sbatch.",
        )
        topology = Topology("local", 1, max(1, gpus) if devices == "auto" else devices)
        fix = "Lower trainer.devices."
        require_memory(
            (topology.world_size - 1) * _BYTES_PER_RANK,
            f"Starting {topology.world_size} ranks",
            fix,
        )
        granted, nodes = slurm.granted_tasks(), int(os.environ.get("SLURM_NNODES", 1))
        require(
            devices != "auto" or granted == 1 or (topology.world_size > 1 and nodes == 1),
            f"SLURM granted {granted} tasks, but only this one was started. Put srun before the "
            "command, as scripts/train.sbatch does, or set trainer.devices to use this node alone.",
        )
    else:
        topology = _torchrun_topology() if launcher() == "torchrun" else _slurm_topology()
        require(
            devices in ("auto", topology.ranks_per_node)
            and trainer.num_nodes in ("auto", topology.nodes),
            f"{topology.launcher} started {topology.ranks_per_node} task(s) on each of "
            f"{topology.nodes} node(s), but trainer.devices={devices} and "
            f"trainer.num_nodes={trainer.num_nodes}.\n"
            f"Pass trainer=ddp trainer.devices={topology.ranks_per_node} "
            f"trainer.num_nodes={topology.nodes}, or start one task for each device "
            "(--ntasks-per-node for SLURM, --nproc-per-node for torchrun).",
        )
    highest = (
        max(trainer.devices) + 1 if isinstance(trainer.devices, list) else topology.ranks_per_node
    )
    require(
        not gpus or highest <= gpus,
        f"This needs {highest} GPUs on each node, and this task sees {gpus}. Lower "
        "trainer.devices, or give every task all of the node's GPUs (--gpus-per-node).",
    )
    require(
        gpus or not isinstance(trainer.devices, list),
        "A list in trainer.devices names GPUs. On a CPU, give the number of processes, as in "
        "trainer.devices=2.",
    )
    if devices == "auto" and topology.ranks_per_node < gpus:
        log.warning(
            "%s started %d task(s) on a node with %d GPUs, so the others stay idle. Start one for "
            "each (--ntasks-per-node for SLURM, --nproc-per-node for torchrun).",
            *(topology.launcher, topology.ranks_per_node, gpus),
        )
    return topology


def _torchrun_topology() -> Topology:
    ranks, per_node = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    nodes = int(os.environ.get("GROUP_WORLD_SIZE", ranks // per_node))
    require(ranks == nodes * per_node, "Give torchrun the same --nproc-per-node on every node.")
    return Topology("torchrun", nodes, per_node)


def _slurm_topology() -> Topology:
    step = slurm.step()
    return Topology("slurm", step.nodes, step.tasks_per_node)
