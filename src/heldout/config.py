"""`Config`: every training setting, with its type and its range. The defaults are in configs/.

A setting that heldout may choose is `auto` until plan.py fills it in. Any other value holds.
"""

import copy
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from heldout.data.settings import DataSettings, TokenizerSettings
from heldout.own_optimizer import GROUP_KEYS, PLANNED_KEYS, SHARED_KEYS, with_open_groups
from heldout.support import schema
from heldout.support.errors import require
from heldout.support.schema import (
    Fraction,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Section,
)

if TYPE_CHECKING:
    from heldout.nets.base import Net
    from heldout.nets.network import Network

AUTO: Literal["auto"] = "auto"
Auto = Literal["auto"]
Values = dict[str, Any]  # settings by dotted key, as they are typed on the command line
ModelKind = Literal["neural", "ngram", "mixture"]

NGRAM_PATH = "heldout.models.ngram.NgramModel"
MIXTURE_PATH = "heldout.models.mixture.MixtureModel"
LEARNING_RATES = ("optimizer.lr", "optimizer.embedding_lr", "optimizer.other_lr")
OPTIMIZER_NAMES = ("optimizer.kind", "optimizer._target_", "optimizer.matrices._target_")
# The settings that a plan fills in where they say `auto`. The net itself works out its hashed
# tables and its pointer, and the hardware is no part of a plan.
DROPOUTS = ("dropout", "input_dropout", "ngram_dropout", "embedding_dropout", "head.dropout")
PLANNED = {
    *(f"model.{key}" for key in ("layers", "width", "heads", "hidden", "context", "head.tied")),
    *(f"model.{key}" for key in (*DROPOUTS, "head.cutoffs")),
    *(f"optimizer.{key}" for key in ("lr", "weight_decay", "epsilon", *PLANNED_KEYS)),
    *("optimizer.decay_share", "lr_scale", "batch_size", "budget.epochs", "budget.steps"),
    *("trainer.val_check_interval", "validation.max_tokens"),
}


def config_folder() -> Path:
    """Return the folder of YAML files: the copy in an installed wheel, or else the checkout's."""
    package = Path(__file__).resolve().parent
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def defaults_in(name: str) -> dict[str, Any]:
    """Return the settings of one file, such as "train" or "optimizer/adamw"."""
    return copy.deepcopy(_read(config_folder() / f"{name}.yaml"))


@cache
def _read(path: Path) -> dict[str, Any]:
    from omegaconf import OmegaConf  # PyYAML alone would read 3e-4 as a string

    content: Any = OmegaConf.to_container(OmegaConf.load(path))
    inherited: dict[str, Any] = {}
    for base in content.pop("defaults", []):
        if isinstance(base, str) and base != "_self_":  # another file of the same group
            inherited |= _read(path.with_stem(base))
    return inherited | dict(content)


def default_tokenizer(data_name: str) -> str:
    """Return the kind of tokenizer that `data=NAME` selects."""
    path = config_folder() / "data" / f"{data_name}.yaml"
    selected = path.is_file() and re.search(r"override /tokenizer: (\w+)", path.read_text("utf-8"))
    return selected[1] if selected else "char"


class OptimizerSettings(Section):
    """The `optimizer` section of a plan."""

    kind: Literal["muon", "adamw"]
    lr: NonNegativeFloat  # the peak for the net's weight matrices only
    embedding_lr: NonNegativeFloat  # the peak for the embeddings and the head's weight
    other_lr: NonNegativeFloat  # the peak for all other parameters, such as biases and gains
    momentum: Fraction  # Muon's momentum, and AdamW's beta1
    beta2: Fraction
    epsilon: PositiveFloat
    weight_decay: NonNegativeFloat
    embedding_weight_decay: NonNegativeFloat
    other_weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt
    decay_share: Annotated[float, Field(ge=0, le=1)]  # over which scheduler=linear falls to 0
    average: Fraction  # the decay of an exponential moving average (EMA) of the weights; 0 for none
    activation_penalty: NonNegativeFloat  # AWD-LSTM's activation regularisation (AR)
    temporal_penalty: NonNegativeFloat  # AWD-LSTM's temporal activation regularisation (TAR)
    matrices: dict[str, Any] | None = None  # a class that trains the matrices in place of `kind`

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> Self:
        """Check a section, except for the keys that only the user's own class can check."""
        if "_target_" in section:
            require(
                not section.get("matrices"),
                "optimizer.matrices leaves the other parameters to the stock AdamW, and "
                "optimizer._target_ takes them all. Use one of the two.",
            )
            known = cls.model_fields if "kind" in section else [*SHARED_KEYS, *GROUP_KEYS]
            unused = dict.fromkeys(cls.model_fields, 0.5) | {"kind": "adamw", "matrices": None}
            section = unused | {k: v for k, v in section.items() if k in known and v is not None}
        return schema.build(cls, section, "optimizer.")


class SchedulerSettings(Section):
    kind: Literal["linear", "cosine", "constant"]

    @classmethod
    def of(cls, section: Mapping[str, Any]) -> Self:
        return schema.build(cls, section, "scheduler.")


class BudgetSettings(Section):
    epochs: PositiveInt | Auto | None
    steps: PositiveInt | Auto | None
    minutes: PositiveFloat | None


class ValidationSettings(Section):
    window: PositiveInt | None
    stride: PositiveInt | None
    max_tokens: PositiveInt | Auto | None


class EarlyStoppingSettings(Section):
    patience: PositiveInt | None
    min_delta: NonNegativeFloat


def require_float32_weights(precision: Any) -> Any:
    require(
        not str(precision).startswith(("16-true", "bf16-true", "64", "transformer-engine")),
        f"precision={precision} changes the type of the weights, and a perplexity is exact only "
        "for float32 weights, scored in float32. Use 32-true, bf16-mixed or 16-mixed.",
    )
    return precision


_Limit = PositiveInt | Literal[-1] | None  # -1 is Lightning's "no limit"
_Share = Annotated[float, Field(gt=0, le=1)]
_TimeUnits = dict[Literal["weeks", "days", "hours", "minutes", "seconds", "milliseconds"], int]
# Arguments of Lightning's Trainer that are not to be set, each with its reason.
_REFUSED = {
    "callbacks": "Add each with +callbacks.NAME._target_=CLASS, beside heldout's own.",
    "logger": "Choose them with logger=csv or logger=[csv,tensorboard].",
    "use_distributed_sampler": "Lightning's sampler repeats validation text to even out the "
    "ranks, which makes the perplexity wrong. heldout shards the text itself.",
}


class TrainerSettings(Section):
    """The arguments of Lightning's Trainer that heldout reads. Any others are passed on."""

    model_config = ConfigDict(extra="allow")

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: (
        PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal["auto", -1]
    )
    num_nodes: PositiveInt | Auto
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"] | dict[str, Any]
    precision: Annotated[
        Literal["auto", "32-true", 32, "bf16-mixed", "16-mixed"],
        BeforeValidator(require_float32_weights),
    ]
    max_epochs: _Limit
    max_steps: _Limit
    val_check_interval: PositiveInt | _Share | str | _TimeUnits | None
    accumulate_grad_batches: PositiveInt
    gradient_clip_val: NonNegativeFloat | None
    enable_progress_bar: bool
    detect_anomaly: bool
    profiler: Literal["simple", "advanced", "pytorch"] | dict[str, Any] | None
    max_time: Any
    limit_train_batches: PositiveInt | _Share | None
    limit_val_batches: NonNegativeInt | NonNegativeFloat | None
    check_val_every_n_epoch: PositiveInt | None
    log_every_n_steps: PositiveInt | None
    deterministic: bool | Literal["warn"] | None
    fast_dev_run: bool | NonNegativeInt | None

    @property
    def others(self) -> dict[str, Any]:
        return self.model_extra or {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        times = {"max_time": self.max_time}
        if isinstance(self.val_check_interval, str) and self.val_check_interval != AUTO:
            times["val_check_interval"] = self.val_check_interval
        for key, value in times.items():
            require(
                isinstance(value, dict | None) or re.fullmatch(r"\d+(:\d+){3}", str(value)),
                f"As a time, trainer.{key} is written DD:HH:MM:SS or {{minutes:10}}, not {value}. "
                "In a YAML file, put it in quotes.",  # YAML reads an unquoted 10:00 as 600
            )
        if isinstance(self.max_time, dict):
            schema.check(self.max_time, _TimeUnits, "trainer.max_time")
        for key, reason in _REFUSED.items():
            require(not self.others.get(key), f"trainer.{key} cannot be set. {reason}")
        return self


def loggers_by_name(loggers: Any) -> Any:
    """Return the `logger` section as {name: settings}. A single logger's keys need no name."""
    if not isinstance(loggers, Mapping):
        return loggers
    named = {k: dict(v) for k, v in loggers.items() if isinstance(v, Mapping) and "_target_" in v}
    unnamed = {key: value for key, value in loggers.items() if key not in named}
    if "_target_" in unnamed:
        name = str(unnamed["_target_"]).rpartition(".")[2].lower().removesuffix("logger")
        return named | {name: unnamed}
    require(
        not unnamed or len(named) == 1,
        f"logger.{next(iter(unnamed), '')} does not say which logger it is for. Choose one, as in "
        "logger=csv. If you use several, put the logger's name in the key, as in "
        "logger.wandb.project=NAME.",
    )
    return {name: keys | unnamed for name, keys in named.items()} or None


def model_kind(model: Mapping[str, Any]) -> ModelKind:
    """Tell the kind of a `model` section without importing it, since n-grams need no torch."""
    kinds: dict[Any, ModelKind] = {NGRAM_PATH: "ngram", MIXTURE_PATH: "mixture"}
    return kinds.get(model.get("_target_"), "neural")


class Config(Section):
    """The checked settings of one job. docs/configuration.md explains each of them."""

    format_version: Literal[3]
    data: DataSettings
    tokenizer: TokenizerSettings
    model: dict[str, Any]  # checked later, against the constructor that its _target_ names
    optimizer: Annotated[dict[str, Any], BeforeValidator(with_open_groups)]
    scheduler: dict[str, Any]
    loss: dict[str, Any] | None = None  # a class that takes the place of cross-entropy in training
    trainer: TrainerSettings
    budget: BudgetSettings
    validation: ValidationSettings
    early_stopping: EarlyStoppingSettings
    batch_size: PositiveInt | Auto
    lr_scale: PositiveInt | PositiveFloat | Auto  # 1 stays 1 in tables and in figures' names
    seed: NonNegativeInt
    out: str | None
    resume: bool
    init_from: str | None
    choices_from: str | None
    trust_code: bool
    compile: bool | Literal["auto", "reduce-overhead"]
    checkpoint_seconds: NonNegativeFloat
    sample_tokens: NonNegativeInt
    context_mixing: bool | Auto
    callbacks: dict[str, dict[str, Any] | None] | None
    logger: Annotated[dict[str, Any] | None, BeforeValidator(loggers_by_name)] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        require("_target_" in self.model, "model._target_ must name a class. See configs/model.")
        require(
            "vocab_size" not in self.model,
            "The model takes its vocabulary from the tokenizer. Set tokenizer.vocab_size instead.",
        )
        for name, keys in (self.callbacks or {}).items():  # an n-gram's job never builds them
            require(not keys or "_target_" in keys, f"Add +callbacks.{name}._target_=MODULE.CLASS.")
        require(self.out or not self.resume, "resume=true needs out=DIR, the run to continue.")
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
            any(self.length) or self.budget.minutes or self.trainer.max_time,
            "Training would never end. Set budget.minutes, trainer.max_steps, max_epochs or "
            "max_time.",
        )
        is_open = {
            k for k, v in self.optimizer.items() if v == AUTO and f"optimizer.{k}" in PLANNED
        }
        unknown = set() if "kind" in self.optimizer else is_open - {"decay_share", *PLANNED_KEYS}
        require(
            not unknown,
            f"heldout cannot choose for {self.optimizer.get('_target_')}, so give a number for "
            f"optimizer.{min(unknown, default='')}.",
        )
        OptimizerSettings.of(self.optimizer | dict.fromkeys(is_open, 0.5))  # any value in range
        if "_target_" not in self.scheduler:
            SchedulerSettings.of(self.scheduler)
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return what config.yaml holds."""
        config = self.model_dump(exclude=None if self.loss else {"loss"}, warnings=False)
        if self.logger and len(self.logger) == 1:
            [config["logger"]] = config["logger"].values()
        return config

    def values(self) -> Values:
        return schema.flatten(self.to_dict())

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """Return a checked copy, with other values for some dotted keys."""
        if not values:
            return self
        sections = {key.partition(".")[0] for key in values}
        # The sections that stay as they are need no second check.
        current = {name: value for name, value in self if name not in sections}
        changed = schema.updated(self.model_dump(include=sections, warnings=False), values)
        return schema.build(Config, current | changed)

    def open_keys(self) -> list[str]:
        """Return the keys that a plan has yet to fill in."""
        return [key for key, value in self.values().items() if value == AUTO and key in PLANNED]

    def filled(self, values: Mapping[str, Any]) -> "Config":
        """Return a copy in which those of the `values` are set whose settings say `auto`."""
        current = self.values()
        return self.with_values({k: v for k, v in values.items() if current.get(k) == AUTO})

    @property
    def model_kind(self) -> ModelKind:
        return model_kind(self.model)

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != "_target_"}

    @property
    def length(self) -> tuple[Any, Any]:
        """The epochs and the steps as they are written. plan.py turns them into limits."""
        given: list[Any] = [self.trainer.max_epochs, self.trainer.max_steps]
        given = given if any(given) else [self.budget.epochs, self.budget.steps]
        epochs, steps = (None if each == -1 else each for each in given)
        return epochs, steps

    @property
    def sequences_per_step(self) -> int:
        return int(self.batch_size) * self.trainer.accumulate_grad_batches

    def net_class(self) -> "type[Net]":
        from heldout.nets.network import net_class

        return net_class(self.model["_target_"])

    def context(self) -> int:
        """Return the length of a training sequence, which a net of one's own may fix itself."""
        context = self.model.get("context")
        return context if type(context) is int and context > 0 else self.meta_network().net.context

    def network(self, vocab_size: int) -> "Network":
        """Build the network. The constructor's default stands in for a setting that is open."""
        from heldout.nets.network import Network

        open_keys = self.open_keys()
        given = {k: v for k, v in self.model_arguments.items() if f"model.{k}" not in open_keys}
        if isinstance(head := given.get("head"), dict):
            given["head"] = {k: v for k, v in head.items() if f"model.head.{k}" not in open_keys}
        return Network(self.model["_target_"], vocab_size, **given)

    def meta_network(self, vocab_size: int = 256) -> "Network":
        """Build the network on the meta device, where it has its shapes and takes no memory."""
        import torch

        self.net_class()  # tensors that its module makes on import have to be real
        with torch.device("meta"):
            return self.network(vocab_size)
