"""Sums over ranks, on the host."""

import torch
import torch.distributed as dist


class Ranks:
    """Has its own gloo group: one code path for CPUs and GPUs, float64, and no wait for a GPU."""

    def __init__(self) -> None:
        self.count = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._group = dist.new_group(backend="gloo") if self.count > 1 else None

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        values = values.cpu()
        if self._group is not None:
            dist.all_reduce(values, group=self._group)
        return values

    def highest(self, *values: int) -> list[int]:
        if self._group is None:
            return list(values)
        tensor = torch.tensor(values)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()
