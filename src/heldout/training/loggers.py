"""Opens a job's loggers. Each job has its own log, which it continues when it resumes."""

import csv
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.callbacks import DeviceStatsMonitor, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from heldout.runs.folder import Run
from heldout.support.errors import log
from heldout.support.importing import class_of, instantiate, require_known_keys

_CSV = {"_target_": "lightning.pytorch.loggers.CSVLogger", "save_dir": None}
_CSV |= {"name": "csv", "version": ""}


def check_loggers(sections: Mapping[str, Any] | None) -> None:
    for name, section in (sections or {}).items():
        target = class_of(section, f"logger.{name}", Logger)
        require_known_keys(target, section, f"logger.{name}")


@contextmanager
def open_loggers(
    sections: Mapping[str, Any] | None,
    run: Run | None,
    config: dict[str, Any],
    callbacks: Sequence[lightning.Callback],
    step: int,
) -> Iterator[list[Logger]]:
    """Open the loggers for a fit that starts at `step`. Without a `run`, nothing is written."""
    sections = sections or {}
    needs_one = any(isinstance(c, LearningRateMonitor | DeviceStatsMonitor) for c in callbacks)
    if needs_one and not sections:
        log.info("A callback needs a logger, so this run uses logger=csv.")
        sections = {"csv": _CSV}
    if run is None:  # the other ranks need one too, or such a callback refuses to start
        yield [CSVLogger("")] if sections else []
        return
    with ExitStack() as stack:
        yield [
            _open(section, f"logger.{name}", run, step, config, stack)
            for name, section in sections.items()
        ]


def _open(
    section: Mapping[str, Any],
    name: str,
    run: Run,
    step: int,
    config: dict[str, Any],
    stack: ExitStack,
) -> Logger:
    target, keys = class_of(section, name, Logger), dict(section)
    if keys.get("save_dir", "") is None:
        keys["save_dir"] = str(run.folder)
    elif keys.get("version") == "":  # other runs may log to that folder too
        keys["version"] = run.record.id
    if issubclass(target, TensorBoardLogger) and step:
        keys.setdefault("purge_step", step + 1)  # drops events logged after the checkpoint
    if issubclass(target, WandbLogger) and not (keys.get("id") or keys.get("version")):
        keys |= {"id": run.record.id, "name": keys.get("name") or str(run.folder)}
    logger = instantiate(keys, name, Logger)  # type: ignore[type-abstract]
    if isinstance(logger, WandbLogger):
        import wandb

        if wandb.run is None:  # else the logger joins the user's live run, which is theirs to end
            stack.callback(lambda: wandb.finish(int(sys.exception() is not None)))
    if isinstance(logger, CSVLogger):
        _restore_csv_rows(logger, step)
    logger.log_hyperparams(config)
    return logger


def _restore_csv_rows(logger: CSVLogger, last_step: int) -> None:
    """Log the rows up to `last_step` again, because CSVLogger deletes the file that it finds."""
    path = Path(logger.log_dir, "metrics.csv")
    if not path.exists():
        return
    with path.open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row.get("step")]
    for name in ("metrics.csv", "hparams.yaml"):
        path.with_name(name).unlink(missing_ok=True)
    for row in rows:
        if last_step and (step := int(float(row.pop("step")))) <= last_step:
            logger.log_metrics({key: float(value) for key, value in row.items() if value}, step)
    logger.save()
