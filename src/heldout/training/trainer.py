"""Builds Lightning's Trainer for this machine and launcher."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lightning
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy

from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.training.config import instantiate
from heldout.training.config.settings import Settings
from heldout.training.config.trainer import TrainerSettings
from heldout.training.distributed.launch import Topology
from heldout.training.distributed.process_group import cluster_environment
from heldout.training.hardware import Hardware

_PASSED_ON = (
    *("accumulate_grad_batches", "gradient_clip_val", "detect_anomaly", "profiler", "max_time"),
    *("limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "log_every_n_steps"),
    *("deterministic", "fast_dev_run"),
)


def require_known_arguments(trainer: TrainerSettings) -> None:
    known = inspect.signature(lightning.Trainer).parameters
    for key in trainer.others:
        require(key in known, schema.unknown_key(key, known, "trainer."))
    given = {key: value for key, value in trainer.others.items() if value is not None}
    schema.checked(lightning.Trainer, given, "trainer.")


def make_user_callbacks(settings: Settings) -> list[lightning.Callback]:
    """Build the callbacks in the `callbacks` section, except those that are set to null."""
    callbacks = [
        instantiate.build(section, f"callbacks.{name}", lightning.Callback)
        for name, section in (settings.callbacks or {}).items()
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


def has_progress_bar(callbacks: Sequence[lightning.Callback]) -> bool:
    return any(isinstance(each, ProgressBar) for each in callbacks)


def make_trainer(
    settings: Settings,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Any],
    folder: Path,
    checkpoint_io: Any,
) -> lightning.Trainer:
    section, topology = settings.trainer, hardware.topology
    require_known_arguments(section)
    length = settings.length
    given = {key: getattr(section, key) for key in _PASSED_ON} | section.others
    given = {k: _instantiated(v, f"trainer.{k}") for k, v in given.items() if v is not None}
    plugins = given.pop("plugins", [])
    plugins = [*(plugins if isinstance(plugins, list) else [plugins]), checkpoint_io]
    defaults = {
        "default_root_dir": folder,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_model_summary": False,
        **_validation_arguments(section),
    }
    fixed = {
        "accelerator": hardware.accelerator,
        "devices": section.devices
        if isinstance(section.devices, list)
        else topology.ranks_per_node,
        "num_nodes": topology.nodes,
        "strategy": _strategy(section, topology),
        "plugins": [*plugins, cluster_environment(topology)],
        "precision": hardware.precision,
        "max_epochs": length.epochs or -1,
        "max_steps": length.steps or -1,
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "enable_progress_bar": has_progress_bar(callbacks),
        "use_distributed_sampler": False,
    }
    try:
        return lightning.Trainer(**(defaults | given | fixed))
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise HeldoutError(f"Lightning's Trainer refuses these settings: {error}") from None


def _validation_arguments(section: TrainerSettings) -> dict[str, Any]:
    if section.val_check_interval is None:
        return {}
    # Lightning may then validate after any batch, and `ValidationSchedule` picks which.
    return {"val_check_interval": 1, "check_val_every_n_epoch": None}


def _strategy(section: TrainerSettings, topology: Topology) -> Any:
    if isinstance(section.strategy, dict):
        return instantiate.build(section.strategy, "trainer.strategy", DDPStrategy)
    if topology.world_size == 1:
        return "auto"
    return "ddp" if section.strategy == "auto" else section.strategy


def _instantiated(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_instantiated(item, name) for item in value]
    is_object = isinstance(value, Mapping) and "_target_" in value
    return instantiate.build(value, name, object) if is_object else value
