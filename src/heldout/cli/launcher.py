"""Runs the jobs of a study through Hydra's launcher: in this process, or on a cluster."""

import io
import logging
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from heldout.cli import hydra_app, sweeps
from heldout.cli.overrides import explaining_errors, for_hydra, quoted
from heldout.config import config_folder
from heldout.job import Job
from heldout.runs import moved
from heldout.studies.design import DIVERGED, Condition, Study, StudyJob, key_of
from heldout.support import trust
from heldout.support.errors import (
    Diverged,
    HeldoutError,
    is_out_of_gpu_memory,
    is_out_of_host_memory,
    log,
    require,
)
from heldout.training.environment import launchers
from heldout.training.jobs import train

_SECONDS_BETWEEN_POLLS = 2
# Hydra's other settings can name classes, shell commands, packages or environment variables.
_PLAIN_LAUNCHER = re.compile(r"hydra/launcher=\w+|hydra\.launcher\.(?!python)[a-z]\w*=[\w.:,'-]*")


def _parsed(arguments: list[str]) -> list[Override]:
    with explaining_errors():
        overrides = [each for each in for_hydra(arguments) if each != "-m"]
        return OverridesParser.create().parse_overrides(overrides)


def axes_of(flags: Sequence[str]) -> list[list[Condition]]:
    """Return the values of each --across or --ladder, which are in Hydra's sweep syntax."""
    parsed = _parsed([*flags, "-m"])  # this also refuses too many, before any is listed
    axes = []
    for typed, override in zip(flags, parsed, strict=True):
        require(
            override.is_discrete_sweep(),
            f"{typed} needs two or more values for --across, as in model.width=48,96, and three "
            "for --ladder.",
        )
        values = (e.text if isinstance(e, QuotedString) else e for e in override.sweep_iterator())
        pairs = zip(override.sweep_string_iterator(), values, strict=True)
        start = typed.partition("=")[0]
        axes.append([Condition({key_of(typed): v}, (f"{start}={text}",)) for text, v in pairs])
    return axes


def names_in(overrides: Iterable[str]) -> Iterator[str]:
    """Yield what needs trust among a study's overrides: import paths, and ways around those."""
    for each in overrides:
        yield from trust.resolvers_in(each)
        for key, value in ((e.key_or_group, e.value()) for e in _parsed([each])):
            is_elsewhere = ".." in each and (config_folder() / key).is_dir()  # a group's YAML file
            is_hydras = "hydra" in each.partition("=")[0] and not _PLAIN_LAUNCHER.fullmatch(each)
            if is_elsewhere or is_hydras or key == "trust_code":
                yield each
            yield from trust.names_in(value, key)


class HydraLauncher:
    def __init__(
        self, study: Study, out: Path, places: Mapping[str, str], trust_code: bool
    ) -> None:
        """`places` says where to find what a KEY=PATH in the study's settings stands for."""
        self._places, self._used = places, dict[str, str]()
        self._trust = ["trust_code=true"] if trust_code else []
        own = ["hydra.mode=MULTIRUN", f"hydra.sweep.dir={quoted(str(out))}", "hydra.sweep.subdir=."]
        if study.config_dir:
            folder = Path(self._place_of("config_dir", study.config_dir)).expanduser().absolute()
            require(folder.is_dir(), f"--config-dir {folder} is not a folder.")
            own.append(f"hydra.searchpath=[{quoted(f'file://{folder}')}]")
        overrides = hydra_app.prepare_hydra([*study.overrides, *own, *self._trust])
        with (
            explaining_errors(),
            hydra.initialize_config_dir(str(config_folder()), "heldout", version_base="1.3"),
        ):
            self._config = hydra.compose("train", for_hydra(overrides), return_hydra_config=True)
            loader = GlobalHydra.instance().config_loader()
        self._context = HydraContext(loader, Callbacks(self._config))
        self._launched, self._shown = 0, set[str]()

    @property
    def is_local(self) -> bool:
        return str(self._config.hydra.launcher._target_).endswith(".BasicLauncher")

    def job(self, overrides: Sequence[str]) -> Job:
        with explaining_errors():
            config = self._context.config_loader.load_sweep_config(
                self._config, self._for_job(overrides)
            )
            job = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            plain: Any = OmegaConf.to_container(job, resolve=True, throw_on_missing=True)
        sweeps.require_launchable(plain, self._config.hydra)
        return hydra_app.job_of(moved.with_paths(plain, self._place_of), config.hydra)

    def _place_of(self, key: str, path: str) -> str:
        return self._used.setdefault(f"{key}={path}", self._places.get(f"{key}={path}", path))

    def places(self) -> dict[str, tuple[str, str]]:
        found = {each: moved.describe(key_of(each), path) for each, path in self._used.items()}
        return {each: place for each, place in found.items() if place}

    def _for_job(self, overrides: Sequence[str]) -> list[str]:
        """Leave out the overrides of Hydra's own settings, which it adds to every job by itself."""
        own = (each for each in overrides if not key_of(each).startswith(("hydra.", "hydra/")))
        return for_hydra([*own, *self._trust])

    def launch(self, jobs: Sequence[StudyJob], report: Callable[[StudyJob], None]) -> None:
        if not self.is_local:
            log.info("Submitting %d job%s.", len(jobs), "s" * (len(jobs) > 1))
            with _polling(jobs, report):
                self._launch(jobs)
            return
        for job in jobs:
            log.addFilter(self._is_news)
            try:
                self._launch([job])
            finally:
                log.removeFilter(self._is_news)
            report(job)

    def _is_news(self, record: logging.LogRecord) -> bool:
        """Hide the routine messages of dozens of jobs, and show each of their warnings once."""
        message = record.getMessage()
        is_new = message not in self._shown
        self._shown.add(message)
        return is_new and (record.levelno > logging.INFO or message.startswith("Chosen for"))

    def _launch(self, jobs: Sequence[StudyJob]) -> None:
        by_folder = {str(job.run.folder): job for job in jobs}
        task = _StudyTask("train", sys.argv, jobs=by_folder, places=self._places)
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=self._context, task_function=task, config=self._config
        )
        overrides = [
            self._for_job([*job.overrides, f"out={quoted(str(job.run.folder))}", "resume=true"])
            for job in jobs
        ]
        try:
            returns = launcher.launch(overrides, initial_job_idx=self._launched)
        except RuntimeError as error:  # submitit's errors, when a job is cancelled or killed
            raise HeldoutError(f"Hydra's launcher returned no result for a job. {error}") from None
        self._launched += len(jobs)
        for job, returned in zip(jobs, returns, strict=True):
            try:
                with redirect_stderr(io.StringIO()):  # Hydra would print every override
                    returned.return_value  # noqa: B018 (this raises any error of the job)
            except HeldoutError as error:
                raise HeldoutError(f"{job.name}: {error}") from None


@dataclass
class _StudyTask(hydra_app.Task):
    jobs: Mapping[str, StudyJob] = field(default_factory=dict)  # by their folder
    places: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, config: DictConfig) -> float | None:
        try:
            return super().__call__(config)
        except hydra_app.ErrorPastHydra as wrapped:  # a launcher hands back an ordinary error
            raise wrapped.args[0] from None

    def _run(self, config: dict[str, Any]) -> None:
        own = self.jobs[config["out"]]
        run = own.run
        config = moved.with_paths(config, lambda key, path: self.places.get(f"{key}={path}", path))
        try:
            train.train(replace(self._job(config), inputs=own.inputs))
        except Exception as error:
            lacks_memory = is_out_of_gpu_memory(error) or is_out_of_host_memory(error)
            is_other_fault = isinstance(error, HeldoutError | OSError) or lacks_memory
            is_bad_trial = own.tries_new_value and not is_other_fault and run.exists
            if not (isinstance(error, Diverged) or is_bad_trial):
                raise
            if launchers.global_rank() == 0:
                with run.updating() as record:
                    record.failure = DIVERGED if isinstance(error, Diverged) else repr(error)


@contextmanager
def _polling(jobs: Sequence[StudyJob], report: Callable[[StudyJob], None]) -> Iterator[None]:
    """Report jobs as they end. A launcher returns only when all of them have."""
    waiting, returned = list(jobs), threading.Event()

    def poll() -> None:
        is_last = False
        while not is_last:
            is_last = returned.wait(_SECONDS_BETWEEN_POLLS)
            for job in [each for each in waiting if each.is_done]:
                waiting.remove(job)
                report(job)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        returned.set()
        thread.join()
