"""Muon with AdamW as one optimizer, any other by its class, and the EMA of the weights."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from heldout.config import OptimizerSettings
from heldout.models.devices import has_bfloat16
from heldout.nets.network import Network
from heldout.own_optimizer import GROUP_KEYS, build_own, has_stock_groups
from heldout.support import schema
from heldout.support.errors import require
from heldout.support.importing import class_path

Weights = Sequence[nn.Parameter]

_EMA_WARM_UP_STEPS = 5
UNSAVED = "<unsaved>"  # in a checkpoint, this precedes the name of a function or other object


def parameter_groups(network: Network, of_loss: Weights = ()) -> dict[str, list[nn.Parameter]]:
    """Sort the parameters into the matrices inside the net, embedding tables, and the rest."""
    tables: set[Tensor] = {m.weight for m in network.modules() if isinstance(m, nn.Embedding)}
    if network.head.weight is not None:
        tables.add(network.head.weight)
    inside = set(network.net.parameters())
    if network.head.pointer:
        inside.add(network.head.pointer.query)
    groups: dict[str, list[nn.Parameter]] = {"matrices": [], "embeddings": [], "other": []}
    for p in (*network.parameters(), *of_loss):
        is_matrix = p.ndim == 2 and p in inside
        groups["embeddings" if p in tables else "matrices" if is_matrix else "other"].append(p)
    return groups


def _groups(network: Network, section: Mapping[str, Any], of_loss: Weights) -> list[Any]:
    """Return the three groups as torch takes them. The matrices' settings are the defaults."""
    members = parameter_groups(network, of_loss)
    groups: dict[str, Any] = {name: {"name": name, "params": members[name]} for name in members}
    section = {"other_weight_decay": 0.0 if has_stock_groups(section) else None, **section}
    for key, (group, setting) in GROUP_KEYS.items():
        if section.get(key) is not None:
            groups[group][setting] = section[key]
    return [*groups.values()]


class MuonAdamW(Optimizer):
    """Muon or the user's own class for the matrices inside a net, and AdamW for the rest."""

    # These are class defaults, because copying an optimizer drops its attributes.
    _in_bfloat16 = False
    matrices: Optimizer | None = None  # shares its parameter groups, and so follows the schedule

    def __init__(
        self,
        network: Network,
        settings: OptimizerSettings,
        precision: str = "",
        of_loss: Weights = (),
    ) -> None:
        on_gpu = next(network.parameters()).is_cuda
        # torch's own Muon always takes bfloat16, which many CPUs emulate 40 times slower.
        self._in_bfloat16 = precision == "bf16-mixed" or (on_gpu and has_bfloat16("cuda"))
        groups = _groups(network, section := dict(settings), of_loss)
        groups[0]["muon"] = settings.kind == "muon"
        if settings.matrices:
            self.matrices = _with_closure(build_own(section, groups[0]["params"]))
            groups[:1] = self.matrices.param_groups
        defaults = {
            key: section[key] for key in ("lr", "weight_decay", "momentum", "beta2", "epsilon")
        }
        super().__init__(groups, defaults | {"muon": False})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = self.matrices.step(closure) if self.matrices else closure and closure()
        with torch.no_grad():
            for group in self.param_groups[-2 if self.matrices else 0 :]:
                if parameters := [p for p in group["params"] if p.grad is not None]:
                    (self._muon if group["muon"] else self._adamw)(parameters, group)
        return loss

    def state_dict(self) -> dict[str, Any]:
        own = {"matrices": self.matrices.state_dict()} if self.matrices else {}
        return super().state_dict() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.matrices:
            self.matrices.load_state_dict(state_dict["matrices"])
            self.matrices.param_groups = self.param_groups[:-2]  # loading has made new ones

    def _muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        gradients, velocities = [p.grad for p in parameters], self._states(parameters, "velocity")
        torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
        updates = torch._foreach_lerp(gradients, velocities, group["momentum"])  # Nesterov
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        dtype = torch.bfloat16 if self._in_bfloat16 else parameters[0].dtype
        add_orthogonalised(parameters, list(updates), group["lr"], dtype)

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


@torch.no_grad()
def update_ema(average: nn.Module, network: nn.Module, decay: float, steps_done: int) -> None:
    # The decay starts low, so that the untrained weights soon fade from the average.
    weight = max(1 - decay, min(1.0, _EMA_WARM_UP_STEPS / steps_done))
    torch._foreach_lerp_([*average.parameters()], [*network.parameters()], weight)


# The update of Muon (Jordan et al., 2024): a step along each matrix's orthogonalised gradient.

# The Newton-Schulz polynomial, which pushes singular values to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 4
# Up to this shorter side, a GPU takes longer to launch a product than to compute it.
_SMALL = 384


def newton_schulz(x: Tensor) -> Tensor:
    """Orthogonalise each of the wide matrices [count, rows, columns], approximately."""
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def add_orthogonalised(
    parameters: list[Tensor], updates: list[Tensor], lr: float, dtype: torch.dtype
) -> None:
    """Step against each update, in batches of matrices that share their products.

    Neither transposing a matrix nor adding columns of zeros changes its result. So a batch can hold
    several shapes, which repays the arithmetic on the zeros only for small matrices on a GPU.
    """
    batches: dict[object, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, update in enumerate(updates):
        short, long = sorted(update.shape)
        is_padded = update.is_cuda and short <= _SMALL and long <= 4 * short
        batches[short if is_padded else (short, long)][update.shape].append(index)

    for by_shape in batches.values():
        order = [index for indices in by_shape.values() for index in indices]
        stacks = [torch.stack([updates[index] for index in each]) for each in by_shape.values()]
        short, long = min(map(min, by_shape)), max(map(max, by_shape))
        batch = stacks[0].new_zeros(len(order), short, long, dtype=dtype)
        for stack, place in zip(stacks, _places(batch, stacks), strict=True):
            place.copy_(stack)
        for stack, place in zip(stacks, _places(newton_schulz(batch), stacks), strict=True):
            torch.mul(place, max(1, stack.shape[1] / stack.shape[2]) ** 0.5, out=stack)
        steps = [matrix for stack in stacks for matrix in stack]
        torch._foreach_add_([parameters[index] for index in order], steps, alpha=-lr)


def _places(batch: Tensor, stacks: list[Tensor]) -> list[Tensor]:
    """Return the views of a batch of wide matrices that have the shapes of these stacks."""
    parts = zip(batch.split([len(each) for each in stacks]), stacks, strict=True)
    views = [(part[..., : max(stack.shape[1:])], stack) for part, stack in parts]
    return [view if view.shape == stack.shape else view.mT for view, stack in views]


# From settings to an optimizer.


def as_section(given: Any, name: str) -> dict[str, Any]:
    """Return an `optimizer`, `scheduler` or `loss` argument as that section of a configuration.

    A `functools.partial` becomes a `_target_` with its keywords, as Hydra would have read it.
    """
    if isinstance(given, str):
        return {"kind": given}
    if isinstance(given, Mapping):
        section: dict[str, Any] = schema.plain(given)
    else:
        require(
            callable(given) and not (isinstance(given, partial) and given.args),
            f"{name} cannot be this {type(given).__name__}: the module builds it when training "
            "starts. Pass a dictionary of settings, or functools.partial(CLASS, KEYWORD=VALUE).",
        )
        call = given if isinstance(given, partial) else partial(given)
        section = {"_target_": _path_if_importable(call.func)} | schema.plain(call.keywords)
    if section.get("matrices"):
        section["matrices"] = as_section(section["matrices"], "optimizer.matrices")
    if "schedulers" in section:  # SequentialLR and ChainedScheduler
        section["schedulers"] = [as_section(each, name) for each in section["schedulers"]]
    return section


def _path_if_importable(target: Any) -> Any:
    if not isinstance(target, type):
        return target
    module = sys.modules.get(target.__module__)
    is_importable = getattr(module, target.__qualname__, None) is target
    return class_path(target) if is_importable else target


def saveable(value: Any) -> Any:
    """Return settings with only plain values. Anything else, such as a lambda, is only named."""
    if isinstance(value, dict):
        return {key: saveable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [saveable(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return f"{UNSAVED} {getattr(value, '__qualname__', type(value).__name__)}"


def make_optimizer(
    network: Network, section: Mapping[str, Any], precision: str, of_loss: Weights = ()
) -> Optimizer:
    if "_target_" not in section:
        return MuonAdamW(network, OptimizerSettings.of(section), precision, of_loss)
    parameters = [*network.parameters(), *of_loss]
    if any(section.get(key) is not None for key in GROUP_KEYS):
        parameters = _groups(network, section, of_loss)
    return _with_closure(build_own(section, parameters))


def _with_closure(optimizer: Optimizer) -> Optimizer:
    """Let any `step` work under Lightning, whose closure makes the forward and backward passes.

    Many optimizers take no closure, or ignore it, so it runs before their step. One that requires
    a closure, such as L-BFGS, runs it itself. In float16, Lightning has run it and passes none.
    """
    own_step: Any = optimizer.step
    parameters = inspect.signature(own_step).parameters.values()
    taken = [each for each in parameters if each.name == "closure" or each.kind is each.VAR_KEYWORD]
    is_required = any(each.name == "closure" and each.default is each.empty for each in taken)

    @wraps(own_step)
    def step(_: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        if is_required and closure:
            return own_step(closure=closure)
        losses = [loss := closure and closure()]
        again = {"closure": lambda: losses.pop() if losses else closure and closure()}
        own_step(**again if taken else {})  # its first call of the closure has been made for it
        return loss

    optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
    return optimizer


def with_learning_rate(section: Mapping[str, Any], learning_rate: Any) -> dict[str, Any]:
    """Return an `optimizer` section in which every parameter group has this learning rate."""
    values, keys = schema.flatten(section), ("embedding_lr", "other_lr", "matrices.lr")
    rates = [key for key in keys if values.get(key) is not None]  # the others follow `lr`
    return schema.updated(section, dict.fromkeys(["lr", *rates], float(learning_rate)))
