"""The `optimizer` and `scheduler` sections. Their defaults are in configs/."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from heldout.support import schema
from heldout.support.errors import require, require_fraction, require_not_negative, require_positive
from heldout.training.config.defaults import optimizer_defaults

# These keys hold for every optimizer. The others configure MuonAdamW, or go to a `_target_`.
SHARED_OPTIMIZER_KEYS = (
    *("warmup_steps", "decay_share", "average", "activation_penalty", "temporal_penalty"),
)


@dataclass(frozen=True)
class OptimizerSettings:
    kind: Literal["muon", "adamw"]
    lr: float  # the peak for the net's weight matrices only; the other groups do not follow it
    embedding_lr: float  # the peak for the embeddings and the head's weight
    other_lr: float  # the peak for all other parameters, such as biases and gains
    momentum: float  # Muon's momentum, and AdamW's beta1
    beta2: float
    epsilon: float
    weight_decay: float
    embedding_weight_decay: float
    warmup_steps: int
    decay_share: float  # the last fraction of training, over which scheduler=linear falls to 0
    average: float  # the decay of an exponential moving average (EMA) of the weights; 0 for none
    activation_penalty: float  # AWD-LSTM's activation regularisation (AR); see loss.py
    temporal_penalty: float  # AWD-LSTM's temporal activation regularisation (TAR)

    def __post_init__(self) -> None:
        require_not_negative("optimizer.", **{k: v for k, v in vars(self).items() if k != "kind"})
        require_fraction(
            "optimizer.", momentum=self.momentum, beta2=self.beta2, average=self.average
        )
        require_positive("optimizer.", epsilon=self.epsilon)
        require(
            self.decay_share <= 1,
            "optimizer.decay_share is a fraction of training, so it can be at most 1.",
        )

    @staticmethod
    def of(section: Mapping[str, Any]) -> "OptimizerSettings":
        """Check an `optimizer` section, and fill in the keys that it lacks."""
        if "_target_" in section:
            section = {key: section[key] for key in SHARED_OPTIMIZER_KEYS if key in section}
        return schema.build(OptimizerSettings, optimizer_defaults() | dict(section), "optimizer.")


@dataclass(frozen=True)
class SchedulerSettings:
    kind: Literal["linear", "cosine", "constant"]

    @staticmethod
    def of(section: Mapping[str, Any]) -> "SchedulerSettings":
        return schema.build(SchedulerSettings, section, "scheduler.")
