"""Muon for the matrices inside a net and AdamW for the rest, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from heldout.models.precision import has_bfloat16
from heldout.nets.network import Network
from heldout.training.config.optimizer import OptimizerSettings

# The Newton-Schulz polynomial from Jordan et al.'s Muon (2024). It pushes singular values to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 4


def newton_schulz(matrices: Tensor, in_bfloat16: bool = False) -> Tensor:
    """Orthogonalise each of [count, rows, columns], approximately, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    # torch's own Muon always takes bfloat16, which many CPUs emulate 40 times slower.
    if in_bfloat16:
        x = x.bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return (x.mT if tall else x).to(matrices.dtype).contiguous()


def parameter_groups(network: Network) -> dict[str, list[nn.Parameter]]:
    """Sort the parameters into the matrices inside the net, embedding tables, and the rest."""
    tables: set[Tensor] = {m.weight for m in network.modules() if isinstance(m, nn.Embedding)}
    if network.head.weight is not None:
        tables.add(network.head.weight)
    inside = set(network.net.parameters())
    if network.head.pointer:
        inside.add(network.head.pointer.query)
    groups: dict[str, list[nn.Parameter]] = {"matrices": [], "embeddings": [], "other": []}
    for p in network.parameters():
        is_matrix = p.ndim == 2 and p in inside
        groups["embeddings" if p in tables else "matrices" if is_matrix else "other"].append(p)
    return groups


class MuonAdamW(torch.optim.Optimizer):
    _in_bfloat16 = False  # a class default, because copying an optimizer drops its attributes

    def __init__(self, network: Network, settings: OptimizerSettings, precision: str = "") -> None:
        on_gpu = next(network.parameters()).is_cuda
        self._in_bfloat16 = precision == "bf16-mixed" or (on_gpu and has_bfloat16("cuda"))
        # For each group: its peak learning rate, its weight decay, and whether Muon trains it.
        rules = {
            "matrices": (settings.lr, settings.weight_decay, settings.kind == "muon"),
            "embeddings": (settings.embedding_lr, settings.embedding_weight_decay, False),
            "other": (settings.other_lr, 0.0, False),
        }
        members = parameter_groups(network)
        groups = [
            {"name": name, "params": members[name], "lr": lr, "weight_decay": decay, "muon": muon}
            for name, (lr, decay, muon) in rules.items()
        ]
        super().__init__(
            groups, {name: getattr(settings, name) for name in ("momentum", "beta2", "epsilon")}
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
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
            stacked = torch.stack([update for _, update in pairs])
            steps = newton_schulz(stacked, self._in_bfloat16).unbind()
            learning_rate = group["lr"] * max(1, rows / columns) ** 0.5
            torch._foreach_add_([parameter for parameter, _ in pairs], steps, alpha=-learning_rate)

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
