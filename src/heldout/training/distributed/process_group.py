"""How the ranks of a job meet, and how they part without leaving one of them waiting."""

import atexit
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import lightning
import torch.distributed as dist
from lightning.fabric.plugins import environments

from heldout.models.precision import matmul_precision
from heldout.support.errors import Diverged, HeldoutError, Stopped
from heldout.training.distributed import launch, slurm
from heldout.training.distributed.collectives import Ranks

_SECONDS_TO_EXIT = 60


class _SlurmStep(environments.LightningEnvironment):
    """Lightning's class for SLURM describes the whole job, and saves in mid-step on a signal."""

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


def environment(layout: launch.Topology) -> Any:
    if layout.ranks == 1 or layout.launcher == "local":
        return environments.LightningEnvironment()
    return environments.TorchElasticEnvironment() if layout.launcher == "torchrun" else _SlurmStep()


class Meeting:
    """`trainer` is the one that fits, once there is one."""

    def __init__(self, layout: launch.Topology, trial: lightning.Trainer, embedded: bool) -> None:
        self.trainer, self._layout, self._embedded = trial, layout, embedded
        self._ranks, self._trial = Ranks(layout.ranks), trial

    @contextmanager
    def held(self, early: bool = False) -> Iterator[None]:
        """Around all that rank 0 does alone, so that its failure there ends the others too.

        Local ranks start with the fit, unless they are needed `early`.
        """
        launch.exit_with_parent()
        if self._layout.ranks > 1 and (early or self._layout.launcher != "local"):
            strategy: Any = self.trainer.strategy
            if strategy.launcher:
                strategy.launcher.launch(lambda: None)
            with matmul_precision("high"):  # Lightning reads it here, and it is so in the fit
                strategy.setup_environment()
            self._ranks.highest(0)
        try:
            yield
        except BaseException as error:
            if dist.is_initialized() and not self._embedded:
                self._abandon(error)
            raise
        finally:
            for child in () if dist.is_initialized() else self._children():
                with suppress(subprocess.TimeoutExpired):  # it then ends with its parent
                    child.wait(_SECONDS_TO_EXIT)

    @contextmanager
    def fitting(self, last: bool = True) -> Iterator[None]:
        """All ranks leave this together, unless one has an error that the others do not."""
        if dist.is_initialized():
            self._ranks.highest(0)  # on the host, where a rank that has gone is noticed at once
        try:
            yield
        except (Stopped, Diverged):
            self.part()
            raise
        if last:
            self.part()

    def part(self) -> None:
        if self._layout.ranks > 1:
            # A launcher may kill every rank when one exits, so rank 0 must have written by then.
            self._ranks.highest(0)
            if not self._embedded:  # NCCL's ranks wait for each other here, or else at exit
                dist.destroy_process_group()

    def _abandon(self, error: BaseException) -> None:
        """Exit ahead of Lightning's own handler, which would wait for ranks that never come."""

        def leave() -> None:
            for child in self._children():
                child.kill()
            sys.stderr.flush()
            os._exit(2 if isinstance(error, HeldoutError | OSError) else 1)

        atexit.register(leave)

    def _children(self) -> list[subprocess.Popen[bytes]]:
        launchers = (each.strategy.launcher for each in (self._trial, self.trainer))
        return [child for each in launchers for child in getattr(each, "procs", [])]
