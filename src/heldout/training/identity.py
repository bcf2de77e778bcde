"""Describes a live fit for the run's record: its code, and a user's own Trainer's settings."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import lightning

from heldout.runs.code_hashes import hash_code, name_with_hash
from heldout.runs.identity import TRAINING_VERSION, only_monitors
from heldout.support.importing import class_path
from heldout.training.config.optimizer import SHARED_OPTIMIZER_KEYS
from heldout.training.datamodule import TextDataModule
from heldout.training.module import LanguageModule

_TRAINER_KEYS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "val_check_interval", "precision"),
    *("check_val_every_n_epoch", "accumulate_grad_batches", "gradient_clip_val"),
    *("gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
)


def code_files(trainer: Any, module: LanguageModule) -> dict[str, str]:
    """Return heldout's training version, and hashes of the other code that decides the result."""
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
    return hash_code([*map(type, objects), *given]) | {"heldout": str(TRAINING_VERSION)}


def callback_settings(trainer: Any) -> dict[str, Any]:
    """Return the `callbacks` section, before a checkpoint adds state to their attributes."""
    sections: dict[str, Any] = {}
    for each in callbacks_that_affect_training(trainer):
        name = type(each).__name__
        sections[name + f"-{len(sections)}" * (name in sections)] = _settings_of(each)
    return sections


def own_trainer_config(
    trainer: Any, module: LanguageModule, data: TextDataModule
) -> dict[str, Any]:
    """Return the config.yaml of a fit under a user's own Trainer, except its callbacks."""
    description = module.model.description()
    sections: dict[str, Any] = {
        "data": data.corpus.data_settings.model_dump(),
        "tokenizer": data.corpus.tokenizer_settings.model_dump(),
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


def callbacks_that_affect_training(trainer: Any) -> list[lightning.Callback]:
    return [each for each in trainer.callbacks if not only_monitors(class_path(type(each)))]


def _additions(name: str, given: Any, plain: Any) -> dict[str, Any]:
    """Return a section for the attributes that `given` has and the `plain` instance lacks."""
    ours = {*vars(plain), *plain.hparams, "_hparams", "_hparams_initial", "_hparams_name"}
    added = {k: v for k, v in (vars(given) | dict(given.hparams)).items() if k not in ours}
    if not (added := _as_settings(added)) and type(given) is type(plain):
        return {}
    return {name: {"_target_": class_path(type(given))} | added}


def _optimizer_and_scheduler(trainer: Any, module: LanguageModule) -> dict[str, Any]:
    given = {key: module.init_arguments[key] for key in ("optimizer", "scheduler")}
    if module.schedule is not None and "<unsaved" not in str(given).lower():
        return given
    # A subclass has built them itself, or their settings hold objects such as a lambda.
    [first, *_], configs = trainer.optimizers, trainer.lr_scheduler_configs
    shared = {key: getattr(module.optimizer_settings, key) for key in SHARED_OPTIMIZER_KEYS}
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
        key: value if is_plain(value) else name_with_hash(value)
        for key, value in values.items()
        if key not in ("seed", "params", "log", "log_dict")  # Lightning sets the last two
    }
