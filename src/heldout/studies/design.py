"""What a study consists of: its arms, its conditions, and the overrides of their jobs."""

import dataclasses
import json
import math
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal, Protocol

import yaml
from pydantic import ConfigDict, Field

from heldout.config import NGRAM_PATH, Values
from heldout.job import Job
from heldout.runs.folder import Run
from heldout.runs.migrations.study import implied_overrides, upgrade_setup, upgrade_study
from heldout.runs.study_folder import BASELINE
from heldout.scoring.scaling import MIN_SIZES
from heldout.support import files, schema
from heldout.support.errors import HeldoutError, require

DIVERGED = "diverged"
_SETUP_FILE = "settings.json"
_SET_BY_THE_STUDY = ("out", "resume", "choices_from", "trainer.fast_dev_run")
_MAX_CELLS, _MAX_FINAL_RUNS, _MAX_TUNED = 200, 10_000, 5
# Overrides can hold colons, and labels equals signs. So a label ends at the last colon that a space
# and an override follow, or else at a colon before the first equals sign.
_LABEL = re.compile(r"""(.*[^=]):\s+(?=['"]?(?:\+*[\w./@]+=|~))|([^=]*):""", re.DOTALL)


@dataclass(frozen=True)
class Study:
    """The arguments of `heldout study`, which are also the keys of study.yaml."""

    overrides: list[str]
    changes: list[str]
    across: list[str] = dataclasses.field(default_factory=list)
    ladder: list[str] = dataclasses.field(default_factory=list)
    tune: list[str] = dataclasses.field(default_factory=list)
    seeds: int = 3
    min_effect: schema.PositiveFloat | None = None
    test: bool = False
    config_dir: str | None = None

    def __post_init__(self) -> None:
        require(len(self.changes) < _MAX_CELLS, f"Test fewer than {_MAX_CELLS} changes at once.")
        require(
            len(self.tune) <= _MAX_TUNED and not re.search(r"[,=+\s]", "".join(self.tune)),
            f"Give each key its own --tune, as in --tune optimizer.lr, up to {_MAX_TUNED} times.",
        )
        require(1 <= self.seeds <= 1000, f"--seeds must be from 1 to 1,000, not {self.seeds}.")
        changed = [each for arm in self.arms() for each in arm.overrides]
        for override in (*self.overrides, *changed, *self.across, *self.ladder):
            require(
                "=" in override[1:] or override.startswith("~"),
                f"{override} is not an override. Write KEY=VALUE, as in model.layers=4.",
            )
            key = key_of(override)
            require(key not in _SET_BY_THE_STUDY, f"This command sets {key} itself. Leave it out.")
        varied = [key_of(each) for each in (*self.across, *self.ladder)]
        changed_keys = [key_of(each) for each in changed]
        for key in (*changed_keys, *varied):
            require(not re.match("hydra[./]", key), f"All jobs share {key}, so it cannot vary.")
        for key in varied:
            require(
                [*varied, *changed_keys, *(self.tune or ["lr_scale"])].count(key) == 1,
                f"--ladder or --across varies {key}, so no other flag may set it.",
            )
        require("seed" not in (*varied, *self.tune), "A study varies the seed itself. Use --seeds.")

    def tuned_keys(self, setups: Iterable["Setup"]) -> list[str]:
        """Return the keys to tune in turn.

        Another optimizer for the matrices needs another rate for them alone. With lr_scale, it
        would drag the rate of the embeddings along, and lose for that reason.
        """
        has_own = any("optimizer.matrices._target_" in each.settings for each in setups)
        default = ["optimizer.lr", "lr_scale"] if has_own else ["lr_scale"]
        return [key for key in self.tune or default if key.lower() != "none"]

    def cells(self, conditions: Sequence["Condition"], out: Path) -> list["Cell"]:
        arms = self.arms()
        count = len(arms) * len(conditions)
        require(
            count <= _MAX_CELLS and count * self.seeds <= _MAX_FINAL_RUNS,
            f"This study would train {self.seeds} seeds of {len(arms)} arms under "
            f"{len(conditions):,} conditions. The limit is {_MAX_CELLS} arms under all conditions "
            f"together, and {_MAX_FINAL_RUNS:,} final runs. Give fewer values, changes or seeds.",
        )
        cells = []
        for condition in conditions:
            for arm in arms:
                baseline, folder = (_folder_of(each, condition, out) for each in (arms[0], arm))
                implied = implied_overrides(baseline, folder)
                overrides = merged(implied, self.overrides, condition.overrides, arm.overrides)
                cells.append(Cell(arm, condition, overrides, folder))
        return cells

    def arms(self) -> list["Arm"]:
        """Return the baseline, and then an arm for each change."""
        arms = [Arm(BASELINE, "", ())]
        labelled = [split_change(each) for each in self.changes]
        parsed = [overrides for _, overrides in labelled]
        require(len(set(parsed)) == len(parsed), "The same --change is given twice.")
        names = [_short_name(each) for each in parsed]
        for text, (label, overrides), name in zip(self.changes, labelled, names, strict=True):
            is_clear = names.count(name) == 1 and name != BASELINE
            name = label or (name if is_clear else text)
            require(
                all(name != each.name for each in arms),
                f"Two arms are called {name}. Give each change a label of its own.",
            )
            arms.append(Arm(name, text, overrides))
        return arms

    def to_yaml(self) -> str:
        heading = "# To run this study again: heldout study THIS_FILE out=NEW_FOLDER\n"
        content = yaml.safe_dump(dataclasses.asdict(self), sort_keys=False, allow_unicode=True)
        return heading + content

    @staticmethod
    def read(path: Path) -> "Study":
        try:
            # A study has five lists. Deep nesting or aliases could take any time and memory.
            events = yaml.parse(text := path.read_bytes())
            nested = (
                e for e in events if isinstance(e, yaml.CollectionStartEvent | yaml.AliasEvent)
            )
            content: Any = None if next(islice(nested, 6, None), None) else yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise HeldoutError(f"{path} is not valid YAML: {error}") from None
        require(
            isinstance(content, dict) and "changes" in content,
            f"{path} is not a study file. Name the study.yaml in a study's folder.",
        )
        study = schema.build(Study, upgrade_study(content), "")
        # Whoever opens a study decides whether to trust it.
        overrides = [each for each in study.overrides if key_of(each) != "trust_code"]
        return dataclasses.replace(study, overrides=merged(overrides))


@dataclass(frozen=True)
class Arm:
    """The baseline, or one change to it."""

    name: str  # its label, if it was given one
    change: str  # as it was typed; empty for the baseline
    overrides: tuple[str, ...]


@dataclass(frozen=True)
class Condition:
    """A value for each key of --across and --ladder. Without them, a study has one empty one."""

    values: Mapping[str, Any]
    overrides: tuple[str, ...]
    rung: int = 0  # its place in a ladder, whose sizes follow each other among the conditions

    @property
    def name(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())


@dataclass(frozen=True)
class Cell:
    """One arm under one condition. It is tuned by itself, and its seeds pool."""

    arm: Arm
    condition: Condition
    overrides: list[str]
    folder: Path

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.arm.name, self.condition.name]))

    @property
    def runs(self) -> list[Run]:
        return [Run(meta.parent) for meta in sorted(self.folder.glob("*/seed-*/meta.json"))]

    def read_setup(self, asked: Values | None = None, typed: Sequence[str] = ()) -> "Setup | None":
        def parse(content: bytes) -> Setup:
            return Setup(**upgrade_setup(json.loads(content), asked or {}, typed))

        return own.read(_SETUP_FILE, parse) if (own := Run(self.folder)).has(_SETUP_FILE) else None

    def write_setup(self, setup: "Setup") -> None:
        files.write(self.folder / _SETUP_FILE, files.to_json(setup.model_dump(), indent=2) + "\n")


class Setup(schema.Section):
    """What a cell was started with. It stays as it is once a run has begun."""

    # Its other keys are the dotted settings that decide what is learned, before any is chosen.
    model_config = ConfigDict(extra="allow")

    format_version: Literal[3] = 3
    overrides: list[str] | None = None
    directory: str | None = None  # in which its modules were found
    inputs: dict[str, str] = Field(default={})  # see training/records/input_hashes.py
    grown: list[str] = Field(default=[])  # the overrides that follow from a ladder's size
    work: float = 1.0  # a guess at a run's time, relative to the ladder's first size

    @property
    def settings(self) -> Values:
        return self.model_extra or {}

    @property
    def is_ngram(self) -> bool:
        return self.settings.get("model._target_") == NGRAM_PATH

    def can_tune(self, key: str) -> bool:
        """An n-gram model has no optimizer, and so gets trials only for settings of its own."""
        return not self.is_ngram or (key.startswith("model.") and key in self.settings)


@dataclass(frozen=True)
class StudyJob:
    name: str
    overrides: list[str]
    run: Run
    inputs: Mapping[str, str]
    # In a trial of a new value, an error such as a failed matrix decomposition is that value's
    # fault, since the same arm has trained with another. It makes a bad trial, as divergence does.
    tries_new_value: bool = False
    work: float = 1.0  # see Setup

    @property
    def failure(self) -> str | None:
        """Why this job gave no loss: DIVERGED, or an error's message. It is not run again."""
        return self.run.record.failure if self.run.exists else None

    @property
    def is_done(self) -> bool:
        return self.run.finished or self.failure is not None

    @property
    def loss(self) -> float:
        loss = self.run.summary()["validation"]["loss"] if self.run.finished else None
        return math.inf if loss is None else float(loss)


class Launcher(Protocol):
    """cli/launcher.py implements this with Hydra."""

    @property
    def is_local(self) -> bool:
        """Whether jobs run in this process."""

    def job(self, overrides: Sequence[str]) -> Job:
        """Return the job that these overrides would make."""

    def places(self) -> dict[str, tuple[str, str]]:
        """Return what `StudyFolder.places` holds, for the paths in the jobs made so far."""

    def launch(self, jobs: Sequence[StudyJob], report: Callable[[StudyJob], None]) -> None:
        """Run the jobs until all are done, and call `report` as each one ends."""


def conditions_of(across: list[list[Condition]], ladder: list[list[Condition]]) -> list[Condition]:
    """Return each combination of the values `across`, at each size. A ladder's axes go together."""
    require(
        all(len(axis) == len(ladder[0]) >= MIN_SIZES for axis in ladder),
        "--ladder needs three sizes or more, as in model.width=32,48,64. If you repeat it, give "
        "each the same number of values.",
    )
    distinct = ({each.overrides: each for each in axis}.values() for axis in across)
    return [
        Condition(
            {key: value for each in (*outer, *size) for key, value in each.values.items()},
            tuple(each.overrides[0] for each in (*outer, *size)),
            rung,
        )
        for outer in product(*distinct)
        for rung, size in enumerate(zip(*ladder, strict=True) if ladder else [()])
    ]


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def merged(*groups: Iterable[str]) -> list[str]:
    """Join lists of overrides. A later value for a key replaces the earlier one."""
    by_key: dict[str, str] = {}
    for override in (each for group in groups for each in group):
        key = key_of(override)
        was_added = by_key.pop(key, "").startswith("+")  # so configs/ lacks this key
        if not was_added:
            by_key[key] = override
        elif not override.startswith("~"):
            by_key[key] = "++" + override.lstrip("+")
    return list(by_key.values())


def split_change(change: str) -> tuple[str, tuple[str, ...]]:
    """Return the label of a --change, which may be empty, and its overrides."""
    head = _LABEL.match(change)
    try:
        overrides = tuple(shlex.split(change[head.end() :] if head else change))
    except ValueError as error:
        raise HeldoutError(f"--change {change} cannot be read: {error}.") from None
    require(overrides, 'A --change is empty. Use quotes, as in --change "Deep: model.layers=4".')
    return " ".join((head[1] or head[2]).split()) if head else "", overrides


def _folder_of(arm: Arm, condition: Condition, out: Path) -> Path:
    folder = out / _folder_name(_short_name(arm.overrides) or BASELINE, arm.overrides)
    return folder / _folder_name(condition.name, condition.overrides)  # which may be empty


def _short_name(overrides: Sequence[str]) -> str:
    """Name a change by its overrides, with a `_target_` shortened to the name of its class."""
    return " ".join(
        each.rpartition(".")[2] if key_of(each).endswith("._target_") else each.lstrip("+")
        for each in overrides
    )


def _folder_name(name: str, overrides: Sequence[str]) -> str:
    """Make a readable name. A hash tells it apart from others if it leaves anything out."""
    readable = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII).strip("-.")[:60]
    whole = " ".join(overrides)
    if not overrides or re.fullmatch(r"[a-z0-9_.]{1,30}=[a-z0-9_.]{1,29}", whole):
        return readable
    return f"{readable}-{files.sha256(whole.encode())[:6]}"
