"""Every training setting with its type and its limits. The defaults live in configs/."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from heldout.data.settings import DataSettings
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.support import schema
from heldout.support.errors import (
    log,
    require,
    require_not_negative,
    require_positive,
)
from heldout.support.limits import require_within_limits
from heldout.training.config.optimizer import OptimizerSettings, SchedulerSettings
from heldout.training.config.trainer import TrainerSettings

NGRAM_PATH = "heldout.models.ngram.NgramModel"
MIXTURE_PATH = "heldout.models.mixture.MixtureModel"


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
        require_within_limits(config)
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
