"""Brings the checkpoints of format version 1 up to date, in memory.

Their key "stretch" holds the training losses, tokens and seconds since the last validation.
"""

from collections.abc import Mapping
from typing import Any

from heldout.training.resume.loop_progress import LoopProgress


def upgrade_module_state(checkpoint: Mapping[str, Any], accumulation_steps: int) -> dict[str, Any]:
    """Return the module's own part of a checkpoint. In version 1 it had no loop progress."""
    saved: dict[str, Any] = checkpoint["heldout"]
    if "position" in saved:
        return saved
    loop = checkpoint["loops"]["fit_loop"]
    validated = not saved["stretch"]["losses"]
    progress = LoopProgress.from_lightning(
        loop, accumulation_steps, accumulation_steps=accumulation_steps, validated=validated
    )
    return _module_state(saved, progress)


def upgrade_checkpoint(
    checkpoint: dict[str, Any], steps_per_epoch: int, record: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert what `heldout train` saved in version 1, which was not a Lightning checkpoint.

    `record` says how the run was trained, which that checkpoint left to the run's folder.
    """
    if "loops" in checkpoint:
        return checkpoint
    step, recorder = checkpoint["heldout"]["steps_done"], checkpoint["recorder"]
    epoch, done = divmod(step - 1, steps_per_epoch)
    validated = any(row["step"] == step for row in recorder["history"])
    position = LoopProgress(epoch, done + 1, step, 1, True, done + 1 == steps_per_epoch, validated)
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
        "callbacks": {"RunWriter": recorder | dict(record)},
        "heldout": _module_state(checkpoint["heldout"], position),
        "loops": {
            "fit_loop": {
                "epoch_loop.automatic_optimization.optim_progress": {
                    "optimizer": {"step": progress, "zero_grad": progress}
                }
            }
        },
    }


def _module_state(saved: Mapping[str, Any], position: LoopProgress) -> dict[str, Any]:
    sums = dict(saved["stretch"])
    losses = sums.pop("losses")
    return {
        "steps_done": saved["steps_done"],
        "position": position.to_saved(),
        "recipe": None,
        "curves": {"since_validation": sums | {"steps": len(losses), "loss": sum(losses)}},
        "carry": saved["carry"],
    }
