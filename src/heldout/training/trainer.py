"""Builds Lightning's Trainer for this machine and launcher."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy

from heldout.models.devices import use_cuda
from heldout.models.precision import has_bfloat16
from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.training.budget.automatic import FAMILIES
from heldout.training.config import instantiate
from heldout.training.config.settings import Settings
from heldout.training.config.trainer import TrainerSettings
from heldout.training.distributed import launch, process_group

_PASSED_ON = (
    *("accumulate_grad_batches", "gradient_clip_val", "detect_anomaly", "profiler", "max_time"),
    *("limit_train_batches", "limit_val_batches", "check_val_every_n_epoch", "log_every_n_steps"),
    *("deterministic", "fast_dev_run"),
)


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    precision: Any
    layout: launch.Topology


def choose_hardware(settings: Settings) -> Hardware:
    trainer = settings.trainer
    accelerator = _accelerator(trainer.accelerator)
    gpus = torch.cuda.device_count() if accelerator == "cuda" else int(accelerator == "mps")
    layout = launch.plan_layout(trainer, gpus)
    return Hardware(accelerator, choose_precision(settings, accelerator, layout), layout)


def choose_precision(settings: Settings, accelerator: str, layout: launch.Topology) -> Any:
    if settings.trainer.precision != "auto":
        return settings.trainer.precision
    if accelerator == "cuda":
        return "bf16-mixed" if has_bfloat16("cuda") else "16-mixed"
    # Only a run that goes by the clock may depend on the kind of CPU, and nodes may differ in it.
    family = (
        settings.budget.minutes and layout.nodes == 1 and FAMILIES.get(settings.model["_target_"])
    )
    gains = family and family.gains_from_bfloat16 and has_bfloat16(accelerator)
    return "bf16-mixed" if gains else "32-true"


def _accelerator(asked: str) -> str:
    if asked == "cpu":
        return "cpu"
    if asked != "mps" and use_cuda(required=asked != "auto"):
        return "cuda"
    if asked in ("gpu", "mps") and torch.backends.mps.is_available():
        return "mps"
    require(
        asked == "auto",
        f"A GPU was asked for, and torch {torch.__version__} finds none. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or use trainer=cpu.",
    )
    return "cpu"


def check_names(trainer: TrainerSettings) -> None:
    known = inspect.signature(lightning.Trainer).parameters
    for key in trainer.others:
        require(key in known, schema.unknown_key(key, known, "trainer."))
    given = {key: value for key, value in trainer.others.items() if value is not None}
    schema.checked(lightning.Trainer, given, "trainer.")


def make_callbacks(settings: Settings) -> list[lightning.Callback]:
    """The user's own. One that is set to null is left out."""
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


def has_bar(callbacks: Sequence[lightning.Callback]) -> bool:
    return any(isinstance(each, ProgressBar) for each in callbacks)


def make_trainer(
    settings: Settings,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Any],
    folder: Path,
    checkpoint_io: Any,
) -> lightning.Trainer:
    chosen, layout = settings.trainer, hardware.layout
    check_names(chosen)
    accelerator, (epochs, steps) = hardware.accelerator, settings.limits()
    given = {key: getattr(chosen, key) for key in _PASSED_ON} | chosen.others
    given = {k: _built(v, f"trainer.{k}") for k, v in given.items() if v is not None}
    plugins = given.pop("plugins", [])
    plugins = [*(plugins if isinstance(plugins, list) else [plugins]), checkpoint_io]
    defaults = {
        "default_root_dir": folder,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_model_summary": False,
        **_validation(chosen),
    }
    fixed = {
        "accelerator": accelerator,
        "devices": chosen.devices if isinstance(chosen.devices, list) else layout.ranks_per_node,
        "num_nodes": layout.nodes,
        "strategy": _strategy(chosen, layout),
        "plugins": [*plugins, process_group.environment(layout)],
        "precision": hardware.precision,
        "max_epochs": epochs or -1,
        "max_steps": steps or -1,
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "enable_progress_bar": has_bar(callbacks),
        "use_distributed_sampler": False,
    }
    try:
        return lightning.Trainer(**(defaults | given | fixed))
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise HeldoutError(f"Lightning's Trainer refuses these settings: {error}") from None


def _validation(chosen: TrainerSettings) -> dict[str, Any]:
    if chosen.val_check_interval is None:
        return {}
    # `ValidationSchedule` picks among all the batches.
    return {"val_check_interval": 1, "check_val_every_n_epoch": None}


def _strategy(chosen: TrainerSettings, layout: launch.Topology) -> Any:
    if isinstance(chosen.strategy, dict):
        return instantiate.build(chosen.strategy, "trainer.strategy", DDPStrategy)
    if layout.ranks == 1:
        return "auto"
    return "ddp" if chosen.strategy == "auto" else chosen.strategy


def _built(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_built(item, name) for item in value]
    is_object = isinstance(value, Mapping) and "_target_" in value
    return instantiate.build(value, name, object) if is_object else value
