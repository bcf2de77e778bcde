"""Runs the jobs of a Hydra sweep: finds each one's folder, and goes on past a job that fails."""

import math
import shlex
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

from heldout.cli.overrides import PATH_KEYS, chosen_groups, typed_keys
from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.runs.folder import Run
from heldout.runs.record import affects_training, flatten, requested_config, upgraded
from heldout.support import files
from heldout.support.errors import HeldoutError, log, require
from heldout.training.config.saved import has_option
from heldout.training.config.settings import model_kind
from heldout.training.distributed import launch

# A launcher may run jobs in other processes, so each leaves its status in this folder of the sweep.
_STATUS_FOLDER = ".jobs"
_OWN_KEYS = ("out", "resume")  # these differ between a job and the run that it resumes


class SweepFinished(BaseException):
    """Carries the sweep's folder out of Hydra, which returns nothing to its caller."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder


def can_launch(devices: Any, launcher: str) -> bool:
    """Tell whether a job of a sweep can have these devices, given the launcher's class path.

    Each rank that Lightning or torchrun starts would run the whole sweep over again.
    """
    return devices == 1 or (isinstance(devices, list) and len(devices) == 1) or "Slurm" in launcher


def run_job(job: Callable[[dict[str, Any]], float | None], config: dict[str, Any]) -> float | None:
    """Run one job of a sweep, and return its validation loss, or infinity if it fails."""
    context = HydraConfig.get()
    require(
        can_launch(config["trainer"]["devices"], context.launcher._target_),
        "--multirun cannot start several ranks for a job by itself. On a cluster, add "
        "hydra/launcher=submitit_slurm hydra.launcher.tasks_per_node=N.\nOtherwise loop in the "
        "shell: for s in 0 1 2; do heldout train trainer=ddp seed=$s out=runs/sweep/$s; done",
    )
    log.info("Job %s: %s", context.job.num, " ".join(context.overrides.task))
    numbered = Path(context.runtime.output_dir)
    _write_status(context, "unfinished")
    try:
        folder = _folder_to_resume(numbered, config, context) if config["resume"] else numbered
        loss = job(config | {"out": str(folder)})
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
    if launch.global_rank() == 0:
        files.write(Path(context.sweep.dir, _STATUS_FOLDER, str(context.job.num)), status)


def _folder_to_resume(numbered: Path, config: Mapping[str, Any], context: Any) -> Path:
    """Find a job's run by its settings, since its number changes when the sweep's values do."""
    runs = [run for run in Run.all_in(numbered.parent) if run.has_config and not run.is_evaluation]
    saved = {run: flatten(upgraded(requested_config(run))) for run in runs}
    groups, typed, wanted = chosen_groups(context), typed_keys(context), flatten(config)

    def agrees(run: Run, key: str) -> bool:
        if key in groups:
            return key in ("trainer", "logger") or has_option(run, key, groups[key], config)
        keys = [key, *(each for each in wanted if each.startswith(f"{key}."))]
        # Jobs that differ only in a key such as `compile` still have a folder each.
        matters = affects_training if run.folder == numbered else lambda k: k not in _OWN_KEYS
        return all(
            _comparable(each, saved[run].get(each)) == _comparable(each, wanted.get(each))
            for each in filter(matters, keys)
        )

    def was_swept(key: str) -> bool:
        values = (run.meta().get("choices", {}).get(key, saved[run].get(key)) for run in runs)
        return len(set(map(repr, values))) > 1

    def differing_saved_overrides(run: Run) -> list[str]:
        keys = filter(affects_training, run.meta().get("kept", []))
        return [key for key in keys if not agrees(run, key)]

    def is_this_job(run: Run) -> bool:
        # As in any resumed run, a setting that is not typed again keeps its saved value. One that
        # the sweep varied has no single saved value, and so has to agree too.
        return (
            all(agrees(run, key) for key in typed)
            and not any(map(was_swept, differing_saved_overrides(run)))
            and not _may_change_automatic_choices(run, set(typed) - groups.keys())
        )

    own_first = sorted(runs, key=lambda run: run.folder != numbered)
    if found := next(filter(is_this_job, own_first), None):
        if kept := differing_saved_overrides(found):
            log.warning(
                "%s keeps its own %s, which this command leaves out. New jobs of this sweep take "
                "the default instead, unless you repeat that override.",
                *(found.folder, ", ".join(kept)),
            )
        return found.folder
    if not Run(numbered).has_config:
        return numbered
    overrides = " ".join(sorted(context.overrides.task))  # jobs that run at once get other names
    return numbered.with_name(f"{numbered.name}-{files.sha256(overrides.encode())[:6]}")


def _may_change_automatic_choices(run: Run, typed: set[str]) -> bool:
    """Tell whether a key is newly typed. Even at its saved value, it then limits what is chosen."""
    meta, kind = run.meta(), model_kind(run.config()["model"])
    chose_nothing = kind == "ngram" or (kind == "neural" and meta.get("chosen") == {})
    new_keys = typed - {"seed", *meta.get("kept", typed)}
    return not chose_nothing and any(map(affects_training, new_keys))


def _comparable(key: str, value: Any) -> Any:
    """Make a path absolute, as it is in a saved run."""
    if key in PATH_KEYS and isinstance(value, str):
        return Path(value.removeprefix(PRETRAINED_PREFIX)).expanduser().absolute()
    return value


class ReportFailures(Callback):
    """Names the jobs that failed at the end of a sweep, and then makes it exit with 1."""

    def on_multirun_start(self, config: Any, **kwargs: Any) -> None:
        shutil.rmtree(Path(config.hydra.sweep.dir, _STATUS_FOLDER), ignore_errors=True)

    def on_multirun_end(self, config: Any, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        jobs = sorted(folder.glob(f"{_STATUS_FOLDER}/[0-9]*"), key=lambda job: int(job.name))
        failed = [job.name for job in jobs if job.read_text() != "finished"]
        if any(run.finished for run in Run.all_in(folder)):
            log.info("To rank the jobs: heldout compare %s", shlex.quote(str(folder)))
        if failed:
            log.error(
                "%d of %d jobs in %s failed: %s", len(failed), len(jobs), folder, ", ".join(failed)
            )
            raise SystemExit(1)
        raise SweepFinished(folder)
