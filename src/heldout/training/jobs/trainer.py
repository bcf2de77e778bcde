"""Builds Lightning's Trainer for a job, with the user's callbacks and loggers."""

import csv
import inspect
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.plugins import environments
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    ProgressBar,
)
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy

from heldout.config import Config, TrainerSettings
from heldout.plan import Plan, limits
from heldout.runs.folder import Run
from heldout.support import schema
from heldout.support.errors import HeldoutError, log, require
from heldout.support.importing import class_of, instantiate, require_known_keys
from heldout.training.environment.hardware import Hardware
from heldout.training.environment.launchers import Topology, slurm_rendezvous


def require_known_arguments(section: TrainerSettings) -> None:
    known = inspect.signature(lightning.Trainer).parameters
    for key, value in section.others.items():
        require(key in known, schema.unknown_key(key, known, "trainer."))
        if value is not None:
            schema.check(value, known[key].annotation, f"trainer.{key}")


def make_user_callbacks(config: Config) -> list[lightning.Callback]:
    """Build the callbacks in the `callbacks` section, except those that are set to null."""
    callbacks = [
        instantiate(section, f"callbacks.{name}", lightning.Callback)
        for name, section in (config.callbacks or {}).items()
        if section is not None
    ]
    for each in callbacks:
        require(
            not (isinstance(each, ModelCheckpoint) and each.save_last and each.save_weights_only)
            or getattr(each, "dirpath", None),
            "With save_last and save_weights_only, ModelCheckpoint would replace the last.ckpt "
            "from which this run resumes. Give it a dirpath of its own.",
        )
    return callbacks


def make_trainer(
    plan: Plan,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Any] = (),
    plugins: Sequence[Any] = (),
) -> lightning.Trainer:
    config, section, topology = plan.config, plan.config.trainer, hardware.topology
    require_known_arguments(section)
    epochs, steps = limits(config)
    if plan.ends and "_target_" in config.scheduler:  # it cannot follow an end that moves
        steps = min(filter(None, [steps, plan.ends[0][1]]))
    defaults: dict[str, Any] = {
        "default_root_dir": Path(config.out or "").expanduser(),
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "check_val_every_n_epoch": 1 if section.val_check_interval is None else None,
    }
    given = {
        key: _instantiated(value, f"trainer.{key}")
        for key, value in section
        if value is not None and key != "strategy"
    }
    own_plugins = given.get("plugins", [])
    own_plugins = own_plugins if isinstance(own_plugins, list) else [own_plugins]
    fixed = {
        "accelerator": hardware.accelerator,
        "devices": section.devices
        if isinstance(section.devices, list)
        else topology.ranks_per_node,
        "num_nodes": topology.nodes,
        "strategy": _strategy(section, topology),
        "plugins": [*own_plugins, *plugins, _cluster_environment(topology)],
        "precision": hardware.precision(plan),
        "max_epochs": epochs or -1,
        "max_steps": steps or -1,
        # With 1, Lightning may validate after any batch, and `ValidationSchedule` picks which.
        "val_check_interval": None if section.val_check_interval is None else 1,
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
        "use_distributed_sampler": False,
    }
    try:
        return lightning.Trainer(**(defaults | given | fixed))
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise HeldoutError(f"Lightning's Trainer refuses these settings: {error}") from None


def _strategy(section: TrainerSettings, topology: Topology) -> Any:
    if isinstance(section.strategy, dict):
        return instantiate(section.strategy, "trainer.strategy", DDPStrategy)
    if topology.world_size == 1:
        return "auto"
    return "ddp" if section.strategy == "auto" else section.strategy


def _cluster_environment(topology: Topology) -> Any:
    """Never return Lightning's SLURMEnvironment. It reads the ranks of the whole allocation, not
    of the job step, and on a signal it saves in the middle of an optimizer step."""
    if topology.world_size > 1 and topology.launcher == "torchrun":
        return environments.TorchElasticEnvironment()
    if topology.world_size > 1 and topology.launcher == "slurm":
        os.environ.update(slurm_rendezvous())
    return environments.LightningEnvironment()


def _instantiated(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_instantiated(item, name) for item in value]
    is_object = isinstance(value, Mapping) and "_target_" in value
    return instantiate(value, name, object) if is_object else value


# Loggers. Each job has its own log, which it continues when it resumes.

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
            _open_logger(section, f"logger.{name}", run, step, config, stack)
            for name, section in sections.items()
        ]


def _open_logger(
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
