"""Sums over ranks, on the host. All ranks must make the same calls in the same order."""

import atexit
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from heldout.support.errors import HeldoutError

_host_groups: dict[Any, Any] = {}  # by the default group, which a user's script may make anew


def _host_group() -> Any:
    """By gloo: one code path for CPUs and GPUs, float64, and no wait for a GPU."""
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _host_groups[dist.group.WORLD]


@atexit.register
def _end_host_groups() -> None:
    """A group's threads end with its last reference, and not with `destroy_process_group`.

    One that is still freeing its last tensor when Python shuts down aborts the process.
    """
    if dist.group.WORLD in _host_groups:
        dist.destroy_process_group(_host_group())
    _host_groups.clear()


def _all_reduce(values: torch.Tensor, operation: Any) -> None:
    try:
        dist.all_reduce(values, operation, _host_group())
    except RuntimeError as error:
        raise HeldoutError(
            f"Rank {dist.get_rank()} has lost the others. Look for the error of the one that "
            f"failed first. ({str(error)[:200]})"
        ) from None


@dataclass(frozen=True)
class Ranks:
    count: int

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        values = values.cpu()
        if self.count > 1:
            _all_reduce(values, dist.ReduceOp.SUM)
        return values

    def highest(self, *values: int) -> list[int]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values)
        _all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()
