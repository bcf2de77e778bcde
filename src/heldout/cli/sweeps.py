"""Lets a Hydra sweep go on past a failed job, and says so at its end."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

from heldout.runs.folder import Run
from heldout.support.errors import HeldoutError, log, require

_failed_here: set[Path] = set()
_ended: list[Path] = []


def take_folder() -> Path | None:
    """That of the sweep that has just ended. Hydra hands nothing back to its caller."""
    return _ended.pop() if _ended else None


def run_job(job: Callable[[dict[str, Any]], float | None], config: dict[str, Any]) -> float | None:
    context, devices = HydraConfig.get(), config["trainer"]["devices"]
    folder = Path(context.runtime.output_dir)
    # Each rank that Lightning or torchrun starts would run the whole sweep over again.
    require(
        devices == 1
        or (isinstance(devices, list) and len(devices) == 1)
        or "Slurm" in context.launcher._target_,
        "--multirun cannot start several ranks for a job by itself. On a cluster, add "
        "hydra/launcher=submitit_slurm hydra.launcher.tasks_per_node=N.\nOtherwise loop in the "
        "shell: for s in 0 1 2; do heldout train trainer=ddp seed=$s out=runs/sweep/$s; done",
    )
    log.info("Job %s: %s", context.job.num, " ".join(context.overrides.task))
    try:
        return job(config | {"out": str(folder)})
    except Exception as error:  # some sweepers would stop at the first one
        expected = isinstance(error, HeldoutError)
        log.error("Job %s failed: %s", context.job.num, error if expected else repr(error))
        _failed_here.add(folder.resolve())
        return math.inf


class ReportFailures(Callback):
    def on_multirun_end(self, config: Any, **kwargs: Any) -> None:
        parent = Path(config.hydra.sweep.dir)
        jobs = [job for job in sorted(parent.glob("[!.]*")) if job.is_dir()]
        # Jobs that a launcher ran elsewhere show their failure only in their folders.
        unfinished = [] if config.trainer.get("fast_dev_run") else _unfinished(jobs)
        failed = [job for job in jobs if job.resolve() in _failed_here or job in unfinished]
        _failed_here.clear()
        if len(_unfinished(jobs)) < len(jobs):
            log.info("To rank the jobs: heldout compare %s", shlex.quote(str(parent)))
        if failed:
            names = ", ".join(job.name for job in failed)
            log.error("%d of %d jobs in %s failed: %s", len(failed), len(jobs), parent, names)
            raise SystemExit(1)
        _ended.append(parent)


def _unfinished(jobs: list[Path]) -> list[Path]:
    return [job for job in jobs if not Run(job).finished]
