"""Makes a job from the configuration that Hydra composed, and from any run that it names.

Each of these overrides those before it: the defaults in configs/, the parent run or the recipe for
fine-tuning (see parent.py), the user's YAML files, and the command line. A run that resumes takes
the place of all but the command line.
"""

import math
import time
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from heldout import parent
from heldout.config import (
    AUTO,
    LEARNING_RATES,
    OPTIMIZER_NAMES,
    PLANNED,
    Config,
    Values,
    defaults_in,
    loggers_by_name,
)
from heldout.data.corpus import Corpus
from heldout.own_optimizer import GROUP_KEYS
from heldout.plan import Plan
from heldout.runs import identity, moved
from heldout.runs.folder import Run
from heldout.runs.migrations.config import plan_outputs, upgrade_config
from heldout.runs.record import MemberPlan, RunRecord
from heldout.runs.saved_code import own_modules_of
from heldout.sizing import NAMED_NETS, fitting_batch
from heldout.support import machine, schema, trust
from heldout.support.errors import HeldoutError, log, require
from heldout.support.schema import flatten, updated
from heldout.support.terminal import heldout_command

_LENGTH_KEYS = (
    *("budget.minutes", "budget.epochs", "budget.steps"),
    *("trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
)
_blank_record = partial(RunRecord, status="running", kind="training")


@dataclass(frozen=True)
class Job:
    """A config, with what is known of how it was started. None of the rest is a setting."""

    config: Config
    groups: Mapping[str, Any] = field(default_factory=dict)  # the option of each of Hydra's groups
    embedded: bool = field(default_factory=machine.EMBEDDED.get)
    submitit_job: str | None = None  # the job's id, which stays the same when it is requeued
    # When its time budget began. For a resumed run, this lies back by the time that it had used.
    started: float = field(default_factory=lambda: time.monotonic())
    # What was decided for the run that this one resumes, repeats or takes its choices from.
    earlier: RunRecord = field(default_factory=_blank_record)
    replays: bool = False  # whether it takes the steps of that run, however long they take now
    inputs: Mapping[str, str] = field(default_factory=dict)  # the hashes that its study has fixed
    builds_on: str | None = None  # the run that it resumes, repeats or continues
    allowed: Collection[str] = ()  # what it may then import without `trust_code`

    def trusting(self) -> AbstractContextManager[None]:
        is_free = self.config.trust_code or not self.builds_on
        return trust.only(self.allowed, str(self.builds_on), unless=is_free)

    @property
    def follows_clock(self) -> bool:
        return bool(self.config.budget.minutes) and not self.replays

    @property
    def allowed_seconds(self) -> float:
        return 60 * (self.config.budget.minutes or 0)

    def seconds_left(self) -> float:
        return self.allowed_seconds - (time.monotonic() - self.started)

    def record_time_in(self, run: Run) -> None:
        if self.follows_clock:
            with run.updating() as record:
                record.seconds = round(time.monotonic() - self.started, 1)

    @property
    def resumed(self) -> Run | None:
        return resumed_run(self.config.out, self.config.resume)

    def with_earlier_choices(self, plan: Plan) -> Plan:
        """Return the plan, with the choices that had been made before this job added to its own."""
        values, earlier = plan.config.values(), self.earlier
        return Plan(
            plan.config,
            auto=list(dict.fromkeys([*earlier.auto, *plan.auto])),
            chosen={k: v for k, v in earlier.chosen.items() if values.get(k) == v} | plan.chosen,
            ends=earlier.ends or plan.ends,
        )


def resumed_run(out: object, resume: object) -> Run | None:
    """Return the run that a job with these two settings continues, if that run has begun."""
    run = Run(Path(out).expanduser()) if resume is True and isinstance(out, str) else None
    return run if run and run.exists and run.has_config and not run.is_evaluation else None


def resolve(
    composed: dict[str, Any],
    typed: Collection[str],
    groups: Mapping[str, Any],
    in_files: Collection[str] = (),
    stored: Path | None = None,
    repeated: Run | None = None,
) -> Job:
    """Return the job, with a checked config.

    `typed` holds the keys and groups on the command line, and `in_files` those in the user's YAML
    files. Hydra read a file from the run or study `stored`, and the config.yaml of `repeated`.
    """
    # What a stored config names is not the user's own, and nor is its trust_code.
    written = {k: v for k, v in flatten(composed).items() if not stored or k in typed}
    config = composed | {"trust_code": written.get("trust_code", False)}
    if run := resumed_run(composed.get("out"), composed.get("resume")):
        job = _resuming(run, upgrade_config(config), typed, groups)
    else:
        job, run = _starting(config, typed, groups, in_files, repeated), repeated
    allowed = {*trust.names_in(written), *(own_modules_of(run) if run else ())}
    source = run.folder if run else stored
    return replace(job, builds_on=str(source) if source else job.config.init_from, allowed=allowed)


def _starting(
    composed: dict[str, Any],
    typed: Collection[str],
    groups: Mapping[str, Any],
    in_files: Collection[str],
    repeated: Run | None,
) -> Job:
    config = upgrade_config(composed)
    earlier = repeated.record if repeated else _blank_record(**plan_outputs(composed, {}))
    has_new_length = any(key in (*_LENGTH_KEYS, "model.nets") for key in typed)
    replays = earlier.status == "finished" and not has_new_length
    if has_new_length and (repeated or earlier.auto):
        config = _with_new_length(config, typed, earlier.auto, AUTO)
    if not replays:
        earlier = earlier.model_copy(update={"ends": None, "member_plans": []})
    _forget(earlier, typed)

    # Sources replace the default corpus, unless they only add training text to it.
    sources = flatten(config.get("data", {}).get("sources") or {})
    names = {key.partition(".")[0] for key in sources}
    is_added = all(sources.get(f"{name}.split") in ([1, 0], [1, 0, 0]) for name in names)
    if not is_added and config["data"]["name"] == "tinyshakespeare" and "data" not in typed:
        config = updated(config, {"data.name": "custom"})
    if config.get("init_from"):
        config = parent.merged(config, {*typed, *in_files})
        groups = {**groups, **parent.inherited_groups(config, typed)}
    job = Job(schema.build(Config, config), groups, earlier=earlier, replays=replays)
    return _with_choices_from(job) if job.config.choices_from and not repeated else job


def _with_new_length(
    saved: dict[str, Any], typed: Collection[str], auto: Collection[str], in_their_place: Any
) -> dict[str, Any]:
    """Lift the limits in a saved config that would keep a newly typed length from holding."""
    lifted = {key: in_their_place for key in ("budget.epochs", "budget.steps") if key in auto}
    if "budget.epochs" in typed or "budget.steps" in typed:
        lifted |= {"trainer.max_epochs": None, "trainer.max_steps": None}
    return updated(saved, {key: value for key, value in lifted.items() if key not in typed})


def _forget(record: RunRecord, keys: Collection[str]) -> None:
    """Make these keys the user's own, although heldout had chosen their values."""
    record.chosen = {k: v for k, v in record.chosen.items() if not (k in keys and k in record.auto)}
    record.auto = [key for key in record.auto if key not in keys]


def _with_choices_from(job: Job) -> Job:
    """Fill in each `auto` as another run did. Timings vary, and with them the size of a net."""
    config, run = job.config, Run.open(str(job.config.choices_from))
    run.require_whole("Name the run that it came from.")
    record, theirs = run.record, flatten(run.config())
    # A subclass of a stock net has open keys that its YAML file does not list.
    ours = dict.fromkeys(record.auto, AUTO) | config.values()

    def agree(*keys: str) -> bool:
        return all(
            ours.get(key) == (AUTO if key in record.auto else theirs.get(key)) for key in keys
        )

    require(
        agree("model._target_", "model.nets", "budget.minutes"),
        f"{run.folder} has another model or another budget.minutes, so its automatic choices do "
        "not suit this run. Repeat its overrides, or leave choices_from out.",
    )
    if config.model_kind != "neural":
        is_planned = record.member_plans or run.finished or not config.budget.minutes
        require(is_planned, f"{run.folder} has not chosen its nets yet.")
        if not agree("optimizer.kind", "optimizer._target_", "init_from"):
            return job
        plans = [_plan_like(each, config) for each in record.member_plans]
        return replace(job, earlier=_blank_record(member_plans=plans), replays=True)

    # A choice is taken only if what it was made for is the same here.
    unsuited: list[str] = []
    if not agree(*_LENGTH_KEYS):
        unsuited.append("budget.")
    if not agree("optimizer.kind", "optimizer._target_", "init_from"):
        unsuited += ["optimizer.", "lr_scale"]
    if config.init_from and not agree(*LEARNING_RATES, "lr_scale"):  # they follow from each other
        unsuited += [*LEARNING_RATES, "lr_scale"]
    suited = [key for key in record.auto if ours[key] == AUTO and not key.startswith((*unsuited,))]
    taken = _sizes(suited, theirs)
    if config.trainer.precision == AUTO and record.training.precision:
        taken["trainer.precision"] = record.training.precision
    # The number of steps is only a first estimate. This run still follows its own clock.
    ends = record.ends and [[0, record.ends[-1][1]]]
    chosen = {key: taken[key] for key in record.chosen if key in taken}
    earlier = _blank_record(auto=list(taken), chosen=chosen, ends=ends)
    return replace(job, config=config.with_values(taken), earlier=earlier)


def _sizes(auto: Collection[str], theirs: Values) -> Values:
    """Return the numbers and switches that heldout chose for another run. None can name code."""
    planned = (k for k in auto if k in PLANNED or k.endswith(("_rows", ".head.pointer")))
    return {k: theirs[k] for k in planned if isinstance(theirs.get(k, AUTO), int | float | None)}


def _plan_like(plan: MemberPlan, mixture: Config) -> MemberPlan:
    """Keep of another mixture's plan for a net only its kind, its sizes and its steps."""
    theirs = flatten(plan.config)
    stock = {net["_target_"]: net for net in (defaults_in(f"model/{e}") for e in NAMED_NETS)}
    target, taken = theirs["model._target_"], _sizes(plan.auto, theirs)
    require(  # a parent's nets take the place of any that a plan names
        target in stock or target in list(mixture.model.get("nets", ())) or mixture.init_from,
        f"{mixture.choices_from} has the net {target}, which model.nets does not name.",
    )
    config = {"model": stock.get(target, {"_target_": target})}
    config = updated(config, taken | {"trainer.precision": theirs.get("trainer.precision", AUTO)})
    chosen = {key: taken[key] for key in plan.chosen if key in taken}
    return plan.model_copy(update={"config": config, "chosen": chosen})


# Resuming.

# These may change on resuming, as when a run that diverged continues at a lower learning rate.
_MAY_CHANGE = (
    *("optimizer.", "scheduler.", "trainer.", "callbacks", "budget.", "early_stopping."),
    *("batch_size", "lr_scale"),
)
_MAY_NOT_CHANGE = (*OPTIMIZER_NAMES, "optimizer.average")


def _resuming(
    run: Run, composed: dict[str, Any], typed: Collection[str], groups: Mapping[str, Any]
) -> Job:
    """Apply the command line to the run's own config. `auto` stands for what it chose then."""
    run.require_whole("To train it further, use init_from and a new `out`.")
    record, saved = run.record, run.config()
    require(
        not record.own_trainer,
        f"{run.folder} was trained by a Trainer of your own. Resume it there, with ckpt_path.",
    )
    require(
        not record.command,
        f"{run.folder} is from `heldout mix`, which cannot be resumed. Mix its runs again.",
    )
    config = saved | {"logger": loggers_by_name(saved["logger"]), "data": moved.data_of(run)}
    typed_groups = {group: groups[group] for group in typed if group in groups}
    for group, option in typed_groups.items():
        if _has_option(run, group, option, composed):  # even if that option's file has been edited
            continue
        if group == "trainer":
            config["trainer"] = saved["trainer"] | {
                k: composed[group][k] for k in identity.PLACEMENT
            }
        else:  # an experiment can set anything
            config |= {group: composed[group]} if group in composed else composed
    for key in (key for key in typed if key not in groups):
        config = _with_value_of(composed, key.split("."), config)

    before, now = flatten(saved), flatten(config)
    is_same_model = now.get("model._target_") == before["model._target_"]  # or it is refused
    chosen_then = [key for key in record.auto if key in before and is_same_model]
    values = {key: before[key] for key in chosen_then if now.get(key) == AUTO}
    if "optimizer.lr" in typed and parent.is_fine_tuning(saved):  # it has one rate for all weights
        same = [key for key in LEARNING_RATES if before.get(key) == before["optimizer.lr"]]
        values |= {key: now["optimizer.lr"] for key in same if key not in typed}
    values |= {"out": composed["out"], "resume": True, "trust_code": composed["trust_code"]}
    values["init_from"] = parent.absolute(config["init_from"], saved["init_from"])
    config = updated(config, values)
    lengths = {"budget.epochs", "budget.steps"} & {*typed}
    if any((now | values).get(key) != before[key] for key in lengths):
        config = _with_new_length(config, typed, record.auto, None)
    _forget(record, [key for key in typed if now.get(key) != AUTO])
    return Job(
        schema.build(Config, config),
        record.choices | typed_groups,
        started=time.monotonic() - (record.seconds or 0),
        earlier=record,
        replays=bool(saved["budget"]["minutes"]) and record.seconds is None,
    )


def _has_option(run: Run, group: str, option: Any, composed: Mapping[str, Any]) -> bool:
    """Tell whether a run was trained with this option of a Hydra group, such as model=lstm."""
    if group in ("logger", "trainer"):  # these say where this job runs and logs, and so may differ
        return False
    if group not in composed:  # an experiment
        return bool(run.record.choices.get(group, option) == option)
    return parent.has_same_kind(run, group, composed) or run.record.choices.get(group) == option


def _with_value_of(source: Any, path: list[str], target: Any) -> dict[str, Any]:
    """Return a copy of `target` that agrees with `source` at `path`, which `source` may lack."""
    name, *rest = path
    source, result = source if isinstance(source, dict) else {}, dict(target or {})
    if rest:
        result[name] = _with_value_of(source.get(name), rest, result.get(name))
    elif name in source:
        result[name] = source[name]
    else:
        result.pop(name, None)
    return result


def require_same_job(run: Run, config: Config, corpus: Corpus) -> None:
    """Refuse the changes that a checkpoint cannot follow, and warn of all others."""
    saved = _comparable(run.config(), corpus) if run.has_config else None
    changed = identity.changes(saved, _comparable(config.to_dict(), corpus)) if saved else {}
    if config.init_from and run.record.continuation:  # the parent is checked by its content
        changed.pop("init_from", None)
    if run.finished and config.model_kind != "ngram":
        _refuse_more_training(run, changed)
    refused = {
        key: values
        for key, values in changed.items()
        if key in _MAY_NOT_CHANGE or not key.startswith(_MAY_CHANGE)
    }
    listed = "".join(f"\n  {each}" for each in identity.describe_changes(refused))
    require(
        not listed,
        f"Cannot resume {run.folder}, because these settings make it another job:{listed}\n"
        "Leave them out to resume with the run's saved settings. To start a new run from its "
        "weights, use init_from= with a new out=.",
    )
    if not changed:
        return
    listed = "; ".join(identity.describe_changes(changed))
    finished_members = [each for each in Run.all_in(run.members) if each.finished]
    require(
        run.finished or not any(each.metrics()[-1]["step"] for each in finished_members),
        f"Cannot resume {run.folder} with these changes: {listed}\nOne of this mixture's nets has "
        "finished without them. Leave them out, or start another mixture with a new out=.",
    )
    outcome = "is finished, and ignores" if run.finished else "continues with"
    log.warning("%s %s these changes: %s", run.folder, outcome, listed)


def _comparable(config: Mapping[str, Any], corpus: Corpus) -> Values:
    """Return the settings that affect training, plus derived values that must not change."""
    values = identity.training_fingerprint(config, {}, {})
    accumulation, batch_size = values["trainer.accumulate_grad_batches"], values["batch_size"]
    if isinstance(batch_size, int) and isinstance(context := values.get("model.context"), int):
        # The same command may have asked for more than a tiny text allowed.
        tokens = len(corpus.train) // accumulation
        values["model.context"], batch_size = fitting_batch(tokens, context, batch_size)
    per_step = f"auto x {accumulation}" if batch_size == AUTO else batch_size * accumulation
    has_groups = any(values.get(f"optimizer.{key}") is not None for key in GROUP_KEYS)
    return values | {
        "batch_size": batch_size,
        "data.score_repeats": config["data"]["score_repeats"],
        "sequences in a step": per_step,
        "whether budget.minutes is set": values["budget.minutes"] is not None,
        f"any of optimizer.{', '.join(GROUP_KEYS)} is set": has_groups,
    }


def _refuse_more_training(run: Run, changed: Mapping[str, list[Any]]) -> None:
    """Refuse a larger budget for a finished run, whose learning rate has decayed to zero."""
    last = (Run.all_in(run.members) or [run])[-1].metrics()[-1]
    done = {"budget.epochs": last["epoch"], "budget.steps": last["step"]}
    for key in (key for key in _LENGTH_KEYS if key in changed):
        before, now = changed[key]
        if before in (None, AUTO):
            before = done.get(key.replace("trainer.max_", "budget."), 0)
        if key == "trainer.max_time" and now:
            more = now
        elif isinstance(now, int | float) and 0 <= before < now:
            more = round(now - before, 6) if key == "budget.minutes" else math.ceil(now - before)
        else:
            continue
        arguments = f"init_from={run.folder}", f"{key}={more}", "out=NEW_FOLDER"
        raise HeldoutError(
            f"{run.folder} is finished, so resume=true cannot train it to {key}={now}. To train it "
            "further, start a new run from its weights:\n"
            f"  {heldout_command('train', *arguments)}"
        )
