"""The callbacks that record each validation, the best weights, and how a run was trained."""

import copy
import inspect
import platform
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import safetensors.torch
import torch

from heldout.models.neural import NeuralModel
from heldout.nets.base import copy_module
from heldout.own_optimizer import SHARED_KEYS
from heldout.runs import leakage, writing
from heldout.runs.code_hashes import hash_code, name_with_hash
from heldout.runs.folder import SCORES_SO_FAR, Run
from heldout.runs.identity import (
    changes,
    invalidates_validation,
    only_monitors,
    training_fingerprint,
)
from heldout.runs.record import Cost, Resume, Training
from heldout.runs.saved_code import write_code
from heldout.scoring.model import LogProbs
from heldout.support.errors import log, require
from heldout.support.files import sha256
from heldout.support.importing import class_path
from heldout.training import lightning_internals as internals
from heldout.training.datamodule import TextDataModule
from heldout.training.environment.ranks import stopping_together
from heldout.training.module import LanguageModule
from heldout.training.optimizers import UNSAVED
from heldout.training.records import cost
from heldout.training.records.code_version import heldouts_code
from heldout.training.records.input_hashes import require_same_start
from heldout.training.schedules import fit_length
from heldout.training.validation import HeldOutResult


class RunRecorder(lightning.Callback):
    """Keeps the validation history and the best weights, and writes them to the run folder.

    Every rank keeps them, and only the rank that has a `run` writes.
    """

    state_key = "RunWriter"  # shared with that subclass, so their checkpoints are compatible

    def __init__(self, run: Run | None, config: Mapping[str, Any]) -> None:
        self.run, self.config = run, config
        self.training = Training()
        self._flops_per_token: float | None = None
        self.load_state_dict({"history": [], "best_weights": {}})

    def state_dict(self) -> dict[str, Any]:
        return self._lineage | {"history": self.history, "best_weights": self._best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._lineage = dict(state_dict)  # see `_record_training`
        self.history: list[dict[str, Any]] = list(self._lineage.pop("history"))
        self._best_weights = self._lineage.pop("best_weights")
        # Kept so that the final result needs no second pass over the validation text.
        self.best_log_probs: LogProbs | None = None
        self._validated_weights: dict[str, torch.Tensor] = {}

    @property
    def best(self) -> dict[str, Any]:
        return min(self.history, key=lambda row: row["val_loss"])

    def best_model(self, module: LanguageModule, trainer: lightning.Trainer) -> NeuralModel:
        """Return a copy of the model with the best weights. The module keeps its last ones."""
        model = copy.copy(module.model)
        model.network = copy_module(model.network).to(trainer.strategy.root_device).eval()
        model.network.load_weights(self._best_weights)
        return model

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._record_training(trainer, pl_module)
        if self.run is not None:
            text = trainer.datamodule.corpus.train
            self._flops_per_token = cost.flops_per_token(pl_module.network, text)
            write_code(self.run.code, pl_module.code)  # resuming needs it before a model
        # A killed job may have written rows and a model that are newer than its checkpoint.
        self._write(trainer, pl_module, with_model=bool(self._best_weights))
        is_new = pl_module.steps_done == pl_module.earlier_steps and not self.history
        has_parent = bool(self.config.get("init_from"))
        is_trained = has_parent or pl_module.network.net.gives_logits
        if is_new and is_trained and not trainer.fast_dev_run:
            # A trained model is validated first, so that the gain shows, and so that it is kept if
            # no step beats it. There is nothing to save yet, so a signal need not wait.
            with stopping_together(trainer.world_size) if has_parent else nullcontext():
                self._validate(trainer, pl_module, _weights_of(pl_module))

    def _record_training(self, trainer: Any, module: LanguageModule) -> None:
        """Record this fit's settings, code and text, and how they differ from the checkpoint's."""
        code_files = _code_files(trainer, module)
        splits = {name: each.sha256 for name, each in trainer.datamodule.corpus.splits.items()}
        fingerprint = training_fingerprint(self.config, code_files, splits)
        # What precision=auto comes to can change when a job resumes on other hardware.
        hardware = {"trainer.precision": str(trainer.precision)}
        saved = self._lineage
        resumes, start = [*saved.get("resumes", [])], saved.get("start")
        if "fingerprint" not in saved:
            if self._starts_from_other_weights(module):
                start = sha256(safetensors.torch.save(module.network.weights()))[:12]
        elif changed := (
            changes(saved["fingerprint"], fingerprint)
            | changes(saved.get("hardware", hardware), hardware)
        ):
            resumes.append({"step": module.steps_done - module.earlier_steps, "changes": changed})
            if invalidates_validation(changed):
                log.warning("Validation has changed, so only later models can be the best.")
                self.history, self._best_weights = [], {}
        self._lineage = {"fingerprint": fingerprint, "hardware": hardware}
        self._lineage |= {"resumes": resumes, "start": start}

        device, length = trainer.strategy.root_device, fit_length(trainer)
        self.training = Training(
            device=torch.cuda.get_device_name(device)
            if device.type == "cuda"
            else f"{device.type} ({platform.machine()})",
            precision=str(trainer.precision),
            ranks=trainer.world_size,
            parameters=sum(p.numel() for p in module.network.parameters()),
            steps=length.steps,
            steps_per_epoch=length.steps_per_epoch,
            batch_size=trainer.datamodule.batch_size,
            code=fingerprint["code"],
            code_files=code_files,
            start=start,
            resumes=[Resume(**each) for each in resumes],
        )

    def _starts_from_other_weights(self, module: LanguageModule) -> bool:
        return bool(self.config.get("init_from"))

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        # Copy the weights here: an averaging callback swaps its own in only during validation.
        if batch_idx == 0 and internals.is_fitting(trainer):
            self._validated_weights = _weights_of(pl_module)

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        validation, step = pl_module.exact_loss.last_validation, trainer.global_step
        # A subclass that validates its own batches in its own way leaves no result.
        has_result = validation is not None and validation.metrics["step"] == step
        # With accumulation, Lightning may validate twice between two optimizer steps.
        if internals.is_fitting(trainer) and has_result and not self._has_row_for(step):
            self._add_row(trainer, pl_module, validation)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        """Validate the last step, which Lightning does only if that step ends an interval."""
        weights, seen = _weights_of(pl_module), self._validated_weights
        changed = any(not torch.equal(weights[name], seen[name]) for name in seen)
        if trainer.fast_dev_run or (self._has_row_for(trainer.global_step) and not changed):
            return
        self._validate(trainer, pl_module, weights)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.run is not None:
            writing.mark_stopped(self.run, exception)

    def _validate(self, trainer: Any, module: Any, weights: dict[str, torch.Tensor]) -> None:
        self._validated_weights = weights
        self._add_row(trainer, module, module.exact_loss.validate_outside_the_loop(trainer, module))

    def _has_row_for(self, step: int) -> bool:
        return bool(self.history and self.history[-1]["step"] == step)

    def _add_row(self, trainer: Any, module: LanguageModule, validation: HeldOutResult) -> None:
        epochs = internals.epochs_done(trainer)
        row = {"epoch": int(epochs) if epochs.is_integer() else round(epochs, 4)}
        self.history.append(row | validation.metrics)
        if improved := self.best is self.history[-1]:
            self._best_weights, self.best_log_probs = self._validated_weights, validation.log_probs
        if improved and self.run is not None and self.best_log_probs is not None:
            # With these, `compare` and `report` can show a running job.
            scores = trainer.datamodule.held_out().scores(module.model, self.best_log_probs)
            self.run.write_other_scores(SCORES_SO_FAR, scores)
        self._write(trainer, module, with_model=improved)

    def _write(self, trainer: Any, module: LanguageModule, with_model: bool) -> None:
        if self.run is None:
            return
        steps = module.steps_done - module.earlier_steps  # a resuming Trainer has none yet
        with self.run.updating() as record:
            record.training = self.training.model_copy()
            record.training.sources = trainer.datamodule.source_use(steps)
            record.set_cost(self._cost(module, steps))
        if with_model:
            weights = safetensors.torch.save(self._best_weights)
            self.run.write_model(module.model.description(), weights)
        if self.history or self.run.metrics():
            self.run.write_metrics(self.history)
            self.run.write_loss_curve(module.training_metrics.loss_curve.rows())

    def _cost(self, module: LanguageModule, steps: int) -> Cost:
        total, per_token = module.training_metrics.total, self._flops_per_token
        is_whole = total.steps == steps  # a subclass's own training_step counts nothing
        return Cost(
            embedding_parameters=cost.embedding_parameters(module.network),
            train_tokens=total.tokens if is_whole else None,
            train_flops=round(total.tokens * per_token) if is_whole and per_token else None,
            train_seconds=round(total.seconds, 3) if is_whole else None,
        )


class RunWriter(RunRecorder):
    """Writes a run folder from your own Trainer, for `compare`, `report`, `eval` and `load`."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(None, {})
        self.folder = Path(folder).expanduser()
        self._lock = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        require(
            isinstance(pl_module, LanguageModule)
            and isinstance(trainer.datamodule, TextDataModule),
            "RunWriter needs trainer.fit(module, data), with a LanguageModule and TextDataModule.",
        )
        self.load_state_dict({"history": [], "best_weights": {}})
        # Describe them now, before a checkpoint adds their state to their attributes.
        self._callbacks = _callback_settings(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        data, run = trainer.datamodule, Run(self.folder)
        self.config = _own_trainer_config(trainer, pl_module, data)
        self.config |= {"callbacks": self._callbacks}
        if not trainer.fast_dev_run:
            self._require_usable_folder(run, trainer)  # on every rank, so that all of them stop
            trainer.strategy.barrier()
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self._lock.enter_context(run.locked())
            self._require_usable_folder(run, trainer)  # another job may have been first
            writing.begin(run, data.corpus, self.config)
            with run.updating() as record:
                record.own_trainer = True
            leakage.record_training(run, data.corpus)
            self.run = run
        super().on_fit_start(trainer, pl_module)

    def _starts_from_other_weights(self, module: LanguageModule) -> bool:
        return not module.network.has_initial_weights()

    def _require_usable_folder(self, run: Run, trainer: Any) -> None:
        """Refuse a folder that holds another run. Other files, such as a logger's, may be there."""
        if trainer.ckpt_path and run.exists and run.record.own_trainer and not run.finished:
            require_same_start(run, trainer.datamodule.corpus.splits)
        else:
            run.require_unused(others_may_stay=True)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_end(trainer, pl_module)
        if self.run is not None:
            model = self.best_model(pl_module, trainer)
            scores = trainer.datamodule.held_out().scores(model, self.best_log_probs)
            writing.finish(self.run, model, scores, seed=pl_module.seed)
        self._release_folder()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._release_folder()

    def _release_folder(self) -> None:
        self.run = None
        self._lock.close()


def _weights_of(module: LanguageModule) -> dict[str, torch.Tensor]:
    weights = module.model.network.weights()
    # torch's pruning stores each pruned weight as NAME_orig and NAME_mask.
    for mask in [name for name in weights if name.endswith("_mask")]:
        if (original := mask.removesuffix("_mask") + "_orig") in weights:
            weights[mask.removesuffix("_mask")] = weights.pop(original) * weights.pop(mask)
    return weights


def _code_files(trainer: Any, module: LanguageModule) -> dict[str, str]:
    """Return heldout's training version, and hashes of the other code that decides the result."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    inner = [each.matrices for each in trainer.optimizers if getattr(each, "matrices", None)]
    objects = [*module.modules(), trainer.datamodule, *trainer.optimizers, *inner, *schedulers]
    objects += [*_training_callbacks(trainer), trainer.precision_plugin]
    # A function may be set on one of them, as in place of a method.
    held = [value for each in objects for value in vars(each).values()]
    functions = [each for each in held if inspect.isroutine(each) or isinstance(each, partial)]
    parts = {type(each).__module__ for each in (*module.network.modules(), *trainer.optimizers)}
    return heldouts_code(parts) | hash_code([*map(type, objects), *functions])


def _training_callbacks(trainer: Any) -> list[lightning.Callback]:
    return [each for each in trainer.callbacks if not only_monitors(class_path(type(each)))]


# The settings of a user's own Trainer.

_TRAINER_KEYS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "val_check_interval", "precision"),
    *("check_val_every_n_epoch", "accumulate_grad_batches", "gradient_clip_val"),
    *("gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
)


def _callback_settings(trainer: Any) -> dict[str, Any]:
    """Return the `callbacks` section, before a checkpoint adds state to their attributes."""
    sections: dict[str, Any] = {}
    for each in _training_callbacks(trainer):
        name = type(each).__name__
        sections[name + f"-{len(sections)}" * (name in sections)] = _settings_of(each)
    return sections


def _own_trainer_config(
    trainer: Any, module: LanguageModule, data: TextDataModule
) -> dict[str, Any]:
    """Return the config.yaml of a fit under a user's own Trainer, except its callbacks."""
    description, cap = module.model.description(), data.max_validation_tokens
    sections: dict[str, Any] = {
        "data": data.corpus.data_settings.model_dump(),
        "tokenizer": data.corpus.tokenizer_settings.model_dump(),
        "model": {"_target_": description["class"], **description["arguments"]}
        | {"head": description["head"]},
        **_optimizer_and_scheduler(trainer, module),
        "trainer": {key: getattr(trainer, key, None) for key in _TRAINER_KEYS},
        "validation": {key: module.init_arguments[key] for key in ("window", "stride")}
        | {"max_tokens": cap if cap and cap < len(data.corpus.validation) else None},
        "batch_size": data.batch_size,
        "lr_scale": module.init_arguments["lr_scale"],
        "seed": module.seed,
    }
    if loss := module.init_arguments.get("loss"):
        sections["loss"] = _settings_of(module.own_loss) if UNSAVED in str(loss) else loss
    sections |= _additions("module", module, LanguageModule(module.network, module.tokenizer))
    sections |= _additions("datamodule", data, TextDataModule(data.corpus))
    if data.context not in (None, module.network.net.context):
        sections["datamodule"] = sections.get("datamodule", {}) | {"context": data.context}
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
    given = {key: module.init_arguments[key] for key in ("optimizer", "scheduler")}
    if module.stock_schedule is not None and UNSAVED not in str(given):
        return given
    # A subclass has built them itself, or their settings hold objects such as a lambda.
    [first, *_], configs = trainer.optimizers, trainer.lr_scheduler_configs
    shared = {key: getattr(module.optimizer_settings, key) for key in SHARED_KEYS}
    groups = [_as_settings(group) for group in first.param_groups]
    optimizer = {"_target_": class_path(type(first))} | shared
    optimizer |= groups[0] if len(groups) == 1 else {"groups": dict(enumerate(groups))}
    scheduler: dict[str, Any] = {"_target_": None}
    if configs:
        scheduler = _settings_of(configs[0].scheduler) | {"interval": configs[0].interval}
    return {"optimizer": optimizer, "scheduler": scheduler}


def _settings_of(instance: object) -> dict[str, Any]:
    """Describe an object by its attributes, since its constructor's arguments are not kept."""
    of_torch = vars(torch.nn.Module()) if isinstance(instance, torch.nn.Module) else {}
    own = {key: value for key, value in vars(instance).items() if key not in of_torch}
    return {"_target_": class_path(type(instance))} | _as_settings(own)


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
