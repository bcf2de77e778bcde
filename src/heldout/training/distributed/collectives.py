"""All-reduce and barrier on the host. All ranks must make the same calls in the same order."""

import atexit
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from heldout.support.errors import HeldoutError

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
