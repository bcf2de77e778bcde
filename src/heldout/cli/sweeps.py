"""Runs the jobs of a Hydra sweep: finds each one's folder, and goes on past a job that fails."""

import math
import shlex
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

from heldout.config import AUTO, Values
from heldout.job import Job
from heldout.runs.folder import Run
from heldout.runs.identity import affects_training
from heldout.runs.study_folder import StudyFolder
from heldout.support import files
from heldout.support.errors import HeldoutError, log, require
from heldout.support.schema import flatten
from heldout.training.environment import launchers
from heldout.training.jobs import train

# A launcher may run jobs in other processes, so each leaves its status in this folder of the sweep.
_STATUS_FOLDER = ".heldout-jobs"


class SweepFinished(BaseException):
    """Carries the sweep's folder out of Hydra, which returns nothing to its caller."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder


def require_launchable(config: dict[str, Any], context: Any) -> None:
    """Each rank that Lightning or torchrun starts would run the whole sweep over again."""
    devices = flatten(config).get("trainer.devices", 1)
    is_single = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    require(
        is_single or "Slurm" in context.launcher._target_,
        "A sweep, a study or `try` cannot start several ranks by itself. Use one device. For a "
        "sweep or a study on a cluster, add hydra/launcher=submitit_slurm "
        "hydra.launcher.tasks_per_node=N.\nOr loop in the shell: "
        "for s in 0 1 2; do heldout train trainer=ddp seed=$s out=runs/sweep/$s; done",
    )


def run_job(
    run: Callable[[dict[str, Any]], float | None],
    resolve: Callable[[dict[str, Any]], Job],
    config: dict[str, Any],
) -> float | None:
    """Run one job of a sweep, and return its validation loss, or infinity if it fails."""
    context = HydraConfig.get()
    require_launchable(config, context)
    log.info("Job %s: %s", context.job.num, " ".join(context.overrides.task))
    numbered = Path(context.runtime.output_dir)
    _write_status(context, "unfinished")
    try:
        folder = numbered
        if config["resume"]:
            as_new = resolve(config | {"out": None, "resume": False})
            folder = _folder_to_resume(numbered, as_new, context.overrides.task)
        loss = run(config | {"out": str(folder)})
    except Exception as error:  # some sweepers would stop at the first one
        expected = isinstance(error, HeldoutError)
        log.error("Job %s failed: %s", context.job.num, error if expected else repr(error))
        return math.inf
    _write_status(context, "finished")
    if folder != numbered:
        with suppress(OSError):  # Hydra made this folder, and it goes only if it is empty
            numbered.rmdir()
    return loss


def _write_status(context: Any, status: str) -> None:
    if launchers.global_rank() == 0:
        files.write(Path(context.sweep.dir, _STATUS_FOLDER, str(context.job.num)), status)


def _folder_to_resume(numbered: Path, job: Job, overrides: list[str]) -> Path:
    """Find a job's run by its settings, since its number changes when the sweep's values do."""
    wanted = train.with_corpus(job)[0].config.values() | dict.fromkeys(job.earlier.auto, AUTO)
    if not any(each.lstrip("+").startswith("compile=") for each in overrides):
        del wanted["compile"]  # it counts only where the sweep names it
    runs = [run for run in Run.all_in(numbered.parent) if run.has_config and not run.is_evaluation]
    for run in sorted(runs, key=lambda run: run.folder != numbered):
        differing = _differing_keys(wanted, run) - {"out", "resume"}
        # Jobs that differ only in a key such as `compile` still have a folder each.
        if not (any(map(affects_training, differing)) if run.folder == numbered else differing):
            return run.folder
    if not Run(numbered).has_config:
        return numbered
    digest = files.sha256(" ".join(sorted(overrides)).encode())  # jobs may run at the same time
    return numbered.with_name(f"{numbered.name}-{digest[:6]}")


def _differing_keys(wanted: Values, run: Run) -> set[str]:
    """Compare a job's settings with those that a run was asked for, before they were planned."""
    record = run.record
    saved = flatten(run.config()) | dict.fromkeys(record.auto, AUTO)
    for key in record.chosen.keys() - record.auto:  # a text that was too short lowered these
        if isinstance(wanted.get(key), int) and wanted[key] > saved.get(key, math.inf):
            saved[key] = wanted[key]
    left_open = {key for key in wanted.keys() - saved.keys() if wanted[key] == AUTO}
    return {key for key in wanted.keys() - left_open if wanted[key] != saved.get(key)}


class ReportFailures(Callback):
    """Names the jobs that failed at the end of a sweep, and then makes it exit with 1."""

    def on_multirun_start(self, config: Any, **kwargs: Any) -> None:
        if Run(folder := config.hydra.sweep.dir).exists or StudyFolder(folder).exists:
            log.error("%s holds a run or a study. Give the sweep a folder of its own.", folder)
            raise SystemExit(2)  # Hydra would only warn of an ordinary error
        shutil.rmtree(Path(folder, _STATUS_FOLDER), ignore_errors=True)

    def on_multirun_end(self, config: Any, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        jobs = sorted(folder.glob(f"{_STATUS_FOLDER}/[0-9]*"), key=lambda job: int(job.name))
        failed = [job.name for job in jobs if job.read_text() != "finished"]
        if any(run.finished for run in Run.all_in(folder)):
            log.info("To rank the jobs: heldout compare %s", shlex.quote(str(folder)))
        if failed:
            count = f"{len(failed)} of {len(jobs)} jobs"
            log.error("%s in %s failed: %s", count, folder, ", ".join(failed))
            raise SystemExit(1)
        raise SweepFinished(folder)
