"""Brings the checkpoints of format version 1 up to date, in memory."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from heldout.training.resume.loop_progress import Position


def module_state(checkpoint: Mapping[str, Any], parts: int) -> dict[str, Any]:
    """The module's own part of a checkpoint. In version 1 it had no position."""
    saved: dict[str, Any] = checkpoint["heldout"]
    if "position" in saved:
        return saved
    loop = checkpoint["loops"]["fit_loop"]
    validated = not saved["stretch"]["losses"]
    return _with(saved, Position.of(loop, parts, parts=parts, validated=validated))


def lightning_checkpoint(
    checkpoint: dict[str, Any], steps_per_epoch: int, course: Mapping[str, Any]
) -> dict[str, Any]:
    """`heldout train` saved version 1's in a layout of its own. `course` is the run's record."""
    if "loops" in checkpoint:
        return checkpoint
    step, recorder = checkpoint["heldout"]["steps_done"], checkpoint["recorder"]
    epoch, done = divmod(step - 1, steps_per_epoch)
    validated = any(row["step"] == step for row in recorder["history"])
    position = Position(epoch, done + 1, step, 1, True, done + 1 == steps_per_epoch, validated)
    steps = {"ready": step, "completed": step}
    progress = {"total": steps, "current": steps}
    return {
        "pytorch-lightning_version": "2.6.0",
        "global_step": step,
        "epoch": epoch,
        "state_dict": checkpoint["state_dict"],
        "optimizer_states": [{"state": checkpoint["optimizer"]}],
        "lr_schedulers": [],
        "MixedPrecision": checkpoint["precision"],
        "callbacks": {"RunWriter": recorder | dict(course)},
        "heldout": _with(checkpoint["heldout"], position),
        "loops": {
            "fit_loop": {
                "epoch_loop.automatic_optimization.optim_progress": {
                    "optimizer": {"step": progress, "zero_grad": progress}
                }
            }
        },
    }


def _with(saved: Mapping[str, Any], position: Position) -> dict[str, Any]:
    stretch = dict(saved["stretch"])
    losses = stretch.pop("losses")
    return {
        "steps_done": saved["steps_done"],
        "position": dataclasses.asdict(position),
        "recipe": None,
        "curves": {"since_validation": stretch | {"steps": len(losses), "loss": sum(losses)}},
        "carry": saved["carry"],
    }
