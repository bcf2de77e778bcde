"""Starts, connects and ends the ranks of a job, without ever leaving one waiting for another."""

import atexit
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins import environments

from heldout.models.devices import matmul_precision
from heldout.support.errors import Diverged, HeldoutError, Stopped
from heldout.training import launch

_SECONDS_TO_EXIT = 60

_host_groups: dict[Any, Any] = {}  # a gloo group for each default group, which can be replaced


def _host_group() -> Any:
    """Return a gloo group. It serves CPUs and GPUs alike, has float64, and waits for no GPU."""
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


@atexit.register
def _end_host_groups() -> None:
    """End the groups' threads, which stop with the last reference to their group and not before.

    A thread that is still freeing its last tensor when Python shuts down aborts the process.
    """
    if dist.group.WORLD in _host_groups:
        dist.destroy_process_group(_host_group())
    _host_groups.clear()


def _all_reduce(values: torch.Tensor, operation: Any) -> None:
    try:
        dist.all_reduce(values, operation, _host_group())
    except RuntimeError as error:
        raise HeldoutError(
            f"Rank {dist.get_rank()} has lost its connection to the other ranks. Look for the "
            f"error of the rank that failed first. ({str(error)[:200]})"
        ) from None


@dataclass(frozen=True)
class Collectives:
    """All-reduce and barrier on the host. All ranks must make the same calls in the same order."""

    world_size: int

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        values = values.cpu()
        if self.world_size > 1:
            _all_reduce(values, dist.ReduceOp.SUM)
        return values

    def max(self, *values: int) -> list[int]:
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values)
        _all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def barrier(self) -> None:
        self.max(0)


class _SlurmStepEnvironment(environments.LightningEnvironment):
    """Reads the ranks of one srun job step.

    Lightning's SLURMEnvironment reads those of the whole allocation, and on a signal it saves a
    checkpoint in the middle of an optimizer step.
    """

    creates_processes_externally = True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or launch.slurm_first_node()

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT") or launch.slurm_port())

    def local_rank(self) -> int:
        return int(os.environ["SLURM_LOCALID"])

    def node_rank(self) -> int:
        return int(os.environ["SLURM_NODEID"])


def cluster_environment(topology: launch.Topology) -> Any:
    if topology.world_size == 1 or topology.launcher == "local":
        return environments.LightningEnvironment()
    if topology.launcher == "torchrun":
        return environments.TorchElasticEnvironment()
    return _SlurmStepEnvironment()


class ProcessGroup:
    """The ranks of one job. Before a fit, the strategy of `trainer` starts and connects them."""

    def __init__(
        self, topology: launch.Topology, trainer: lightning.Trainer, embedded: bool
    ) -> None:
        self._topology, self._embedded, self._has_joined = topology, embedded, False
        self._first_trainer = self._fitting_trainer = trainer
        self._collectives = Collectives(topology.world_size)

    @property
    def device(self) -> torch.device:
        """This rank's device, which is known once the ranks have joined."""
        return self._first_trainer.strategy.root_device

    def join(self, start_local_ranks: bool) -> None:
        """Connect the ranks, and wait for all of them.

        With no launcher, `Trainer.fit` starts the other ranks, unless they are needed before it.
        """
        are_running = start_local_ranks or self._topology.launcher != "local"
        if self._topology.world_size == 1 or self._has_joined or not are_running:
            return
        strategy: Any = self._first_trainer.strategy
        if strategy.launcher:
            strategy.launcher.launch(lambda: None)
        with matmul_precision("high"):  # as in the fit; Lightning reads this setting here
            strategy.setup_environment()
        self._has_joined = True
        self._collectives.barrier()

    def leave(self) -> None:
        if self._topology.world_size > 1:
            # A launcher may kill every rank when one exits, so rank 0 must have written by then.
            self._collectives.barrier()
            if not self._embedded:  # NCCL's ranks wait for each other here, or else at exit
                dist.destroy_process_group()

    @contextmanager
    def fitting(self, trainer: lightning.Trainer) -> Iterator[None]:
        """Wrap a fit, so that all ranks leave together if it is stopped or diverges."""
        self._fitting_trainer = trainer
        if dist.is_initialized():
            self._collectives.barrier()  # on the host, where a lost rank is noticed at once
        try:
            yield
        except (Stopped, Diverged):
            self.leave()
            raise

    @contextmanager
    def ending_all_ranks_on_error(self) -> Iterator[None]:
        """Wrap the whole job, so that an error on this rank alone ends the others too."""
        launch.exit_with_parent()
        try:
            yield
        except BaseException as error:
            if dist.is_initialized() and not self._embedded:
                self._exit_without_waiting(error)
            raise
        finally:
            for child in () if dist.is_initialized() else self._child_processes():
                with suppress(subprocess.TimeoutExpired):  # it then ends with its parent
                    child.wait(_SECONDS_TO_EXIT)

    def _exit_without_waiting(self, error: BaseException) -> None:
        """Exit ahead of Lightning's own handler, which would wait for ranks that never come."""

        def exit_now() -> None:
            for child in self._child_processes():
                child.kill()
            sys.stderr.flush()
            os._exit(2 if isinstance(error, HeldoutError | OSError) else 1)

        atexit.register(exit_now)

    def _child_processes(self) -> list[subprocess.Popen[bytes]]:
        trainers = self._first_trainer, self._fitting_trainer
        launchers = (each.strategy.launcher for each in trainers)
        return [child for each in launchers for child in getattr(each, "procs", [])]
