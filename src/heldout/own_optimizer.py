"""The settings of an optimizer that is named by its class.

To be compared with the stock AdamW, a class needs the same three parameter groups. Added to a stock
section, which has a `kind`, it also gets that section's values, and so changes only the update
rule. In a section of its own, its `lr` and `weight_decay` are those of the matrices, and the other
groups keep the stock proportions to them.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from heldout.support.errors import HeldoutError, require
from heldout.support.importing import instantiate

if TYPE_CHECKING:
    from torch.optim import Optimizer

# These keys hold for every optimizer.
SHARED_KEYS = ("warmup_steps", "decay_share", "average", "activation_penalty", "temporal_penalty")
# Each of these sets one key of one group, unless it is null. If all are null, there is one group.
GROUP_KEYS = {
    "embedding_lr": ("embeddings", "lr"),
    "embedding_weight_decay": ("embeddings", "weight_decay"),
    "other_lr": ("other", "lr"),
    "other_weight_decay": ("other", "weight_decay"),
}
PLANNED_KEYS = ("embedding_lr", "embedding_weight_decay", "other_lr")  # other_weight_decay is 0
_STOCK_KEYS = ("kind", "lr", "weight_decay", "momentum", "beta2", "epsilon")


def with_open_groups(section: Any) -> Any:
    """Leave it to a plan to set the groups of a class, where its section does not."""
    if not isinstance(section, Mapping) or "_target_" not in section:
        return section
    in_place_of_adamw = {"kind": "adamw"} if "kind" in section else {}
    return dict.fromkeys(PLANNED_KEYS, "auto") | dict(section) | in_place_of_adamw


def build_own(section: Mapping[str, Any], parameters: list[Any]) -> "Optimizer":
    """Build the class of an `optimizer` section, or that of its `matrices`."""
    from torch import Tensor
    from torch.optim import Optimizer

    own = {k: v for k, v in section.items() if k not in (*SHARED_KEYS, *GROUP_KEYS)}
    name, stock = "optimizer", {}
    if "kind" in section:
        stock, beta1 = {key: own.pop(key) for key in _STOCK_KEYS}, section["momentum"]
        stock |= {"betas": (beta1, stock["beta2"]), "beta1": beta1, "eps": stock["epsilon"]}
    if matrices := own.pop("matrices", None):
        name, own = "optimizer.matrices", matrices
    built = instantiate(own, name, Optimizer, parameters, offered=stock)
    require(
        all(isinstance(group.get("lr"), float | int | Tensor) for group in built.param_groups),
        f"{name} must keep a number as `lr` in its defaults, for the schedule to set.",
    )
    return built


def group_values(section: Mapping[str, Any], stock: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the `PLANNED_KEYS` of a class come to, by dotted key, given the stock AdamW's."""
    if "_target_" not in section:
        return {}
    import torch

    filled = {k: stock.get(f"optimizer.{k}") if v == "auto" else v for k, v in section.items()}
    groups = [{"params": [torch.zeros(2, 2, requires_grad=True)]} for _ in range(3)]
    try:
        own = build_own(filled, groups).defaults
    except HeldoutError:  # L-BFGS, for one, refuses groups. Any other fault shows again in training
        own = {}
    if not own.get("lr"):
        return {f"optimizer.{key}": None for key in PLANNED_KEYS}
    values = {}
    for key in () if "kind" in section else PLANNED_KEYS:
        setting = GROUP_KEYS[key][1]
        proportion = stock[f"optimizer.{key}"] / stock[f"optimizer.{setting}"]
        values[f"optimizer.{key}"] = float(f"{proportion * own.get(setting, 0):.4g}")
    return values
