"""Sums over ranks, on the host. All ranks must make the same calls in the same order."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from heldout.support.errors import HeldoutError


@cache
def _host_group(world: Any) -> Any:
    """By gloo: one code path for CPUs and GPUs, float64, and no wait for a GPU."""
    return dist.new_group(backend="gloo")


def _all_reduce(values: torch.Tensor, operation: Any) -> None:
    try:
        dist.all_reduce(values, operation, _host_group(dist.group.WORLD))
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
