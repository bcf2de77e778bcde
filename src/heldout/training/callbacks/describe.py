"""TEMPORARY: use training/identity.py."""

import dataclasses
import inspect
import platform
from collections.abc import Mapping
from functools import partial
from typing import Any

import lightning
import torch

from heldout.runs import code_hashes, record
from heldout.support.importing import class_path
from heldout.training import initialization
from heldout.training.config.optimizer import SHARED_OPTIMIZER_KEYS
from heldout.training.datamodule import TextDataModule
from heldout.training.module import LanguageModule
from heldout.training.optim import schedules

_TRAINER_KEYS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "val_check_interval", "precision"),
    *("check_val_every_n_epoch", "accumulate_grad_batches", "gradient_clip_val"),
    *("gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
)


def training_summary(trainer: Any, module: LanguageModule) -> dict[str, Any]:
    """Return the size, hardware and length of this fit, for `training` in meta.json."""
    device, length = trainer.strategy.root_device, schedules.fit_length(trainer)
    return {
        "parameters": sum(p.numel() for p in module.network.parameters()),
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{device.type} ({platform.machine()})",
        "precision": str(trainer.precision),
        "ranks": trainer.world_size,
        "steps": length.steps,
        "steps_per_epoch": length.steps_per_epoch,
        "batch_size": trainer.datamodule.batch_size,
    }


def training_code(trainer: Any, module: LanguageModule) -> list[object]:
    """Return the classes and functions that decide what is learned."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    objects = [*module.modules(), trainer.datamodule, *trainer.optimizers, *schedulers]
    objects += [*callbacks_that_affect_training(trainer), trainer.precision_plugin]
    # They may hold more code: a method replaced on an object, a function, or further schedulers.
    held = [value for each in objects for value in vars(each).values()]
    held += [item for value in held if type(value) in (list, tuple) for item in value]
    held += [item for value in held if type(value) is dict for item in value.values()]
    given = [
        each if inspect.isroutine(each) or isinstance(each, partial) else type(each)
        for each in held
    ]
    return [*map(type, objects), *given, initialization]


def callbacks_that_affect_training(trainer: Any) -> list[lightning.Callback]:
    return [each for each in trainer.callbacks if not record.only_monitors(class_path(type(each)))]


def callback_settings(trainer: Any) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for each in callbacks_that_affect_training(trainer):
        name = type(each).__name__
        sections[name + f"-{len(sections)}" * (name in sections)] = _settings_of(each)
    return sections


def config(trainer: Any, module: LanguageModule, data: TextDataModule) -> dict[str, Any]:
    """Return the config.yaml of a fit under a user's own Trainer."""
    description = module.model.description()
    sections: dict[str, Any] = {
        "data": dataclasses.asdict(data.corpus.data_settings),
        "tokenizer": dataclasses.asdict(data.corpus.tokenizer_settings),
        "model": {"_target_": description["class"], **description["arguments"]}
        | {"head": description["head"]},
        **_optimizer_and_scheduler(trainer, module),
        "trainer": {key: getattr(trainer, key, None) for key in _TRAINER_KEYS},
        "validation": {key: module.init_arguments[key] for key in ("window", "stride")}
        | {"max_tokens": data.max_validation_tokens},
        "batch_size": data.batch_size,
        "lr_scale": module.init_arguments["lr_scale"],
        "seed": module.seed,
    }
    sections |= _additions("module", module, LanguageModule(module.network, module.tokenizer))
    sections |= _additions("datamodule", data, TextDataModule(data.corpus))
    if frozen := [name for name, p in module.network.named_parameters() if not p.requires_grad]:
        sections["frozen"] = frozen
    return sections


def _additions(name: str, given: Any, plain: Any) -> dict[str, Any]:
    """Return a section for the attributes that `given` has and the `plain` instance lacks."""
    ours = {*vars(plain), *plain.hparams, "_hparams", "_hparams_initial", "_hparams_name"}
    added = {k: v for k, v in (vars(given) | dict(given.hparams)).items() if k not in ours}
    if not (added := _as_settings(added)) and type(given) is type(plain):
        return {}
    return {name: {"_target_": class_path(type(given))} | added}


def _optimizer_and_scheduler(trainer: Any, module: LanguageModule) -> dict[str, Any]:
    settings, given = (
        dataclasses.asdict(module.optimizer_settings),
        module.init_arguments["optimizer"],
    )
    shared = {key: settings[key] for key in SHARED_OPTIMIZER_KEYS}
    if not module.uses_user_optimizer:
        optimizer = shared | given if "_target_" in given else settings
        return {"optimizer": optimizer, "scheduler": module.init_arguments["scheduler"]}
    [first, *_], configs = trainer.optimizers, trainer.lr_scheduler_configs
    groups = [_as_settings(group) for group in first.param_groups]
    optimizer = {"_target_": class_path(type(first))} | shared
    optimizer |= groups[0] if len(groups) == 1 else {"groups": dict(enumerate(groups))}
    scheduler: dict[str, Any] = {"_target_": None}
    if configs:
        scheduler = _settings_of(configs[0].scheduler) | {"interval": configs[0].interval}
    return {"optimizer": optimizer, "scheduler": scheduler}


def _settings_of(instance: object) -> dict[str, Any]:
    """Describe an object by its attributes, since its constructor's arguments are not kept."""
    return {"_target_": class_path(type(instance))} | _as_settings(vars(instance))


def _as_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        if type(value) in (dict, list, tuple):
            return all(map(is_plain, value.items() if type(value) is dict else value))
        return value is None or type(value) in (bool, int, float, str)

    return {
        key: value if is_plain(value) else code_hashes.name_with_hash(value)
        for key, value in values.items()
        if key not in ("seed", "params", "log", "log_dict")  # Lightning sets the last two
    }
