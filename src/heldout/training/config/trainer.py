"""The `trainer` section: the arguments of Lightning's Trainer, with those that are refused."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from heldout.support.errors import require, require_not_negative, require_positive


def require_float32_weights(precision: object) -> None:
    require(
        not str(precision).startswith(("16-true", "bf16-true", "64", "transformer-engine")),
        f"precision={precision} changes the type of the weights, and a perplexity is exact only "
        "for float32 weights, scored in float32. Use 32-true, bf16-mixed or 16-mixed.",
    )


# Arguments of Lightning's Trainer that are not to be set, each with its reason.
_REFUSED = {
    "callbacks": "Add each with +callbacks.NAME._target_=CLASS, beside heldout's own.",
    "logger": "Choose them with logger=csv or logger=[csv,tensorboard].",
    "use_distributed_sampler": "Lightning's sampler repeats validation text to even out the "
    "ranks, which makes the perplexity wrong. heldout shards the text itself.",
}


@dataclass(frozen=True)
class TrainerSettings:
    """The Trainer arguments that heldout reads. Those in `others` are passed on unchanged."""

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: int | list[int] | Literal["auto"]
    num_nodes: int | Literal["auto"]
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] | dict[str, Any]
    precision: Literal["auto", "32-true", 32, "bf16-mixed", "16-mixed"]
    max_epochs: int | None
    max_steps: int | None
    val_check_interval: int | float | str | dict[str, int] | None
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    enable_progress_bar: bool
    detect_anomaly: bool
    profiler: Literal["simple", "advanced", "pytorch"] | dict[str, Any] | None
    max_time: str | dict[str, int] | None = None
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    check_val_every_n_epoch: int | None = None
    log_every_n_steps: int | None = None
    deterministic: bool | Literal["warn"] | None = None
    fast_dev_run: bool | int | None = None
    others: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        numbers = {k: v for k, v in vars(self).items() if type(v) in (int, float)}
        may_be_zero = ("gradient_clip_val", "limit_val_batches", "fast_dev_run")
        require_not_negative("trainer.", **{key: numbers.pop(key, 0) for key in may_be_zero})
        for key in ("max_epochs", "max_steps", "devices"):  # Lightning's "no limit" and "all"
            if numbers.get(key) == -1:
                del numbers[key]
        require_positive("trainer.", **numbers)
        require(
            self.devices != [],
            "trainer.devices is an empty list. Give a number, or a list of GPUs such as [0,1].",
        )
        require(
            not isinstance(self.val_check_interval, float) or self.val_check_interval <= 1,
            "trainer.val_check_interval must be a whole number of steps, or a fraction of an "
            "epoch up to 1.",
        )
        for key in ("max_time", "val_check_interval"):
            value = getattr(self, key)
            units = {"weeks", "days", "hours", "minutes", "seconds", "milliseconds"}
            require(
                re.fullmatch(r"\d+(:\d+){3}", value)
                if isinstance(value, str)
                else not isinstance(value, dict) or value.keys() <= units,
                f"As a time, trainer.{key} is written DD:HH:MM:SS or {{minutes:10}}, not {value}.",
            )
        for key, reason in _REFUSED.items():
            require(not self.others.get(key), f"trainer.{key} cannot be set. {reason}")

    @staticmethod
    def split_off_others(section: Mapping[str, Any]) -> dict[str, Any]:
        """Return the section, with the keys that are not fields moved into `others`."""
        require_float32_weights(section.get("precision"))
        # YAML reads an unquoted 10:00 as 600, and Lightning takes no number.
        require(
            type(section.get("max_time")) not in (int, float),
            "trainer.max_time is written DD:HH:MM:SS, as in trainer.max_time=00:00:10:00 for ten "
            "minutes. In a YAML file, put it in quotes.",
        )
        names = {field.name for field in dataclasses.fields(TrainerSettings)} - {"others"}
        others = {key: value for key, value in section.items() if key not in names}
        return {key: section[key] for key in section if key in names} | {"others": others}
