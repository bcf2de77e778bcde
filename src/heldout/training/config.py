"""Every training setting with its type and its limits. The defaults live in configs/."""

import dataclasses
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from heldout.data.settings import DataSettings
from heldout.data.vocabulary import TokenizerSettings
from heldout.support import schema
from heldout.support.errors import (
    log,
    require,
    require_not_negative,
    require_positive,
    require_share,
)

NGRAM_PATH = "heldout.models.ngram.NgramModel"
MIXTURE_PATH = "heldout.models.mixture.MixtureModel"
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
        require_share("optimizer.", momentum=self.momentum, beta2=self.beta2, average=self.average)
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


def require_float32_weights(precision: object) -> None:
    require(
        not str(precision).startswith(("16-true", "bf16-true", "64", "transformer-engine")),
        f"precision={precision} changes the type of the weights, and a figure is exact only for "
        "float32 weights, scored in float32. Use 32-true, bf16-mixed or 16-mixed.",
    )


# Arguments of Lightning's Trainer that are not to be set, each with its reason.
_REFUSED = {
    "callbacks": "Add each with +callbacks.NAME._target_=CLASS, beside heldout's own.",
    "logger": "Choose them with logger=csv or logger=[csv,tensorboard].",
    "use_distributed_sampler": "Lightning's sampler repeats validation text to even out the "
    "ranks, which makes the figure wrong. heldout shares the text out itself.",
}


@dataclass(frozen=True)
class TrainerSettings:
    """The arguments that heldout reads. `others` go to Lightning's Trainer as they are."""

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
        require(self.devices != [], "trainer.devices is an empty list. Give a number or [0,1].")
        require(
            not isinstance(self.val_check_interval, float) or self.val_check_interval <= 1,
            "trainer.val_check_interval is a whole number of steps or a share of an epoch up to 1.",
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
    def grouped(section: Mapping[str, Any]) -> dict[str, Any]:
        """The section, with the keys that are not fields moved into `others`."""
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


@dataclass(frozen=True)
class Budget:
    epochs: int | None
    steps: int | None
    minutes: float | None = None
    # heldout writes these two, so that the config.yaml of a timed run repeats it exactly.
    ends: list[list[int]] | None = None  # pairs: from this step on, training was to end at that one
    by_steps: bool = False  # follow the record, and not the clock

    def __post_init__(self) -> None:
        require_positive("budget.", epochs=self.epochs, steps=self.steps, minutes=self.minutes)

    @property
    def follows_clock(self) -> bool:
        return bool(self.minutes) and not self.by_steps


@dataclass(frozen=True)
class ValidationSettings:
    window: int | None = None
    stride: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        require_positive("validation.", **vars(self))


@dataclass(frozen=True)
class EarlyStopping:
    patience: int | None
    min_delta: float

    def __post_init__(self) -> None:
        require_positive("early_stopping.", patience=self.patience)
        require_not_negative("early_stopping.", min_delta=self.min_delta)


@dataclass(frozen=True)
class Invocation:
    """How the job was asked for. It is no part of its configuration."""

    choices: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # an option for each group
    embedded: bool = False  # in a user's own process, by `heldout.train`
    job: str | None = None  # submitit's name for it, which it keeps when it is requeued
    kept: frozenset[str] = frozenset()  # keys that the user set, which heldout must not choose
    started: float = dataclasses.field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Settings:
    """A key that older runs lack has a default here, which does what they did."""

    data: DataSettings
    tokenizer: TokenizerSettings
    model: dict[str, Any]  # checked against the constructor that its _target_ names
    optimizer: dict[str, Any]
    trainer: TrainerSettings
    budget: Budget
    validation: ValidationSettings
    early_stopping: EarlyStopping
    batch_size: int
    seed: int
    out: str | None
    resume: bool
    init_from: str | None
    trust_code: bool
    compile: bool | Literal["reduce-overhead"]
    checkpoint_seconds: float
    sample_tokens: int
    scheduler: dict[str, Any] = dataclasses.field(default_factory=lambda: {"kind": "linear"})
    callbacks: dict[str, Any] | None = None
    logger: dict[str, Any] | None = None  # by name
    invocation: Invocation = Invocation()

    def __post_init__(self) -> None:
        require_positive("", batch_size=self.batch_size)
        require_not_negative(
            "",
            seed=self.seed,
            checkpoint_seconds=self.checkpoint_seconds,
            sample_tokens=self.sample_tokens,
        )
        require(self.seed < 2**32, "seed must be below 2^32.")
        require("_target_" in self.model, "model._target_ must name a class. See configs/model.")
        require("vocab_size" not in self.model, "The vocabulary's size is tokenizer.vocab_size.")
        require(
            self.compile != "reduce-overhead" or self.trainer.accumulate_grad_batches == 1,
            "compile=reduce-overhead replays CUDA graphs, which overwrite accumulated gradients. "
            "Use compile=true, or trainer.accumulate_grad_batches=1.",
        )
        require(
            not (self.budget.minutes and self.trainer.max_time),
            "budget.minutes and trainer.max_time both set the time. Leave trainer.max_time out.",
        )
        require(
            self.limits() != (None, None) or self.trainer.max_time or self.budget.minutes,
            "Training needs an end: set budget.minutes, trainer.max_steps, max_epochs or max_time.",
        )

    @staticmethod
    def of(config: Mapping[str, Any], invocation: Invocation) -> "Settings":
        require("invocation" not in config, "There is no setting invocation.")
        config = dict(config)
        if isinstance(config.get("trainer"), Mapping):
            config["trainer"] = TrainerSettings.grouped(config["trainer"])
        values = schema.checked(Settings, config, "", supplied={"invocation"})
        given = {key: value for key, value in values.items() if key in config}
        settings = Settings(**given, invocation=invocation)
        settings._check_rates()
        return settings

    def _check_rates(self) -> None:
        rates = OptimizerSettings.of(self.optimizer)
        if "_target_" in self.scheduler:
            return
        kind = SchedulerSettings.of(self.scheduler).kind
        if kind != "linear" and rates.decay_share != OptimizerSettings.decay_share:
            log.warning("optimizer.decay_share shapes scheduler=linear, and not %s.", kind)

    def to_config(self) -> dict[str, Any]:
        """What config.yaml holds."""
        config = dataclasses.asdict(self)
        del config["invocation"]
        config["trainer"] |= config["trainer"].pop("others")
        if "_target_" not in self.optimizer:
            config["optimizer"] = dataclasses.asdict(OptimizerSettings.of(self.optimizer))
        if self.logger and len(self.logger) == 1:
            [config["logger"]] = config["logger"].values()
        return config

    def with_choices(self, choices: Mapping[str, Any]) -> "Settings":
        """With values for dotted keys, which heldout has chosen and so need no check."""
        settings = self
        for key, value in choices.items():
            settings = _replaced(settings, key.split("."), value)
        return settings

    @property
    def is_ngram(self) -> bool:
        return bool(self.model["_target_"] == NGRAM_PATH)

    @property
    def is_mixture(self) -> bool:
        return bool(self.model["_target_"] == MIXTURE_PATH)

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != "_target_"}

    def limits(self) -> tuple[int | None, int | None]:
        """The most epochs, and the most steps."""
        epochs, steps = self.trainer.max_epochs, self.trainer.max_steps
        if not (epochs or steps):
            return self.budget.epochs, self.budget.steps
        return None if epochs == -1 else epochs, None if steps == -1 else steps


def _replaced(section: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(section, dict):
        return section | {name: _replaced(section.get(name, {}), rest, value)}
    return dataclasses.replace(section, **{name: _replaced(getattr(section, name), rest, value)})
