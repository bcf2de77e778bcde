"""`train`, `demo` and `data` as one Hydra application. No DictConfig travels beyond cli/."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from itertools import pairwise
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from heldout.cli import data, overrides, stored_configs, sweeps, train
from heldout.cli.overrides import explaining_errors, for_hydra, values_in
from heldout.config import AUTO, config_folder
from heldout.job import Job, resolve
from heldout.runs.folder import Run
from heldout.support.errors import Diverged, HeldoutError, Stopped, log, require
from heldout.support.terminal import set_up_logging
from heldout.training.environment import launchers

_PATH_FLAGS = ("--config-path", "-cp")
# What train.yaml sets, for a configuration that comes from elsewhere, such as a run's config.yaml.
_WITHOUT_HYDRAS_FILES = [
    *("hydra.run.dir=.", "hydra.output_subdir=null"),
    *("hydra/job_logging=none", "hydra/hydra_logging=none"),
    "++hydra.callbacks.sweep._target_=heldout.cli.sweeps.ReportFailures",
]


def run(command: str, arguments: list[str]) -> Path | None:
    """Run one of the three commands, and return the folder of its run or sweep, if any."""
    if command == "demo" and "experiment" not in values_in(arguments):
        arguments = ["experiment=demo", *arguments]
    if any(each.startswith((*_PATH_FLAGS, "--config-name", "-cn")) for each in arguments):
        arguments = _for_another_config(arguments)
    arguments = prepare_hydra(arguments)
    task = Task(command, sys.argv)
    application = hydra.main(str(config_folder()), "train", version_base="1.3")(
        update_wrapper(partial(task), Task.__call__)
    )
    try:
        with explaining_errors(), _as_hydras_arguments(for_hydra(arguments)):
            application()
    except sweeps.SweepFinished as finished:
        return finished.folder
    return task.folder


def _for_another_config(arguments: list[str]) -> list[str]:
    added = [*_WITHOUT_HYDRAS_FILES]
    if values_in(arguments).get("out", "null") != "null":
        added.append("hydra.sweep.dir=${out}")
    for before, each in pairwise(["", *arguments]):
        # Hydra would look for a relative folder inside heldout's package.
        flag, _, folder = each.partition("=")
        if flag in _PATH_FLAGS and folder:
            added += [flag, os.path.abspath(folder)]
        else:
            added.append(os.path.abspath(each) if before in _PATH_FLAGS else each)
    return added


def prepare_hydra(arguments: list[str]) -> list[str]:
    """Register what configs/ needs, and return the arguments with heldout's defaults for SLURM."""
    stored_configs.watch(overrides.trusts_code(arguments))
    OmegaConf.register_new_resolver("first", lambda *each: next(filter(None, each)), replace=True)
    OmegaConf.register_new_resolver("unless_timed", _unless_timed, replace=True)
    if "hydra/launcher=submitit_slurm" not in arguments:
        return arguments
    # Under NCCL the other ranks would wait half an hour for one that has failed.
    os.environ.setdefault("SLURM_KILL_BAD_EXIT", "1")
    return ["hydra.launcher.max_num_timeout=20", *arguments]  # Hydra's default is never to requeue


def _unless_timed(limit: int, *, _root_: DictConfig) -> int | str:
    """A recipe's length gives way to a time budget, as in `demo budget.minutes=5`."""
    return AUTO if _root_.budget.minutes else limit


@contextmanager
def _as_hydras_arguments(arguments: list[str]) -> Iterator[None]:
    argv, check_help = sys.argv, getattr(argparse.ArgumentParser, "_check_help", None)
    sys.argv = [argv[0], *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise errors, rather than print them and exit 1
    if check_help:  # Python 3.14 rejects the lazy help text of one of Hydra's flags
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    except ErrorPastHydra as wrapped:
        raise wrapped.args[0] from None
    finally:
        sys.argv = argv
        if check_help:
            argparse.ArgumentParser._check_help = check_help  # type: ignore[attr-defined]


class ErrorPastHydra(BaseException):
    """Carries an error past Hydra, which would print every override above it."""


@dataclass
class Task:
    """The function that Hydra calls for each job. A launcher may pickle it."""

    command: str
    argv: list[str]
    folder: Path | None = None

    def __call__(self, config: DictConfig) -> float | None:
        """Run one job, and return its validation loss for Hydra's sweepers to minimise."""
        set_up_logging()  # again, since a launcher may run this in another process
        if (rank := launchers.global_rank()) > 0:
            log.setLevel(logging.ERROR)
        sys.argv = self.argv  # Lightning starts the other ranks with it, so it needs the command
        try:
            plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
            return self._run(plain)
        except (Stopped, HeldoutError, OSError, MemoryError, OmegaConfBaseException) as error:
            # Rank 0 reports what all ranks share, and Lightning would kill it if a child failed.
            if launchers.is_child() and isinstance(error, Stopped | Diverged):
                return None
            if isinstance(error, Stopped) and (job := _submitit_job()):
                # The checkpoint is saved. On SIGUSR2, submitit's own handler now requeues the job.
                # Before 24.05, SLURM would not requeue a preempted job that has exited.
                is_preempted = rank == 0 and launchers.is_preempted(job)
                signal.raise_signal(signal.SIGUSR2 if is_preempted else error.signal_number)
                # Another rank's failure would have SLURM kill rank 0 before it has done that.
                raise SystemExit(0 if rank else 128 + error.signal_number) from None
            raise ErrorPastHydra(error) from None

    def _run(self, config: dict[str, Any]) -> float | None:
        if HydraConfig.get().mode != RunMode.MULTIRUN:
            return self._run_job(config)
        require(self.command != "data", "`heldout data` takes one corpus, not --multirun.")
        return sweeps.run_job(self._run_job, self._job, config)

    def _run_job(self, config: dict[str, Any]) -> float | None:
        job = self._job(config)
        if self.command == "data":
            data.describe(job)
            return None
        run: Run | None = getattr(train, self.command)(job)
        if run is None:
            return None
        self.folder = run.folder
        return float(run.scores("validation").summary()["loss"])

    def _job(self, config: dict[str, Any]) -> Job:
        job_id, begun = _submitit_job(), Run(config["out"] or "")
        # A job that was requeued goes on with its own run, whatever has been edited meanwhile.
        is_requeued = bool(job_id and config["out"] and begun.exists and begun.record.job == job_id)
        job = job_of(config | ({"resume": True} if is_requeued else {}), HydraConfig.get())
        if is_requeued:
            job = replace(job, config=job.config.replace(trust_code=True))
        return replace(job, submitit_job=job_id)


def job_of(config: dict[str, Any], context: Any) -> Job:
    """Resolve a composed configuration. `context` is Hydra's own config for that job."""
    require(
        "experiment" not in config,
        "An experiment's YAML file must begin with this line: # @package _global_",
    )
    for group in ("data", "tokenizer", "model", "optimizer", "scheduler", "trainer"):
        require(
            isinstance(option := config.get(group, {}), dict),
            f"In a YAML file, {group} holds keys, not {option!r}. To choose an option there, write "
            f"`defaults: [{{override /{group}: OPTION}}]`.",
        )
    in_files = overrides.keys_in_files(context) if config.get("init_from") else set()
    stored, typed = stored_configs.StoredConfigs(), overrides.typed_keys(context)
    groups = {group: each for group, each in context.runtime.choices.items() if "/" not in group}
    return resolve(config, typed, groups, in_files, stored.folder, stored.repeated)


def _submitit_job() -> str | None:
    context = HydraConfig.get()
    submitted = context.mode == RunMode.MULTIRUN and "submitit" in context.launcher._target_
    return str(context.job.id) if submitted else None
