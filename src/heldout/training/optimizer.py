"""Muon for the matrices inside a net and AdamW for the rest, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from heldout.nets.network import Network
from heldout.training.config import OptimizerSettings

# The polynomial from Jordan et al.'s Muon (2024), which pushes singular values toward 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 4


def orthogonalise(matrices: Tensor) -> Tensor:
    """Nearly the closest orthogonal matrix to each of [count, rows, columns]."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    # torch's own Muon always takes bfloat16, which most CPUs emulate 40 times slower.
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if tall else x).to(matrices.dtype).contiguous()


def rate_factor(step: int, total_steps: int, settings: OptimizerSettings) -> float:
    """A linear warm-up, a plateau, and a linear decay to zero."""
    warming = (step + 1) / (settings.warmup_steps + 1)
    decaying = (total_steps - step) / max(1.0, settings.decay_share * total_steps)
    return max(0.0, min(1.0, warming, decaying))


class MuonAdamW(torch.optim.Optimizer):
    def __init__(self, network: Network, settings: OptimizerSettings) -> None:
        tables: set[Tensor] = {m.weight for m in network.modules() if isinstance(m, nn.Embedding)}
        tables.add(network.head.weight)
        matrices: set[Tensor] = {p for p in network.net.parameters() if p.ndim == 2}
        matrices -= tables
        others: set[Tensor] = {p for p in network.parameters() if p not in tables | matrices}
        groups = [
            {
                "params": [p for p in network.parameters() if p in members],  # in a stable order
                "lr": lr,
                "peak_lr": lr,
                "weight_decay": decay,
                "muon": muon,
            }
            for members, lr, decay, muon in [
                (matrices, settings.lr, settings.weight_decay, settings.kind == "muon"),
                (tables, settings.embedding_lr, settings.embedding_weight_decay, False),
                (others, settings.other_lr, 0.0, False),
            ]
        ]
        super().__init__(
            groups, {name: getattr(settings, name) for name in ("momentum", "beta2", "epsilon")}
        )

    def scale_rates(self, factor: float) -> None:
        for group in self.param_groups:
            group["lr"] = factor * group["peak_lr"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if parameters := [p for p in group["params"] if p.grad is not None]:
                    (self._muon if group["muon"] else self._adamw)(parameters, group)
        return loss

    def _muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        gradients, velocities = [p.grad for p in parameters], self._states(parameters, "velocity")
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        updates = torch._foreach_lerp(gradients, velocities, group["momentum"])  # Nesterov
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        by_shape = defaultdict(list)  # matrices of one shape share their matrix products
        for parameter, update in zip(parameters, updates, strict=True):
            by_shape[parameter.shape].append((parameter, update))
        for (rows, columns), pairs in by_shape.items():
            steps = orthogonalise(torch.stack([update for _, update in pairs])).unbind()
            rate = group["lr"] * max(1, rows / columns) ** 0.5
            torch._foreach_add_([parameter for parameter, _ in pairs], steps, alpha=-rate)

    def _adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            [p.grad for p in parameters],
            self._states(parameters, "mean"),
            self._states(parameters, "square"),
            [],
            self._states(parameters, "steps", scalar=True),
            fused=True,
            amsgrad=False,
            beta1=group["momentum"],
            beta2=group["beta2"],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["epsilon"],
            maximize=False,
        )

    def _states(self, parameters: list[Tensor], name: str, scalar: bool = False) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if scalar else torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]
