"""The settings of the optimizer and of its schedule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from heldout.support import schema
from heldout.support.errors import require, require_fraction, require_not_negative, require_positive

# These hold for every optimizer. The other keys belong to heldout's own, or go to a `_target_`.
SHARED_OPTIMIZER_KEYS = (
    *("warmup_steps", "decay_share", "average", "activation_penalty", "temporal_penalty"),
)


@dataclass(frozen=True)
class OptimizerSettings:
    """These have defaults here too, for use from Python."""

    kind: Literal["muon", "adamw"] = "muon"
    lr: float = 0.02
    embedding_lr: float = 0.015
    other_lr: float = 0.02
    momentum: float = 0.9
    beta2: float = 0.99
    epsilon: float = 1e-5
    weight_decay: float = 0.05
    embedding_weight_decay: float = 0.3
    warmup_steps: int = 10
    decay_share: float = 0.7
    average: float = 0.0
    activation_penalty: float = 0.0
    temporal_penalty: float = 0.0

    def __post_init__(self) -> None:
        require_not_negative("optimizer.", **{k: v for k, v in vars(self).items() if k != "kind"})
        require_fraction(
            "optimizer.", momentum=self.momentum, beta2=self.beta2, average=self.average
        )
        require_positive("optimizer.", epsilon=self.epsilon)
        require(self.decay_share <= 1, "optimizer.decay_share is a share of training: at most 1.")

    @staticmethod
    def of(section: Mapping[str, Any]) -> "OptimizerSettings":
        if "_target_" in section:
            section = {key: section[key] for key in SHARED_OPTIMIZER_KEYS if key in section}
        return schema.build(OptimizerSettings, section, "optimizer.")


@dataclass(frozen=True)
class SchedulerSettings:
    kind: Literal["linear", "cosine", "constant"]

    @staticmethod
    def of(section: Mapping[str, Any]) -> "SchedulerSettings":
        return schema.build(SchedulerSettings, section, "scheduler.")
