"""Settings that come from a saved run: the one that resumes, or the one that `init_from` names."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.runs.folder import Run
from heldout.runs.record import PLACEMENT, flatten, upgraded
from heldout.support.errors import log, require
from heldout.training.config.fine_tuning import (
    FOLLOWING_RATES,
    from_pretrained,
    hf_model_of,
    settled,
    with_gentle_rates,
)

_GROUPS = ("data", "tokenizer", "model", "optimizer", "scheduler")
_ABSENT = object()


def resumed_run(out: object, resume: object) -> Run | None:
    """The run that a job with these settings continues, if it has begun."""
    run = Run(Path(out).expanduser()) if resume is True and isinstance(out, str) else None
    return run if run and run.exists and run.has_config and not run.is_evaluation else None


def by_name(loggers: Any) -> Any:
    """The `logger` section as {name: keys}. Where there is only one, its keys need no name."""
    if not isinstance(loggers, Mapping):
        return loggers
    named = {k: dict(v) for k, v in loggers.items() if isinstance(v, Mapping) and "_target_" in v}
    loose = {key: value for key, value in loggers.items() if key not in named}
    if "_target_" in loose:
        name = str(loose["_target_"]).rpartition(".")[2].lower().removesuffix("logger")
        return named | {name: loose}
    require(
        not loose or len(named) == 1,
        f"logger.{next(iter(loose), '')} belongs to no one logger. Choose one, as in logger=csv; "
        "with several, name it, as in logger.wandb.project=NAME.",
    )
    return {name: keys | loose for name, keys in named.items()} or None


def from_resumed(
    run: Run, composed: Mapping[str, Any], typed: Sequence[str], choices: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The run's own settings with the `typed` keys of `composed` on top, and its groups' options.

    A group typed with the option that the run already has changes nothing, whatever that option's
    file says by now.
    """
    require(
        not run.meta().get("own_trainer"),
        f"{run.folder} was trained by a Trainer of your own. Resume it there, with ckpt_path.",
    )
    require("command" not in run.meta(), f"{run.folder} is from `heldout mix`. Mix its runs again.")
    config, chosen = upgraded(run.config()), dict(run.meta().get("choices", {}))
    config["logger"] = by_name(config.get("logger"))
    groups = [key for key in typed if key in choices]
    for group in groups:
        if not _is_another(group, config, composed, chosen, choices):
            continue
        if group == "trainer":
            config["trainer"] |= {key: composed["trainer"][key] for key in PLACEMENT}
        elif group in composed:
            config[group] = copy.deepcopy(composed[group])
        else:  # an experiment can set anything
            config = copy.deepcopy(dict(composed))
    if config["model"]["_target_"] == PRETRAINED_NET and "optimizer.lr" in typed:
        rates = flatten(config)
        for key in FOLLOWING_RATES:
            if rates.get(key) == rates["optimizer.lr"]:
                config["optimizer"][key.partition(".")[2]] = composed["optimizer"]["lr"]
    for key in typed:
        if key not in groups:
            _copy(key.split("."), composed, config)
    kept, offered = flatten(config), flatten(composed)
    sections = {*groups, *((*_GROUPS, "trainer", "budget") if "experiment" in groups else ())}
    if differing := [
        f"{key}={value}"
        for key, value in kept.items()
        if key.partition(".")[0] in sections - {"data", "logger"}
        and offered.get(key, value) != value
    ]:
        log.info("Keeping these from the run's config.yaml: %s", " ".join(differing))
    config |= {"out": composed["out"], "resume": True}
    # As `from_start` saved it.
    if checkpoint := hf_model_of(config.get("init_from")):
        is_base = config["tokenizer"].get("name") == str(Path(checkpoint.name).absolute())
        name = config["tokenizer"]["name"] if is_base else settled(checkpoint.name)
        config["init_from"] = PRETRAINED_PREFIX + name
    elif isinstance(config.get("init_from"), str):
        config["init_from"] = str(Path(config["init_from"]).expanduser().absolute())
    return config, chosen | {group: choices[group] for group in groups}


def _is_another(
    group: str,
    saved: Mapping[str, Any],
    composed: Mapping[str, Any],
    chosen: Mapping[str, Any],
    choices: Mapping[str, Any],
) -> bool:
    if group in chosen and group != "logger":
        return bool(chosen[group] != choices[group])
    if group not in _GROUPS:  # older runs do not say which option they took
        return group != "experiment"
    return any(saved[group].get(k) != composed[group].get(k) for k in ("_target_", "kind", "name"))


def _copy(path: Sequence[str], source: Any, target: dict[str, Any]) -> None:
    """Make `target` agree with `source` at `path`, which `source` may lack."""
    value = source.get(path[0], _ABSENT) if isinstance(source, Mapping) else _ABSENT
    if len(path) > 1:
        if not isinstance(target.get(path[0]), dict):
            target[path[0]] = {}
        _copy(path[1:], value, target[path[0]])
    elif value is _ABSENT:
        target.pop(path[0], None)
    else:
        target[path[0]] = value


def timed_anew(config: dict[str, Any]) -> dict[str, Any]:
    """Without the steps that a timed run's config.yaml has recorded."""
    if not config["budget"].get("by_steps"):
        return config
    budget = {k: v for k, v in config["budget"].items() if k not in ("ends", "by_steps")}
    model = {key: value for key, value in config["model"].items() if key != "members"}
    return config | {"budget": budget, "model": model}


def from_start(config: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """`init_from` brings its run's tokenizer and model. Overrides such as dropout go on top."""
    if checkpoint := hf_model_of(config["init_from"]):
        return from_pretrained(config, checkpoint, typed)
    start = Run.open(config["init_from"])
    description = start.model(lambda description, _: description)
    require(
        description["kind"] == "neural",
        "init_from needs a net. N-grams are counted anew, and a mixture's nets are in members/.",
    )
    chosen, tokenizer = flatten(config), start.config()["tokenizer"]
    model = {
        "_target_": description["class"],
        **description["arguments"],
        "head": description["head"],
    }
    kept = flatten({"tokenizer": tokenizer, "model": model})
    for key in typed:
        key = {"tokenizer": "tokenizer.kind", "model": "model._target_"}.get(key, key)
        # A run that is older than a kind of dropout was trained without it.
        saved = kept.get(
            key, 0 if key.startswith("model.") and key.endswith("dropout") else _ABSENT
        )
        if saved is _ABSENT or chosen.get(key, saved) == saved:
            continue
        # Even a setting that keeps the shapes, such as heads, can change what the weights mean.
        require(
            key.endswith(("dropout", ".context")),
            f"init_from keeps its run's net and tokenizer, where {key} is {saved}, not "
            f"{chosen[key]}. Only dropout and context can change: leave that override out.",
        )
        section = model["head"] if key.startswith("model.head.") else model
        section[key.rpartition(".")[2]] = chosen[key]
    folder = str(start.folder.absolute())
    if description["class"] == PRETRAINED_NET:
        config = with_gentle_rates(config, typed)
    return config | {"init_from": folder, "model": model, "tokenizer": tokenizer}
