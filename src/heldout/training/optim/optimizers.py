"""Builds the optimizer from its settings: `MuonAdamW`, or any class that a `_target_` names."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from heldout.nets.network import Network
from heldout.support.errors import require
from heldout.training.config import instantiate
from heldout.training.config.optimizer import SHARED_OPTIMIZER_KEYS, OptimizerSettings
from heldout.training.optim.muon import MuonAdamW, parameter_groups

# Each of these settings overrides one key of one parameter group.
_GROUP_KEYS = {
    "embedding_lr": ("embeddings", "lr"),
    "embedding_weight_decay": ("embeddings", "weight_decay"),
    "other_lr": ("other", "lr"),
}


def make_optimizer(network: Network, section: Mapping[str, Any], precision: str = "") -> Optimizer:
    if "_target_" not in section:
        return MuonAdamW(network, OptimizerSettings.of(section), precision)
    arguments = {
        key: value
        for key, value in section.items()
        if key not in SHARED_OPTIMIZER_KEYS and key not in _GROUP_KEYS
    }
    overrides = {key: section[key] for key in _GROUP_KEYS if section.get(key) is not None}
    if not overrides:  # one group, which is all that some optimizers take
        return instantiate.build(arguments, "optimizer", Optimizer, list(network.parameters()))
    groups: dict[str, dict[str, Any]] = {
        name: {"name": name, "params": members}
        for name, members in parameter_groups(network).items()
    }
    for key, value in overrides.items():
        group, setting = _GROUP_KEYS[key]
        groups[group][setting] = value
    return instantiate.build(arguments, "optimizer", Optimizer, list(groups.values()))


def scale_learning_rates(optimizer: Optimizer, factor: float) -> None:
    """Multiply the learning rate of every parameter group, before a scheduler has read it."""
    if factor == 1:
        return
    for group in optimizer.param_groups:
        require(
            group.get("lr") is not None,
            f"{type(optimizer).__name__} has no learning rate for lr_scale to multiply. Leave "
            "lr_scale out, or in a study, name another setting with --tune.",
        )
        group["lr"] = group["lr"] * factor


def with_learning_rate(section: Mapping[str, Any], learning_rate: Any) -> dict[str, Any]:
    """Return an `optimizer` section in which every parameter group has this learning rate."""
    keys = ["lr", "embedding_lr", "other_lr"]
    if "_target_" in section:  # a key that is not set would split its one group into three
        keys = [key for key in keys if key == "lr" or section.get(key) is not None]
    return dict(section) | dict.fromkeys(keys, float(learning_rate))
