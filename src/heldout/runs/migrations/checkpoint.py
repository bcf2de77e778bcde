"""Upgrades the checkpoints of format versions 1 and 2.

Weights keep their stored names here. `model.accept_stored_names` renames them as they are loaded.
"""

from collections.abc import Mapping
from typing import Any

from heldout.runs.folder import Run
from heldout.runs.identity import training_fingerprint
from heldout.runs.migrations.config import NO_GROUPS
from heldout.runs.migrations.model import upgrade_description
from heldout.runs.migrations.record import upgrade_fingerprint

# What a module used for the `optimizer` keys that it was not given, whatever its net was.
_SHARED_DEFAULTS = {"warmup_steps": 10, "decay_share": 0.7, "average": 0.0}
_SHARED_DEFAULTS |= {"activation_penalty": 0.0, "temporal_penalty": 0.0}
_MUON_DEFAULTS = {"kind": "muon", "lr": 0.02, "embedding_lr": 0.015, "other_lr": 0.02}
_MUON_DEFAULTS |= {"momentum": 0.9, "beta2": 0.99, "epsilon": 1e-5}
_MUON_DEFAULTS |= {"weight_decay": 0.05, "embedding_weight_decay": 0.3}
_RENAMED_CALLBACKS = {"Checkpoints": "CheckpointSaver", "Pace": "Deadline"}
_RENAMED_METRICS = {"since_point": "since_logging", "last": "last_step"}


def upgrade_hyperparameters(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the module's arguments that have to differ from the stored ones, to mean the same."""
    if "format_version" in checkpoint["heldout"]:
        return {}
    stored, upgraded = checkpoint.get("hyper_parameters", {}), {}
    if "network" in stored:
        upgraded["network"] = upgrade_description(stored["network"])
    if isinstance(given := stored.get("optimizer", {}), Mapping):  # a subclass's may be anything
        defaults = _SHARED_DEFAULTS | (NO_GROUPS if "_target_" in given else _MUON_DEFAULTS)
        upgraded["optimizer"] = {**defaults, **given}
    return upgraded


def upgrade_checkpoint(checkpoint: Mapping[str, Any], accumulation_steps: int) -> dict[str, Any]:
    """Return a Lightning checkpoint of any version in the present one.

    `accumulation_steps` is the resuming Trainer's. Version 1 did not save its own.
    """
    if "format_version" in (saved := checkpoint["heldout"]):
        return dict(checkpoint)
    if "position" not in saved:
        saved = _state_of_version_2(saved, accumulation_steps, not saved["stretch"]["losses"])
    position = saved["position"]
    upgraded = dict(checkpoint)
    upgraded["heldout"] = {
        "format_version": 3,
        "steps_done": saved["steps_done"],
        "tokenizer_sha256": saved.get("tokenizer_sha256"),
        "tokenizer_rules_sha256": saved.get("tokenizer_rules_sha256"),
        "resume": {
            "accumulation_steps": position["parts"],
            "accumulate_grad_batches": saved.get("accumulating", position["parts"]),
            "validated": position["validated"],
            "validate_every": position.get("validate_every"),
            "callback_metrics": saved.get("metrics", {}),
            "plateau_step_pending": saved.get("plateau_step_owed", False),
            "schedule": saved["recipe"] and _schedule(saved["recipe"], checkpoint),
            "hidden_state": saved["carry"],
        },
        "training_metrics": _renamed(saved["curves"], _RENAMED_METRICS),
    }
    if "callbacks" in checkpoint:
        upgraded["callbacks"] = callbacks = _renamed(checkpoint["callbacks"], _RENAMED_CALLBACKS)
        if "course" in (recorder := dict(callbacks.get("RunWriter", {}))):
            recorder["fingerprint"] = upgrade_fingerprint(recorder.pop("course"))
            callbacks["RunWriter"] = recorder
    return upgraded


def as_lightning_checkpoint(checkpoint: dict[str, Any], run: Run) -> dict[str, Any]:
    """Convert what `heldout train` saved in version 1, which was not a Lightning checkpoint.

    It left it to the run's folder to say how the run was trained.
    """
    if "loops" in checkpoint:
        return checkpoint
    training, step = run.record.training, checkpoint["heldout"]["steps_done"]
    resumes = [each.model_dump() for each in training.resumes]
    course = training_fingerprint(run.config(), training.code_files, run.record.splits)
    course["code"] = training.code
    recorder = checkpoint["recorder"] | {"course": course, "resumes": resumes}
    validated = any(row["step"] == step for row in recorder["history"])

    # Its batches were whole optimizer steps.
    epoch, index = divmod(step - 1, training.steps_per_epoch or 1)
    counts = {"ready": step, "completed": step}
    steps = {"total": counts, "current": counts}
    fit_loop = {
        "epoch_progress": {"total": {"started": epoch + 1, "processed": epoch}},
        "epoch_loop.batch_progress": {
            "total": {"processed": step},
            "current": {"ready": index + 1, "processed": index + 1},
            "is_last_batch": index + 1 == training.steps_per_epoch,
        },
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": steps, "zero_grad": steps}
        },
    }
    return {
        "pytorch-lightning_version": "2.6.0",
        "global_step": step,
        "epoch": epoch,
        "state_dict": checkpoint["state_dict"],
        "optimizer_states": [{"state": checkpoint["optimizer"]}],
        "lr_schedulers": [],
        "MixedPrecision": checkpoint["precision"],
        "callbacks": {"RunWriter": recorder},
        "heldout": _state_of_version_2(checkpoint["heldout"], 1, validated),
        "loops": {"fit_loop": fit_loop},
    }


def _state_of_version_2(
    saved: Mapping[str, Any], accumulation_steps: int, validated: bool
) -> dict[str, Any]:
    """Upgrade from version 1, whose "stretch" held the steps since the last validation."""
    sums = dict(saved["stretch"])
    losses = sums.pop("losses")
    return {
        "steps_done": saved["steps_done"],
        "position": {"parts": accumulation_steps, "validated": validated},
        "recipe": None,
        "curves": {"since_validation": sums | {"steps": len(losses), "loss": sum(losses)}},
        "carry": saved["carry"],
    }


def _schedule(recipe: Mapping[str, Any], checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of the learning rates, so that unchanged ones do not seem changed."""
    optimizer = dict(recipe["optimizer"])
    lr_scale = optimizer.pop("lr_scale", 1.0)
    if "_target_" in optimizer:  # Muon's defaults were listed too, although they had no effect
        given = checkpoint.get("hyper_parameters", {}).get("optimizer") or {}
        optimizer = {k: v for k, v in optimizer.items() if k in given or k not in _MUON_DEFAULTS}
        optimizer = NO_GROUPS | optimizer
    return {
        "optimizer": optimizer,
        "optimizer_class": optimizer.get("_target_", "MuonAdamW").rpartition(".")[2],
        "scheduler": recipe["scheduler"],
        "lr_scale": lr_scale,
    }


def _renamed(values: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(key, key): value for key, value in values.items()}
