"""A run's meta.json: its status, where it came from, and what it cost.

docs/run-folder.md describes the keys that users' scripts read.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer

from heldout.support.files import sha256

FORMAT_VERSION = 3

# JSON has no infinity, so such a loss is stored as null.
Loss = Annotated[float, BeforeValidator(lambda loss: math.inf if loss is None else loss)]
# The [from_step, max_steps] pairs of a timed net, whose last step moves as its speed becomes known.
Ends = list[list[int]]


class _Stored(BaseModel):
    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, serialize: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Leave out what does not apply to this kind of run, such as an n-gram's precision."""
        values = serialize(self)
        return {key: each for key, each in values.items() if each or key in self.model_fields_set}


class Cost(_Stored):
    """A model's size, and what was spent on training it. What is not known is None."""

    parameters: int | None = None
    embedding_parameters: int | None = None
    train_tokens: int | None = None
    train_flops: int | None = None
    train_seconds: float | None = None

    def spending(self) -> "Cost":
        """Return the part of the cost that a run passes on to one that continues it."""
        return Cost(**{key: getattr(self, key) for key in _SPENDING})


_SPENDING = ("train_tokens", "train_flops", "train_seconds")


class Resume(_Stored):
    """What had changed when a run was resumed."""

    step: int
    changes: dict[str, list[Any]]  # [before, after], by dotted key


class SourceUse(_Stored):
    """How much a net has trained on one of several weighted sources."""

    share: float
    tokens: int
    epochs: float


class Training(_Stored):
    """How the model was trained, beyond what its settings say."""

    device: str | None = None
    precision: str | None = None
    ranks: int | None = None
    parameters: int | None = None
    steps: int | None = None  # None if the clock decides when training ends
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    sources: dict[str, SourceUse] = {}
    ngrams: list[int] = []  # the number of n-grams of each order, for an n-gram model
    cost: Cost = Field(default_factory=Cost)  # with that of the run's ancestors
    own_cost: Cost | None = None  # without it, if there are any

    # Seeds of one experiment agree on these (see identity.py).
    code: str | None = None  # a hash of code_files
    code_files: dict[str, str] = {}  # heldout's training version, and a hash of each other module
    start: str | None = None  # a hash of the initial weights, unless they were random
    resumes: list[Resume] = []
    members: str | None = None  # a mixture's members, each with a hash of how it was trained
    net_weights: list[str] | None = None  # a hash of each of a mixture's nets


class ParentValidation(_Stored):
    """The loss on the parent's validation text, before and after further training."""

    data: str
    is_own_validation: bool
    before: Loss
    after: Loss


class Continuation(_Stored):
    """What a run that began with `init_from=RUN` keeps of its parent, which it may outlive."""

    parent_sha256: str | None = None  # a mixture's members have none
    parent_cost: Cost | None = None
    parent_validation: ParentValidation | None = None
    kept_parent: bool = False  # whether the parent's model replaced one that was no better
    discarded_loss: Loss | None = None
    earlier_tokens: int = 0
    earlier_epochs: float = 0
    batch_seed: int | None = None


class Contribution(_Stored):
    """What one member adds to a mixture."""

    name: str
    loss: Loss
    weight: float
    loss_without: float | None  # None for a mixture's only member


class MemberPlan(_Stored):
    """How `model=mixture` trains one of its nets."""

    config: dict[str, Any]  # the net's whole config.yaml
    auto: list[str] = []
    chosen: dict[str, Any] = {}
    ends: Ends | None = None
    until: float | None = None  # the share of the time budget by which the net is to be done


class TrainingCounts(_Stored):
    """What `--adapt` counts of a training text for context mixing (see training_counts.py)."""

    text_sha256: str
    spans: list[list[int]]  # the [start, end] of each counted stretch of its tokens
    trained_tokens: int  # on so many of them, the network that reads the counts is trained


class RunRecord(_Stored):
    """Everything that a run knows of itself, except its settings, its model and its results."""

    format_version: int = FORMAT_VERSION
    status: Literal["running", "interrupted", "failed", "finished"]
    kind: Literal["training", "evaluation", "model"]
    id: str | None = None
    failure: str | None = None  # why a study gave up on this run

    started: str | None = None
    versions: dict[str, str] = {}
    hardware: dict[str, Any] = {}
    git_commit: str | None = None
    job: str | None = None  # the id that submitit gave the job
    own_trainer: bool = False  # whether RunWriter wrote the folder
    command: str | None = None  # of `mix` and `eval --out`
    working_directory: str | None = None
    model: str | None = None  # what `eval --out` scored
    split: str | None = None  # and on which text: "validation", "test" or "text"

    data: str = ""  # the text's name, for tables and messages
    splits: dict[str, str] = {}  # the SHA-256 of each split's text
    tables: dict[str, dict[str, dict[str, Any]]] = {}  # how each file was read, by split and file

    choices: dict[str, Any] = {}  # the option of each of Hydra's config groups
    auto: list[str] = []  # the dotted keys that the user left at `auto`
    chosen: dict[str, Any] = {}  # the values filled in for them, where those are not the usual ones
    ends: Ends | None = None
    member_plans: list[MemberPlan] = []

    training: Training = Field(default_factory=Training)
    training_counts: TrainingCounts | None = None
    continuation: Continuation | None = None
    members: list[Contribution] = []
    seconds: float | None = None  # the time used so far, under `budget.minutes`
    peak_gpu_bytes: int | None = None

    @property
    def cost(self) -> Cost:
        """The model's size and the cost of its training, with that of its ancestors."""
        training = self.training
        size = training.cost.parameters or sum(training.ngrams) or training.parameters
        return Cost(**dict(training.cost) | {"parameters": size})

    def set_cost(self, own: Cost) -> None:
        """Record what this job has spent. `training.cost` adds the parent's cost to it."""
        self.training.cost = own
        if parent := self.continuation and self.continuation.parent_cost:
            spent = {key: _total([own, parent], key) for key in _SPENDING}
            self.training.cost, self.training.own_cost = own.model_copy(update=spent), own


def hash_of_code(code_files: Mapping[str, str]) -> str:
    return sha256(json.dumps(code_files, sort_keys=True).encode())[:8]


def mixture_cost(members: Sequence[RunRecord], with_parents: bool = True) -> Cost:
    """Return the sum of the members' costs. An n-gram model adds only its seconds."""
    nets, ngrams = list[Cost](), list[Cost]()
    for member in members:
        own = None if with_parents else member.training.own_cost
        cost = member.cost.model_copy(update=dict(own.spending()) if own else {})
        (ngrams if member.training.ngrams else nets).append(cost)
    totals = {key: _total(nets, key) for key in Cost.model_fields}
    return Cost(**totals | {"train_seconds": _total(nets + ngrams, "train_seconds")})


def _total(costs: Sequence[Cost], key: str) -> Any:
    values = [getattr(each, key) for each in costs]
    return sum(values) if values and None not in values else None
