"""Describes a live Trainer: its facts, its code, and its settings in the terms of config.yaml."""

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

import lightning
import torch

from heldout.models.neural import class_path
from heldout.runs import record
from heldout.training import carry, loss, muon, optim, schedules
from heldout.training.batches import Order
from heldout.training.config import SHARED_OPTIMIZER_KEYS
from heldout.training.datamodule import TextDataModule
from heldout.training.module import LanguageModule

_TRAINER_KEYS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "val_check_interval", "precision"),
    *("check_val_every_n_epoch", "accumulate_grad_batches", "gradient_clip_val"),
    *("gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
)


def steps_per_epoch(trainer: lightning.Trainer) -> int:
    trainer.fit_loop.setup_data()
    return max(1, -(-int(trainer.num_training_batches) // trainer.accumulate_grad_batches))


def facts(trainer: Any, module: LanguageModule) -> dict[str, Any]:
    device = trainer.strategy.root_device
    return {
        "parameters": sum(p.numel() for p in module.network.parameters()),
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "precision": str(trainer.precision),
        "ranks": trainer.world_size,
        "steps": schedules.total_steps_of(trainer),
        "steps_per_epoch": steps_per_epoch(trainer),
        "batch_size": trainer.datamodule.batch_size,
    }


def deciding_code(trainer: Any, module: LanguageModule) -> list[object]:
    """The classes and functions that decide what is learned."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    objects = [*module.modules(), trainer.datamodule, *trainer.optimizers, *schedulers]
    objects += [*acting_callbacks(trainer), trainer.precision_plugin]
    # A method that was replaced on an object, or a function that was given to one.
    held = [value for each in objects for value in vars(each).values()]
    held += [item for value in held if type(value) in (list, tuple) for item in value]
    functions = [each for each in held if callable(each) and not isinstance(each, torch.nn.Module)]
    return [*map(type, objects), *functions, Order, carry.Carry, loss, muon, optim, schedules]


def acting_callbacks(trainer: Any) -> list[lightning.Callback]:
    """All but those that only watch."""
    return [each for each in trainer.callbacks if not record.only_watches(class_path(type(each)))]


def callback_settings(trainer: Any) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for each in acting_callbacks(trainer):
        name = type(each).__name__
        sections[name + f"-{len(sections)}" * (name in sections)] = _settings_of(each)
    return sections


def config(trainer: Any, module: LanguageModule, data: TextDataModule) -> dict[str, Any]:
    description = module.model.description()
    sections = {
        "data": dataclasses.asdict(data.corpus.data_settings),
        "tokenizer": dataclasses.asdict(data.corpus.tokenizer_settings),
        "model": {"_target_": description["class"], **description["arguments"]}
        | {"head": description["head"]},
        **_rates(trainer, module),
        "trainer": {key: getattr(trainer, key) for key in _TRAINER_KEYS},
        "validation": {key: module.hparams[key] for key in ("window", "stride")}
        | {"max_tokens": data.max_validation_tokens},
        "batch_size": data.batch_size,
        "seed": module.seed,
    }
    for name, each, base in [
        ("module", module, LanguageModule),
        ("datamodule", data, TextDataModule),
    ]:
        if type(each) is not base:
            own = _settings_of(each) | _simple(each.hparams)  # type: ignore[attr-defined]
            sections[name] = {k: v for k, v in own.items() if k not in _NO_SETTINGS}
    return sections


# What our own classes keep that differs between seeds, or as training goes on.
_NO_SETTINGS = ("seed", "steps_done", "earlier_steps", "optimizer", "scheduler", "validation")


def _rates(trainer: Any, module: LanguageModule) -> dict[str, Any]:
    settings, given = dataclasses.asdict(module.settings), module.hparams["optimizer"]
    shared = {key: settings[key] for key in SHARED_OPTIMIZER_KEYS}
    if module.follows_its_settings:
        optimizer = shared | given if "_target_" in given else settings
        return {"optimizer": optimizer, "scheduler": module.hparams["scheduler"]}
    [first, *_], configs = trainer.optimizers, trainer.lr_scheduler_configs
    groups = [_simple(group) for group in first.param_groups]
    optimizer = {"_target_": class_path(type(first))} | shared
    optimizer |= groups[0] if len(groups) == 1 else {"groups": dict(enumerate(groups))}
    scheduler: dict[str, Any] = {"_target_": None}
    if configs:
        scheduler = _settings_of(configs[0].scheduler) | {"interval": configs[0].interval}
    return {"optimizer": optimizer, "scheduler": scheduler}


def _settings_of(instance: object) -> dict[str, Any]:
    """Its constructor's arguments are gone, so its plain attributes stand for them."""
    attributes = vars(instance).items()
    if isinstance(instance, lightning.LightningModule | lightning.LightningDataModule):
        attributes = {k: v for k, v in attributes if not k.startswith("_")}.items()
    return {"_target_": class_path(type(instance))} | _simple(dict(attributes))


def _simple(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_simple(value: Any) -> bool:
        if isinstance(value, dict):
            return all(map(is_simple, value.items()))
        if isinstance(value, list | tuple):
            return all(map(is_simple, value))
        return value is None or type(value) in (bool, int, float, str)

    return {key: value for key, value in values.items() if is_simple(value)}
