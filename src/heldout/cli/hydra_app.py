"""`train`, `demo` and `data` as one Hydra application. No DictConfig travels beyond this file."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from heldout.cli import sweeps, train
from heldout.cli.overrides import for_hydra
from heldout.runs.folder import Run, flatten
from heldout.support import schema
from heldout.support.errors import Diverged, HeldoutError, Stopped, log, require
from heldout.support.terminal import set_up_logging
from heldout.training import launch
from heldout.training.config import Settings

# What train.yaml sets, for a configuration that comes from elsewhere, such as a run's config.yaml.
_WITHOUT_HYDRAS_FILES = [
    *("hydra.run.dir=.", "hydra.output_subdir=null"),
    *("hydra/job_logging=none", "hydra/hydra_logging=none"),
]

OmegaConf.register_new_resolver("first", lambda *each: next(filter(None, each)), replace=True)


def config_folder() -> Path:
    """The copy inside an installed wheel, else the checkout's."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def run(command: str, arguments: list[str]) -> None:
    if command == "demo" and not any(each.startswith("experiment=") for each in arguments):
        arguments = ["experiment=demo", *arguments]
    if any(each.startswith(("--config-path", "-cp")) for each in arguments):
        arguments = [*_WITHOUT_HYDRAS_FILES, *arguments]
    task = update_wrapper(partial(_task, command, sys.argv), _task)
    application = hydra.main(str(config_folder()), "train", version_base="1.3")(task)
    try:
        with _hydra_reading(for_hydra(arguments)):
            application()
    except (HydraException, OmegaConfBaseException) as error:
        raise HeldoutError(_explain(error, arguments)) from None


@contextmanager
def _hydra_reading(arguments: list[str]) -> Iterator[None]:
    argv, check_help = sys.argv, getattr(argparse.ArgumentParser, "_check_help", None)
    sys.argv = [argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, rather than print them and exit 1
    if check_help:  # Python 3.14 rejects the lazy help text of one of Hydra's flags
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    except _Escape as escape:
        raise escape.args[0] from None
    finally:
        sys.argv = argv
        if check_help:
            argparse.ArgumentParser._check_help = check_help  # type: ignore[attr-defined]


class _Escape(BaseException):
    """Carries an error past Hydra, which would print every override above it."""


def _task(command: str, argv: list[str], config: DictConfig) -> float | None:
    """One job. It returns the validation loss, for Hydra's sweepers to minimise."""
    set_up_logging()  # again, since a launcher may run this in another process
    if launch.global_rank() > 0:
        log.setLevel(logging.ERROR)
    sys.argv = argv  # Lightning starts the other ranks with it, so it needs the command back
    try:
        return _run_job(command, config)
    except (Stopped, HeldoutError, OSError, OmegaConfBaseException) as error:
        # Rank 0 reports what all ranks share, and Lightning would kill it if a child failed.
        if launch.is_child() and isinstance(error, Stopped | Diverged):
            return None
        raise _Escape(error) from None


def _run_job(command: str, config: DictConfig) -> float | None:
    context = HydraConfig.get()
    plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if plain.get("init_from"):
        typed = [each.lstrip("+~").partition("=")[0] for each in context.overrides.task]
        _inherit(plain, typed if context.job.config_name == "train" else list(flatten(plain)))
    handler: Callable[[Settings], float | None] = getattr(train, command)
    if context.mode != RunMode.MULTIRUN:
        return handler(schema.build(Settings, plain, ""))
    require(command != "data", "`heldout data` takes one corpus at a time, not --multirun.")
    return sweeps.run_job(handler, plain)


def _inherit(config: dict[str, Any], overridden: list[str]) -> None:
    """`init_from` brings its run's tokenizer and model. Overrides such as dropout go on top."""
    start = Run.open(config["init_from"])
    description = start.model(lambda description, _: description)
    require(description["kind"] == "neural", "init_from needs a net. N-grams are counted anew.")
    config["init_from"] = str(start.folder.absolute())
    chosen, saved_tokenizer = flatten(config), start.config()["tokenizer"]
    saved = {
        "_target_": description["class"],
        **description["arguments"],
        "head": description["head"],
    }
    kept = flatten({"tokenizer": saved_tokenizer, "model": saved})
    for key in overridden:
        key = {"tokenizer": "tokenizer.kind", "model": "model._target_"}.get(key, key)
        if key not in kept or chosen.get(key, kept[key]) == kept[key]:
            continue
        # Even a setting that keeps the shapes, such as heads, can change what the weights mean.
        require(
            key.endswith(("dropout", ".context")),
            f"init_from keeps its run's net and tokenizer, where {key} is {kept[key]}, not "
            f"{chosen[key]}. Only dropout and context can change: leave that override out.",
        )
        section = saved["head"] if key.startswith("model.head.") else saved
        section[key.rpartition(".")[2]] = chosen[key]
    config["model"], config["tokenizer"] = saved, saved_tokenizer


def _explain(error: Exception, arguments: list[str]) -> str:
    message = str(error).partition("\nConfig search path")[0].partition("\nSee https://")[0].strip()
    if isinstance(error, OverrideParseException):
        return f"{error.override} is not an override. Write KEY=VALUE, as in data.path=my.txt."
    if not (match := re.match(r"Could not override '([\w.]+)'", message)):
        return message or f"The configuration cannot be read: {error.__cause__}"
    key = match[1]
    section, _, name = key.rpartition(".")
    groups = [each for each in arguments if (config_folder() / each.partition("=")[0]).is_dir()]
    try:
        with hydra.initialize_config_dir(str(config_folder()), version_base="1.3"):
            known = OmegaConf.select(hydra.compose("train", groups), section)
    except HydraException:  # the groups come from --config-dir
        known = None
    if not isinstance(known, DictConfig):
        return f"There is no setting {key}. `heldout train --help` lists them."
    advice = "\nFor your own text, add data=custom." if list(known) == ["name"] else ""
    if section == "model":
        advice = "\nFor another net's settings, choose it too, as in model=lstm."
    return schema.unknown_key(name, list(map(str, known)), section and f"{section}.") + advice
