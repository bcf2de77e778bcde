"""Prepares overrides for Hydra, explains its errors, and asks it which keys the user wrote."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from heldout.config import config_folder, loggers_by_name
from heldout.job import resumed_run
from heldout.support.errors import HeldoutError, require
from heldout.support.schema import flatten, unknown_key

_PATH_KEYS = {
    *("data.path", "data.validation", "data.test", "data.dataset"),
    *("out", "init_from", "choices_from", "tokenizer.name"),
}
_TEXT_KEYS = {
    *("data.column", "data.separator", "data.encoding", "data.delimiter", "data.sheet"),
    *("data.configuration", "data.revision"),
}
# The sections whose keys the user adds with a +.
_OPEN_SECTIONS = r"callbacks|data\.sources|loss|model\.(mlp|attention|block)|optimizer\.matrices"
_FILE_FLAGS = {"-cp": "--config-path", "-cn": "--config-name", "-cd": "--config-dir"}
_MAX_DEPTH, _MAX_JOBS = 20, 10_000


def values_in(arguments: Iterable[str]) -> dict[str, str]:
    """Return the text of each override's value. Of two for one key the later holds."""
    return dict(each.lstrip("+").partition("=")[::2] for each in arguments if "=" in each)


def trusts_code(arguments: Iterable[str]) -> bool:
    return values_in(arguments).get("trust_code", "").lower() == "true"


def require_value(override: str) -> str:
    key, _, value = override.partition("=")
    require(value, f"{key}= is empty, as an unset shell variable leaves it. For none, write null.")
    return value


def for_hydra(arguments: list[str]) -> list[str]:
    """Return the overrides, quoted where needed, and then the flags. Hydra cannot mix the two.

    Every command's overrides pass through here, so this is where absurd ones are refused.
    """
    sweeping = "--multirun" in arguments or "-m" in arguments
    overrides, flags = _overrides_and_flags(arguments)
    known = _keys_beyond_configs(values_in(overrides))
    # Hydra cannot set a group to null, which these two are by default.
    overrides = [each for each in overrides if each != "experiment=null"]
    overrides = ["logger=[]" if each == "logger=null" else each for each in overrides]
    for group in (each.removesuffix("=null") for each in overrides if each.endswith("=null")):
        require(not (config_folder() / group).is_dir(), f"{group} cannot be null. Name an option.")
    overrides = [f"++{e}" if re.fullmatch(known, e.partition("=")[0]) else e for e in overrides]
    overrides = [_quote_free_text(each, sweeping) for each in overrides]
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


def _keys_beyond_configs(values: dict[str, str]) -> str:
    """Return a pattern for the keys that need no +, although configs/ may not have them."""
    patterns = [r"logger\.\w+", r"(loss|optimizer(\.matrices)?)\._target_"]
    if values.get("init_from", "null") != "null":  # parent.py checks these against the parent's
        patterns.append(r"model\..+")
    out, resume = values.get("out", "").strip("'\""), values.get("resume", "").lower() == "true"
    if run := resumed_run(out, resume):
        config = run.config()
        keys = [*flatten(config | {"logger": loggers_by_name(config.get("logger"))})]
        keys += [f"callbacks.{name}" for name in config.get("callbacks") or ()]
        patterns += [re.escape(key) for key in keys if "." in key]
    return "|".join(patterns)


def _quote_free_text(override: str, sweeping: bool) -> str:
    key, equals, value = override.partition("=")
    name = re.sub(r"^data\.sources\.[^.]+", "data", key.lstrip("+"))
    if not equals or name not in _PATH_KEYS | _TEXT_KEYS:
        return override
    require_value(override)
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


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Turn Hydra's errors into messages that give the fix."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise HeldoutError(_explanation(error)) from None


def _explanation(error: Exception) -> str:
    message = str(error).partition("\nConfig search path")[0].partition("\nSee https://")[0].strip()
    if isinstance(error, OverrideParseException):
        key, equals, _ = error.override.partition("=")
        fix = "Write KEY=VALUE, as in data.path=my.txt."
        if equals and re.search(r"(?a)[^\w./@+~-]|\.\d+[^\d.]", key):
            fix = "A name in a key is an ASCII letter, followed by such letters, digits, _ or -."
        elif equals:
            fix = "If its value is text, put it in quotes of both kinds: KEY=\"'TEXT'\"."
        return f"{error.override} is not an override. {fix}"
    if sweep := re.match(r"Ambiguous value for argument '(.*)'", message):
        return (
            f"{sweep[1]} has several values. Give one, or write a list as [A,B]. To train with "
            "each, add --multirun to `train`. A study tests each value with its own --change, or "
            "repeats itself at each with --across. For its seeds, use --seeds N."
        )
    if not (match := re.match(r"Could not override '([\w.]+)'", message)):
        return message or f"The configuration cannot be read: {error.__cause__}"
    key = match[1]
    section, _, name = key.rpartition(".")
    # OmegaConf's error holds the deepest group of settings that it found.
    cause: Any = error.__cause__
    group = cause.parent_node if getattr(cause, "full_key", None) == key else ()
    if not (known := [str(each) for each in group if each != "hydra"]):
        if re.match(_OPEN_SECTIONS, section):
            return f"There is no setting {key} yet. To add it, write +{key}=VALUE."
        return f"There is no setting {key}. `heldout train --help` lists them."
    advice = "\nFor your own text, add data=custom." if known == ["name"] else ""
    if section == "trainer":
        advice = f"\nFor any other argument of Lightning's Trainer, write ++{key}=VALUE."
    if section == "model":
        advice = (
            "\nIf the setting belongs to another model, choose that model too, as in model=lstm."
        )
    return unknown_key(name, known, section and f"{section}.") + advice
