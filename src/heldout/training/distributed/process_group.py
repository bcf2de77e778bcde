"""Starts and ends the ranks of a job, without ever leaving one of them waiting for another."""

import atexit
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import lightning
import torch
import torch.distributed as dist
from lightning.fabric.plugins import environments

from heldout.models.precision import matmul_precision
from heldout.support.errors import Diverged, HeldoutError, Stopped
from heldout.training.distributed import launch, slurm
from heldout.training.distributed.collectives import Collectives

_SECONDS_TO_EXIT = 60


class _SlurmStepEnvironment(environments.LightningEnvironment):
    """Reads the ranks of one srun job step.

    Lightning's SLURMEnvironment reads those of the whole allocation, and on a signal it saves a
    checkpoint in the middle of an optimizer step.
    """

    creates_processes_externally = True

    @property
    def main_address(self) -> str:
        return os.environ.get("MASTER_ADDR") or slurm.first_node()

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT") or slurm.port())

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
