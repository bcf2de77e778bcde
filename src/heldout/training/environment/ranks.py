"""Starts, connects and ends the ranks of a job, without ever leaving one waiting for another."""

import atexit
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Timer

from heldout.models.devices import matmul_precision
from heldout.support.errors import Diverged, HeldoutError, Stopped, log
from heldout.training.environment import launchers
from heldout.training.environment.hardware import Hardware
from heldout.training.environment.process_state import stop_signals, stopping_at_once

T = TypeVar("T")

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


def gather(value: T, ranks: int) -> list[T]:
    """Return every rank's value, in the order of the ranks. All of them must call this together."""
    values = [value] * ranks
    if ranks > 1:
        _on_host(dist.all_gather_object, values, value)
    return values


def _on_host(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        with torch.inference_mode(False):  # gloo's own threads write to the tensors
            collective(*arguments, group=_host_group())
    except RuntimeError as error:
        raise HeldoutError(
            f"Rank {dist.get_rank()} has lost its connection to the other ranks. Look for the "
            f"error of the rank that failed first. ({str(error)[:200]})"
        ) from None


@contextmanager
def stopping_together(ranks: int) -> Iterator[None]:
    """Stop at once on one rank. Several finish the block first, since it has collectives."""
    received = [0]
    with stopping_at_once(), ExitStack() as stack:
        for each in stop_signals() if ranks > 1 else ():
            usual = signal.signal(each, lambda number, _: received.append(number))
            stack.callback(signal.signal, each, usual)
        yield
    if number := max(gather(max(received), ranks)):
        raise Stopped(number)


class SharedClock(Timer):
    """The training time and the stop signal, on which the ranks agree once in a step.

    That is one all-reduce on the host. Lightning's own Timer, which this replaces for `max_time`,
    broadcasts through the GPUs and waits for them.
    """

    stop_signal = _own_signal = 0
    _step, _seconds = -1, 0.0

    @property
    def state_key(self) -> str:  # a user's own Timer needs that key if there is no max_time
        return "SharedClock" if self._duration is None else "Timer"

    def state_dict(self) -> dict[str, Any]:
        return {} if self._duration is None else super().state_dict()

    def note_signal(self, number: int, frame: Any) -> None:
        """Only set a flag. Saving in the middle of a step would store parts of two steps."""
        self._own_signal = self._own_signal or number

    def read(self, trainer: lightning.Trainer, afresh: bool = False) -> float:
        """Return the seconds, and update `stop_signal`. All ranks must call this together."""
        if afresh or self._step != trainer.global_step:
            shared = torch.tensor([self._own_signal, round(1000 * self.time_elapsed())])
            if trainer.world_size > 1:  # `gather` would take two collectives
                _on_host(dist.all_reduce, shared, dist.ReduceOp.MAX)
            self.stop_signal, milliseconds = shared.tolist()
            self._step, self._seconds = trainer.global_step, milliseconds / 1000
        return self._seconds

    def _check_time_remaining(self, trainer: lightning.Trainer) -> None:
        if self.read(trainer) >= (self._duration or 0) and not trainer.should_stop:
            log.info("Stopping: trainer.max_time is up.")
            trainer.should_stop = True


class Machine:
    """A job's hardware and its ranks. Before a fit, a Trainer's `strategy` starts those."""

    def __init__(self, hardware: Hardware, strategy: Any, embedded: bool) -> None:
        self.hardware, self.ranks, self.embedded = hardware, hardware.ranks, embedded
        self._strategy, self._has_joined = strategy, False
        self._children: list[subprocess.Popen[bytes]] = []

    @property
    def device(self) -> torch.device:
        """This rank's device, which is known once the ranks have joined."""
        return torch.device(self._strategy.root_device)

    def join(self, start_local_ranks: bool) -> None:
        """Connect the ranks, and wait for all of them.

        With no launcher, the other ranks start only once they are needed, and rank 0 has reported
        whatever is wrong with the job.
        """
        are_running = start_local_ranks or self.hardware.topology.launcher != "local"
        if self.ranks == 1 or self._has_joined or not are_running:
            return
        if self._strategy.launcher:
            self._strategy.launcher.launch(lambda: None)
            self._children = getattr(self._strategy.launcher, "procs", [])
        with matmul_precision("high"):  # as in the fit; Lightning reads this setting here
            self._strategy.setup_environment()
        self._has_joined = True
        gather(None, self.ranks)

    def leave(self) -> None:
        if self.ranks > 1:
            # A launcher may kill every rank when one exits, so rank 0 must have written by then.
            gather(None, self.ranks)
            if not self.embedded:  # NCCL's ranks wait for each other here, or else at exit
                dist.destroy_process_group()

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Wrap a fit, so that all ranks leave together if it is stopped or diverges."""
        self.join(start_local_ranks=True)
        gather(None, self.ranks)  # a barrier on the host, where a lost rank is noticed at once
        try:
            yield
        except (Stopped, Diverged):
            self.leave()
            raise

    @contextmanager
    def ending_all_ranks_on_error(self) -> Iterator[None]:
        """Wrap the whole job, so that an error on this rank alone ends the others too."""
        launchers.exit_with_parent()
        try:
            yield
        except BaseException as error:
            if dist.is_initialized() and not self.embedded:
                self._exit_without_waiting(error)
            raise
        finally:
            for child in () if dist.is_initialized() else self._children:
                with suppress(subprocess.TimeoutExpired):  # it then ends with its parent
                    child.wait(_SECONDS_TO_EXIT)

    def _exit_without_waiting(self, error: BaseException) -> None:
        """Exit ahead of Lightning's own handler, which would wait for ranks that never come."""

        def exit_now() -> None:
            for child in self._children:
                child.kill()
            sys.stderr.flush()
            os._exit(2 if isinstance(error, HeldoutError | OSError) else 1)

        atexit.register(exit_now)
