"""Sums over ranks, on the host. All ranks must make the same calls in the same order."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist


@cache
def _host_group(world: Any) -> Any:
    """By gloo: one code path for CPUs and GPUs, float64, and no wait for a GPU."""
    return dist.new_group(backend="gloo")


@dataclass(frozen=True)
class Ranks:
    count: int

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        values = values.cpu()
        if self.count > 1:
            dist.all_reduce(values, group=_host_group(dist.group.WORLD))
        return values

    def highest(self, *values: int) -> list[int]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_host_group(dist.group.WORLD))
        return tensor.tolist()
