"""Settings that come from a saved run: the one that resumes, or the one that `init_from` names."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.runs.folder import Run
from heldout.runs.record import PLACEMENT, TOKENIZING_DATA_KEYS, flatten, requested_config, upgraded
from heldout.support.errors import log, require
from heldout.training.config.defaults import DEFAULT_DATA, defaults_in
from heldout.training.config.fine_tuning import (
    OTHER_LEARNING_RATES,
    absolute_if_folder,
    hf_model_of,
    starting_from_hf,
)
from heldout.training.config.settings import model_kind
from heldout.training.parent import model_section

_GROUPS = ("data", "tokenizer", "model", "optimizer", "scheduler")
_ABSENT = object()


def resumed_run(out: object, resume: object) -> Run | None:
    """Return the run that a job with these two settings continues, if that run has begun."""
    run = Run(Path(out).expanduser()) if resume is True and isinstance(out, str) else None
    return run if run and run.exists and run.has_config and not run.is_evaluation else None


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


def resumed_config(
    run: Run, composed: Mapping[str, Any], typed: Sequence[str], groups: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the run's configuration with the `typed` keys of `composed` on top, and its groups.

    `groups` holds the option that Hydra took for each group. Typing a group with the option that
    the run already has changes nothing, even if that option's file has been edited since.
    """
    require(
        not run.meta().get("own_trainer"),
        f"{run.folder} was trained by a Trainer of your own. Resume it there, with ckpt_path.",
    )
    require(
        "command" not in run.meta(),
        f"{run.folder} is from `heldout mix`, which cannot be resumed. Mix its runs again.",
    )
    config = upgraded(requested_config(run))
    config["logger"] = loggers_by_name(config.get("logger"))
    typed_groups = {key: groups[key] for key in typed if key in groups}
    for group, option in typed_groups.items():
        if has_option(run, group, option, composed):
            continue
        if group == "trainer":
            config["trainer"] |= {key: composed["trainer"][key] for key in PLACEMENT}
        elif group in composed:
            config[group] = copy.deepcopy(composed[group])
        else:  # an experiment can set anything
            config = copy.deepcopy(dict(composed))
    if config["model"]["_target_"] == PRETRAINED_NET and "optimizer.lr" in typed:
        before = flatten(config)
        for key in OTHER_LEARNING_RATES:
            if before.get(key) == before["optimizer.lr"]:
                config["optimizer"][key.partition(".")[2]] = composed["optimizer"]["lr"]
    for key in typed:
        if key not in typed_groups:
            _copy(key.split("."), composed, config)
    _announce_kept_values(config, composed, set(typed_groups))
    config |= {"out": composed["out"], "resume": True, "init_from": _absolute_init_from(config)}
    return config, run.meta().get("choices", {}) | typed_groups


def has_option(run: Run, group: str, option: Any, composed: Mapping[str, Any]) -> bool:
    """Tell whether a run was trained with this option of a Hydra group, such as model=lstm."""
    recorded = run.meta().get("choices", {})
    if group in recorded and group != "logger":
        return bool(recorded[group] == option)
    # Older runs did not record their options, so the section itself has to tell.
    if group not in _GROUPS:
        return group == "experiment"
    section = upgraded(run.config())[group]
    return all(section.get(key) == composed[group].get(key) for key in ("_target_", "kind", "name"))


def _announce_kept_values(
    config: Mapping[str, Any], composed: Mapping[str, Any], typed_groups: set[str]
) -> None:
    """Name the saved values that win over those in the files of the groups that were typed."""
    sections = set(typed_groups)
    if "experiment" in sections:
        sections |= {*_GROUPS, "trainer", "budget"}
    from_files = flatten(composed)
    if differing := [
        f"{key}={value}"
        for key, value in flatten(config).items()
        if key.partition(".")[0] in sections - {"data", "logger"}
        and from_files.get(key, value) != value
    ]:
        log.info("Keeping these from the run's config.yaml: %s", " ".join(differing))


def _absolute_init_from(config: Mapping[str, Any]) -> Any:
    """Spell `init_from` as it was saved, even if the folder that it names has gone."""
    init_from = config.get("init_from")
    if hf_model := hf_model_of(init_from):
        saved_name = config["tokenizer"].get("name")
        is_same = saved_name == str(Path(hf_model.name).absolute())
        return PRETRAINED_PREFIX + (saved_name if is_same else absolute_if_folder(hf_model.name))
    return str(Path(init_from).expanduser().absolute()) if isinstance(init_from, str) else init_from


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


def starting_from(config: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Return `config` with the net and tokenizer of `init_from`. Dropout and context may vary."""
    if hf_model := hf_model_of(config["init_from"]):
        return starting_from_hf(config, hf_model, typed)
    start = Run.open(config["init_from"])
    require(
        not start.is_evaluation, f"{start.folder} holds scores from `eval --out`, and no model."
    )
    description = start.model_description()
    require(
        description["kind"] != "ngram",
        f"init_from needs a net or a mixture, and {start.folder} is an n-gram model. Count a new "
        "one on all of the text, with model=ngram.",
    )
    config = _with_data_of(start, config, typed)
    composed, tokenizer = flatten(config), start.config()["tokenizer"]
    if description["kind"] == "mixture":
        model = _mixture_section(start, config["model"], typed)
    else:
        model = model_section(description)
    inherited = flatten({"tokenizer": tokenizer, "model": model})
    # No default names a replaced part, so its keys are deliberate even if they come from a file.
    parts = [key for key in composed if key.startswith(("model.mlp.", "model.attention."))]
    for key in parts:
        require(
            key in inherited or (key.endswith("dropout") and key.split(".")[1] in model),
            f"init_from keeps the parent run's net, and {start.folder} was trained without {key}. "
            "Leave that setting out, or train from scratch.",
        )
        inherited.setdefault(key, None)  # the part's own default, which may not be 0
    for key in [*typed, *parts]:
        key = {"tokenizer": "tokenizer.kind", "model": "model._target_"}.get(key, key)
        # A run that is older than one of these settings was trained without it.
        is_optional = key.startswith("model.") and key.endswith(("dropout", "_rows", ".pointer"))
        saved = inherited.get(key, 0 if is_optional else _ABSENT)
        if saved is _ABSENT or composed.get(key, saved) == saved:
            continue
        # Even a setting that keeps the shapes, such as heads, can change what the weights mean.
        require(
            key.endswith(("dropout", ".context")),
            f"init_from keeps the parent run's net and tokenizer, where {key} is {saved}, not "
            f"{composed[key]}. Only dropout and context can change, so leave that override out.",
        )
        _copy(key.split(".")[1:], config["model"], model)
    # The text is tokenized as the starting run's was, so that the two can be compared.
    for key in TOKENIZING_DATA_KEYS:
        if start.config()["data"].get(key) and f"data.{key}" not in typed:
            config = config | {"data": config["data"] | {key: True}}
    folder = str(start.folder.absolute())
    return config | {"init_from": folder, "model": model, "tokenizer": tokenizer}


def _with_data_of(start: Run, config: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Return `config` with the starting run's text, unless it names a text of its own."""
    is_named = any(key.partition(".")[0] in ("data", "experiment") for key in typed)
    data = upgraded(start.config())["data"]
    sources = config["data"].get("sources") or {}
    weights = {f"data.sources.{name}.weight" for name in data["sources"]}
    if sources and flatten(sources, "data.sources.").keys() <= weights:  # they name no text
        reweighted = {name: keys | sources.get(name, {}) for name, keys in data["sources"].items()}
        return config | {"data": data | {"sources": reweighted}}
    if is_named or config["data"] != defaults_in(f"data/{DEFAULT_DATA}"):
        if sources and (dropped := [name for name in data["sources"] if name not in sources]):
            log.warning(
                "This run trains only on the sources that you name: %s. They are not added to "
                "those of %s, so name its %s again if you want to keep them.",
                *(", ".join(sources), start.folder, ", ".join(dropped)),
            )
        return config
    if data["name"] != DEFAULT_DATA:
        log.info("No data is named, so training goes on with the text of %s.", start.folder)
    return config | {"data": data}


def _mixture_section(start: Run, composed: dict[str, Any], typed: Sequence[str]) -> dict[str, Any]:
    """Return the `model` section that continues a mixture. The job reads its members itself."""
    if model_kind(composed) == "mixture":
        return composed
    section = defaults_in("model/mixture")
    for key in typed:
        path = key.split(".")
        if path[0] == "model":
            require(
                path[1:2] and path[1] in section.keys() - {"_target_"},
                f"{start.folder} is a mixture, so {key} does not apply. Change its nets' dropout "
                "with +model.net.dropout=P, or start from one net in its members/ folder.",
            )
            _copy(path[1:], composed, section)
    return section
