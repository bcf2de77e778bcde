"""Every training setting with its type and its limits. The defaults live in configs/."""

from dataclasses import dataclass
from typing import Any, Literal

from heldout.data.settings import DataSettings
from heldout.data.vocabulary import TokenizerSettings
from heldout.support.errors import require, require_not_negative, require_positive, require_share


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


@dataclass(frozen=True)
class TrainerSettings:
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    devices: int | list[int] | Literal["auto"]
    num_nodes: int | Literal["auto"]
    strategy: Literal["auto", "ddp", "ddp_find_unused_parameters_true"]
    precision: Literal["auto", "32-true", 32, "bf16-mixed", "16-mixed"]
    max_epochs: int | None
    max_steps: int | None
    val_check_interval: int | float | None
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    enable_progress_bar: bool
    detect_anomaly: bool
    profiler: Literal["simple", "advanced", "pytorch"] | None

    def __post_init__(self) -> None:
        numbers = {k: v for k, v in vars(self).items() if type(v) in (int, float)}
        require_not_negative("trainer.", gradient_clip_val=numbers.pop("gradient_clip_val", 0))
        require_positive("trainer.", **numbers)
        require(self.devices != [], "trainer.devices is an empty list. Give a number or [0,1].")
        require(
            not isinstance(self.val_check_interval, float) or self.val_check_interval <= 1,
            "trainer.val_check_interval is a whole number of steps or a share of an epoch up to 1.",
        )


@dataclass(frozen=True)
class Budget:
    epochs: int | None
    steps: int | None

    def __post_init__(self) -> None:
        require_positive("budget.", epochs=self.epochs, steps=self.steps)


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
class Settings:
    data: DataSettings
    tokenizer: TokenizerSettings
    model: dict[str, Any]  # checked against the constructor that its _target_ names
    optimizer: OptimizerSettings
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
    compile: bool
    checkpoint_seconds: float
    sample_tokens: int
    logger: dict[str, Any] | None = None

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
        require(any(self._limits()), "Training needs an end: set trainer.max_steps or max_epochs.")

    @property
    def is_ngram(self) -> bool:
        return bool(self.model["_target_"] == "heldout.models.ngram.NgramModel")

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {key: value for key, value in self.model.items() if key != "_target_"}

    def total_steps(self, steps_per_epoch: int) -> int:
        epochs, steps = self._limits()
        return min(limit for limit in (epochs and epochs * steps_per_epoch, steps) if limit)

    def _limits(self) -> tuple[int | None, int | None]:
        explicit = self.trainer.max_epochs, self.trainer.max_steps
        return explicit if any(explicit) else (self.budget.epochs, self.budget.steps)
