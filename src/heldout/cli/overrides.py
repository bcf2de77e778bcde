"""Prepares overrides for Hydra, and asks Hydra which keys the user has written."""

import math
import os
import re
from itertools import accumulate, pairwise
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString, RangeSweep
from hydra.types import RunMode
from omegaconf import OmegaConf

from heldout.config import config_folder, defaults_in, loggers_by_name, model_kind
from heldout.job import resumed_run
from heldout.parent import parent_run
from heldout.support.errors import require
from heldout.support.schema import flatten

_PATH_KEYS = {
    *("data.path", "data.validation", "data.test", "data.dataset"),
    *("out", "init_from", "choices_from", "tokenizer.name"),
}
_TEXT_KEYS = {
    "data.column",
    "data.separator",
    "data.encoding",
    "data.delimiter",
    "data.sheet",
    "data.configuration",
    "data.revision",
}
_FILE_FLAGS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}
_MAX_DEPTH, _MAX_JOBS = 20, 10_000


def for_hydra(arguments: list[str]) -> list[str]:
    """Return the overrides, quoted where needed, and then the flags. Hydra cannot mix the two.

    Every command's overrides pass through here, so this is where absurd ones are refused.
    """
    sweeping = "--multirun" in arguments or "-m" in arguments
    overrides, flags = _overrides_and_flags(arguments)
    values = dict(each.lstrip("+").partition("=")[::2] for each in overrides)
    saved = _keys_of_resumed_run(values) | _model_keys_of_parent(values)
    # Hydra cannot set a group to null, which these two are by default.
    overrides = [each for each in overrides if each != "experiment=null"]
    overrides = ["logger=[]" if each == "logger=null" else each for each in overrides]
    for group in (each.removesuffix("=null") for each in overrides if each.endswith("=null")):
        require(not (config_folder() / group).is_dir(), f"{group} cannot be null. Name an option.")
    overrides = [_quote_free_text(_force_if_known(each, saved), sweeping) for each in overrides]
    _refuse_absurd(overrides)
    return overrides + flags


def _overrides_and_flags(arguments: list[str]) -> tuple[list[str], list[str]]:
    overrides, flags = list[str](), list[str]()
    for before, each in pairwise(["", *arguments]):
        is_value = before in (*_FILE_FLAGS, *_FILE_FLAGS.values())
        is_override = not is_value and re.match(r"~|[^-][^=]*=", each)
        (overrides if is_override else flags).append(each)
    names = [each.partition("=")[0] for each in flags]
    for short, long in _FILE_FLAGS.items():  # Hydra would follow the last alone
        require(names.count(short) + names.count(long) < 2, f"Give {long} only once.")
    return overrides, flags


def _refuse_absurd(overrides: list[str]) -> None:
    """Refuse what would break Hydra's parser, and a sweep that is too large to list."""
    for each in overrides:
        key, _, value = each.partition("=")
        depth = max(accumulate((sign in "[{(") - (sign in "]})") for sign in value), default=0)
        require(
            key.count(".") + depth <= _MAX_DEPTH and not re.search(r"\d{300}", value),
            f"{each[:60]}... is nested more deeply, or has more digits, than any setting needs.",
        )
    # Other sweepers draw a few jobs from the ranges, and do not list them all.
    if not any(re.match("hydra/sweeper=(?!basic)", each) for each in overrides):
        parsed = OverridesParser.create().parse_overrides(overrides)
        require(
            0 < math.prod(_count_values(each.value()) for each in parsed) <= _MAX_JOBS,
            f"A sweep must have from 1 to {_MAX_JOBS:,} jobs. Change its ranges or their steps.",
        )


def _count_values(value: Any) -> float:
    if isinstance(value, RangeSweep):
        length = (value.stop or 0) - (value.start or 0)
        return max(0, length / value.step) if value.step else math.inf
    return len(value.list) if isinstance(value, ChoiceSweep) else 1


def typed_keys(context: Any) -> list[str]:
    """Return the keys and groups that a job's overrides set. `context` is Hydra's own config."""
    keys = [each.lstrip("+~").partition("=")[0] for each in context.overrides.task]
    return [key for key in keys if not key.startswith(("hydra.", "hydra/"))]


def keys_in_files(context: Any) -> set[str]:
    """Return the keys and groups that an experiment or the user's own YAML files set."""
    search_path = ConfigSearchPathImpl()
    for source in context.runtime.config_sources:  # these include hydra.searchpath
        search_path.append(source.provider, f"{source.schema}://{source.path}")
    loader: Any = ConfigLoaderImpl(search_path)
    keys, overrides = set[str](), [*context.overrides.task]
    for entry in loader.compute_defaults_list(
        context.job.config_name, overrides, RunMode.RUN
    ).defaults:
        file = loader.repository.load_config(entry.config_path)
        is_stock = file.path == f"file://{config_folder()}" or entry.config_path.startswith(
            "hydra/"
        )
        if is_stock and not entry.config_path.startswith("experiment/"):
            continue
        content: Any = OmegaConf.to_container(file.config)
        found = {*flatten(content, entry.package and f"{entry.package}.")}
        found |= {each.group.strip("/") for each in file.defaults_list or () if each.is_override()}
        # The net of a stock recipe gives way to a parent's.
        keys |= {key for key in found if not (is_stock and key.startswith("model"))}
    return keys


def chosen_groups(context: Any) -> dict[str, Any]:
    """Return the option that Hydra took for each of heldout's groups, such as model: lstm."""
    return {group: option for group, option in context.runtime.choices.items() if "/" not in group}


def _model_keys_of_parent(values: dict[str, str]) -> set[str]:
    """Return the `model` keys of the run in init_from, whose kind of model need not be named."""
    parent = parent_run(values.get("init_from", "").strip("'\""))
    if not (parent and parent.has_config):
        return set()
    model = parent.config()["model"]
    if model_kind(model) == "mixture":  # one from `heldout mix` has saved none of these keys
        model = defaults_in("model/mixture")
    return set(flatten(model, "model."))


def _keys_of_resumed_run(values: dict[str, str]) -> set[str]:
    out, resume = values.get("out", "").strip("'\""), values.get("resume", "").lower() == "true"
    if not (run := resumed_run(out, resume)):
        return set()
    config = run.config()
    keys = flatten(config | {"logger": loggers_by_name(config.get("logger"))})
    callbacks = {f"callbacks.{name}" for name in config.get("callbacks") or ()}
    return callbacks | {key for key in keys if "." in key}


def _force_if_known(override: str, saved: set[str]) -> str:
    """Add ++ to a key that is valid, as in a saved run or a logger, though not in configs/."""
    key = override.partition("=")[0]
    if key.startswith("~callbacks.") and key[1:] in saved:
        return f"++{key[1:]}=null"
    known = key in saved or re.fullmatch(
        r"logger\.\w+|(loss|optimizer(\.matrices)?)\._target_", key
    )
    return f"++{override}" if known else override


def _quote_free_text(override: str, sweeping: bool) -> str:
    key, equals, value = override.partition("=")
    name = re.sub(r"^data\.sources\.[^.]+", "data", key.lstrip("+"))
    if not equals or name not in _PATH_KEYS | _TEXT_KEYS:
        return override
    require(value, f"{key}= is empty, as an unset shell variable leaves it. For none, write null.")
    if name == "out" and value.startswith("~/"):  # Hydra makes a sweep's folder itself
        value = os.path.expanduser(value)
    if name in _PATH_KEYS and os.path.exists(os.path.expanduser(value)):
        return f"{key}={quoted(value)}"
    hydra_syntax = value == "null" or "${" in value or re.fullmatch(r"(['\"]).*\1", value)
    if hydra_syntax:
        return override
    if name == "data.path" and re.fullmatch(r"\[.*\]", value):
        return f"{key}={_quoted_lists(value)}"
    is_whole = name in ("out", "data.separator", "data.delimiter")
    choices = value.split(",") if sweeping and not is_whole else [value]
    return f"{key}={','.join(map(quoted, choices))}"


def _quoted_lists(value: str) -> str:
    """Quote each path in a list such as [a,b], or in a sweep's several lists."""

    def quote(match: re.Match[str]) -> str:
        path = match[0].strip()
        return path if not path or path[0] in "'\"" else quoted(os.path.expanduser(path))

    return re.sub(r"""\s*(?:'[^']*'|"[^"]*"|[^][,]+)""", quote, value)


def quoted(text: str) -> str:
    # ${...} would expand even in quotes. Backslashes before it are doubled to stay themselves.
    escaped = re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()
