"""The settings of an optimizer that is named by its class.

To be compared with the stock AdamW, a class needs the same three parameter groups. Added to a stock
section, which has a `kind`, it also gets that section's values, and so changes only the update
rule. In a section of its own, only Adam's kin get the groups, in the stock proportions to `lr`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from heldout.support import schema
from heldout.support.errors import require
from heldout.support.importing import class_of, instantiate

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


def has_stock_groups(section: Mapping[str, Any]) -> bool:
    return "kind" in section or "betas" in _defaults(section, "optimizer")


def _defaults(own: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the parameters of a section's class, each with its default or else None."""
    from torch.optim import Optimizer

    target = own["_target_"] if callable(own.get("_target_")) else class_of(own, name, Optimizer)
    named = schema.parameters_of(target, eval_str=False) if isinstance(target, type) else {}
    return {key: None if p.default is p.empty else p.default for key, p in named.items()}


def _split(section: Mapping[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the key of the class's section, its own keys, and the stock values that it gets."""
    import numpy as np

    own = {k: v for k, v in section.items() if k not in (*SHARED_KEYS, *GROUP_KEYS)}
    name, stock = "optimizer", {}
    if "kind" in section:
        stock, beta1 = {key: own.pop(key) for key in _STOCK_KEYS}, section["momentum"]
        stock |= {"betas": (beta1, stock["beta2"]), "beta1": beta1, "eps": stock["epsilon"]}
    if matrices := own.pop("matrices", None):
        name, own = "optimizer.matrices", matrices
    named = {k: v for k, v in _defaults(own, name).items() if k in stock and k not in own}
    # A default of another shape, such as Adafactor's pair of `eps`, means something else.
    fitting = (k for k, v in named.items() if v is None or np.shape(v) == np.shape(stock[k]))
    return name, own, {key: stock[key] for key in fitting}


def replaced_defaults(section: Mapping[str, Any]) -> str:
    """Say which stock values a class gets in place of its own defaults, besides `optimizer.lr`.

    They are no keys of config.yaml, where they would win over a later `optimizer.momentum`.
    """
    if "_target_" not in section and not section.get("matrices"):
        return ""
    name, own, taken = _split(section)
    defaults = _defaults(own, name)
    replaced = (k for k, value in taken.items() if k != "lr" and value != defaults[k])
    listed = ", ".join(f"{key}={taken[key]} (not {defaults[key]})" for key in replaced)
    return listed and f"Chosen for {own['_target_']}, from the stock settings: {listed}"


def build_own(section: Mapping[str, Any], parameters: list[Any]) -> "Optimizer":
    """Build the class of an `optimizer` section, or that of its `matrices`."""
    from torch import Tensor
    from torch.optim import Optimizer

    name, own, taken = _split(section)
    built = instantiate(own, name, Optimizer, parameters, **taken)
    require(
        all(isinstance(group.get("lr"), float | int | Tensor) for group in built.param_groups),
        f"{name} must keep a number as `lr` in its defaults, for the schedule to set.",
    )
    return built


def group_values(section: Mapping[str, Any], stock: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `PLANNED_KEYS` of a class's own section by dotted key, given the stock AdamW's."""
    if "kind" in section or all(section[key] != "auto" for key in PLANNED_KEYS):
        return {}
    import torch

    values: dict[str, Any] = {f"optimizer.{key}": None for key in PLANNED_KEYS}
    if has_stock_groups(section):
        own = build_own(section, [torch.zeros(2, 2, requires_grad=True)]).param_groups[0]
        for key in PLANNED_KEYS:
            setting = GROUP_KEYS[key][1]
            proportion = stock[f"optimizer.{key}"] / stock[f"optimizer.{setting}"]
            values[f"optimizer.{key}"] = float(f"{proportion * own.get(setting, 0):.4g}")
    return values
