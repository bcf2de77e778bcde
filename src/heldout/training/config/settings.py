"""Every training setting, with its type and its limits. The defaults are in configs/."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from heldout.data.settings import DataSettings
from heldout.data.tokenizers.vocabulary import TokenizerSettings
from heldout.runs.folder import Run
from heldout.support import schema
from heldout.support.errors import log, require, require_not_negative, require_positive
from heldout.support.limits import require_within_limits
from heldout.training.config.defaults import optimizer_defaults
from heldout.training.config.length import TrainingLength
from heldout.training.config.optimizer import OptimizerSettings, SchedulerSettings
from heldout.training.config.trainer import TrainerSettings

NGRAM_PATH = "heldout.models.ngram.NgramModel"
MIXTURE_PATH = "heldout.models.mixture.MixtureModel"

# batch_size=auto takes this many tokens, in a number of sequences between these two limits.
_AUTO_BATCH_TOKENS, _AUTO_BATCH_LIMITS = 2048, (8, 32)

ModelKind = Literal["neural", "ngram", "mixture"]
Overrides = dict[str, Any]  # values by dotted key, as they would be typed


def model_kind(model: Mapping[str, Any]) -> ModelKind:
    """Tell the kind of a `model` section without importing it, since n-grams need no torch."""
    kinds: dict[Any, ModelKind] = {NGRAM_PATH: "ngram", MIXTURE_PATH: "mixture"}
    return kinds.get(model.get("_target_"), "neural")


@dataclass(frozen=True)
class BudgetSettings:
    """The `budget` section. Read it through `Settings.length`."""

    epochs: int | None
    steps: int | None
    minutes: float | None = None
    # heldout writes these two, so that the config.yaml of a timed run repeats it exactly. `ends`
    # holds [from_step, max_steps] pairs, and `by_steps` says to replay them and ignore the clock.
    # In a mixture, timed or not, `by_steps` also says that `model.members` is complete.
    ends: list[list[int]] | None = None
    by_steps: bool = False

    def __post_init__(self) -> None:
        require_positive("budget.", epochs=self.epochs, steps=self.steps, minutes=self.minutes)


@dataclass(frozen=True)
class ValidationSettings:
    window: int | None = None
    stride: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        require_positive("validation.", **vars(self))


@dataclass(frozen=True)
class EarlyStoppingSettings:
    patience: int | None
    min_delta: float

    def __post_init__(self) -> None:
        require_positive("early_stopping.", patience=self.patience)
        require_not_negative("early_stopping.", min_delta=self.min_delta)


@dataclass(frozen=True)
class Invocation:
    """How the job was started. None of this is part of its configuration."""

    groups: Mapping[str, Any] = field(default_factory=dict)  # the option of each Hydra group
    embedded: bool = False  # whether `heldout.train` runs it in a user's own process
    submitit_job: str | None = None  # the job's id, which stays the same when it is requeued
    started: float = field(default_factory=time.monotonic)


@dataclass(frozen=True)
class Origins:
    """Where the values came from, by dotted key. origins.py says what follows from that."""

    typed: frozenset[str] = frozenset()  # on the command line, the names of groups included
    # Whether all other keys are a saved run's, including those that its config.yaml leaves out.
    is_inherited: bool = False
    chosen: Mapping[str, Any] = field(default_factory=dict)  # by heldout, with their values
    # The values that were asked for, where the text was too short for them.
    requested: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Settings:
    """The checked settings of one job, as `resolve` makes them.

    A field has a default here only if older runs lack its key. That default keeps their behaviour.
    """

    data: DataSettings
    tokenizer: TokenizerSettings
    model: dict[str, Any]  # checked later, against the constructor that its _target_ names
    optimizer: dict[str, Any]
    trainer: TrainerSettings
    budget: BudgetSettings
    validation: ValidationSettings
    early_stopping: EarlyStoppingSettings
    batch_size: int | Literal["auto"]  # read it through `sequences_per_batch`
    seed: int
    out: str | None
    resume: bool
    init_from: str | None
    trust_code: bool
    compile: bool | Literal["reduce-overhead"]
    checkpoint_seconds: float
    sample_tokens: int
    scheduler: dict[str, Any] = field(default_factory=lambda: {"kind": "linear"})
    lr_scale: float = 1.0
    continuing: bool = False
    choices_from: str | None = None
    context_mixing: bool | Literal["auto"] = False
    callbacks: dict[str, Any] | None = None
    logger: dict[str, Any] | None = None  # each logger's settings, by its name
    invocation: Invocation = Invocation()
    origins: Origins = Origins()

    def __post_init__(self) -> None:
        require_positive("", batch_size=self.sequences_per_batch, lr_scale=self.lr_scale)
        require_not_negative(
            "",
            seed=self.seed,
            checkpoint_seconds=self.checkpoint_seconds,
            sample_tokens=self.sample_tokens,
        )
        require("_target_" in self.model, "model._target_ must name a class. See configs/model.")
        require(
            "vocab_size" not in self.model,
            "The model takes its vocabulary from the tokenizer. Set tokenizer.vocab_size instead.",
        )
        require(
            self.compile != "reduce-overhead" or self.trainer.accumulate_grad_batches == 1,
            "compile=reduce-overhead replays CUDA graphs, which overwrite accumulated gradients. "
            "Use compile=true, or trainer.accumulate_grad_batches=1.",
        )
        self.length.require_stop_condition()

    @staticmethod
    def of(config: Mapping[str, Any], invocation: Invocation, origins: Origins) -> "Settings":
        """Check a plain configuration, and refuse unknown keys, wrong types and wrong values."""
        config = dict(config)
        require_within_limits(config)
        if isinstance(config.get("trainer"), Mapping):
            config["trainer"] = TrainerSettings.split_off_others(config["trainer"])
        values = schema.checked(Settings, config, "", supplied={"invocation", "origins"})
        given = {key: value for key, value in values.items() if key in config}
        settings = Settings(**given, invocation=invocation, origins=origins)
        settings._check_optimizer_and_scheduler()
        return settings

    def _check_optimizer_and_scheduler(self) -> None:
        optimizer = OptimizerSettings.of(self.optimizer)
        if "_target_" in self.scheduler:
            return
        kind = SchedulerSettings.of(self.scheduler).kind
        if kind != "linear" and optimizer.decay_share != optimizer_defaults()["decay_share"]:
            log.warning(
                "optimizer.decay_share applies only to scheduler=linear, and has no effect on %s.",
                kind,
            )

    def to_config(self) -> dict[str, Any]:
        """Return what config.yaml holds."""
        config = dataclasses.asdict(self)
        del config["invocation"], config["origins"]
        config["trainer"] |= config["trainer"].pop("others")
        if "_target_" not in self.optimizer:
            config["optimizer"] = dataclasses.asdict(OptimizerSettings.of(self.optimizer))
        if self.logger and len(self.logger) == 1:
            [config["logger"]] = config["logger"].values()
        return config

    def with_values(self, values: Mapping[str, Any]) -> "Settings":
        """Return a copy with other values for some dotted keys."""
        settings = self
        for key, value in values.items():
            settings = _replaced(settings, key.split("."), value)
        return settings

    def with_choices(self, choices: Mapping[str, Any]) -> "Settings":
        """Like `with_values`, and remember that heldout chose these values."""
        chosen = {**self.origins.chosen, **choices}
        chosen.pop("budget.ends", None)  # this is a record of the clock, and not a choice
        return self.with_values({**choices, "origins.chosen": chosen})

    @property
    def length(self) -> TrainingLength:
        return TrainingLength.of(vars(self.budget), vars(self.trainer))

    @property
    def sequences_per_batch(self) -> int:
        if self.batch_size != "auto":
            return self.batch_size
        context, (fewest, most) = self.model.get("context"), _AUTO_BATCH_LIMITS
        if not (isinstance(context, int) and context > 0):
            return most
        return min(most, max(fewest, _AUTO_BATCH_TOKENS // context))

    @property
    def model_kind(self) -> ModelKind:
        return model_kind(self.model)

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != "_target_"}

    @property
    def requested_run(self) -> Run | None:
        """The run folder that `out` names, which need not exist yet."""
        return Run(Path(self.out).expanduser()) if self.out else None


def _replaced(section: Any, path: Sequence[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(section, dict):
        return section | {name: _replaced(section.get(name, {}), rest, value)}
    return dataclasses.replace(section, **{name: _replaced(getattr(section, name), rest, value)})
