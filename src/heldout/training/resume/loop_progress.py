"""Records the training progress at a checkpoint, and rebuilds Lightning's loop state from it.

What Lightning does on resuming depends on the hook that saved the checkpoint. It may lose a
validation, the end of an epoch, the rest of an epoch that was stopped early, or gradients that
were half accumulated. So every checkpoint is taken back to its last whole optimizer step, and is
given a loop state that loses nothing.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_BATCH_PROGRESS = "epoch_loop.batch_progress"


@dataclass(frozen=True)
class LoopProgress:
    epoch: int
    batches: int  # done in this epoch
    total_batches: int
    accumulation_steps: int
    begun: bool = True  # whether the hooks at the start of the epoch have run
    exhausted: bool = False  # whether only the hooks at the end of the epoch are left
    validated: bool = False  # whether this step has been validated
    validate_every: int | None = None  # in batches

    def to_saved(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        saved["parts"] = saved.pop("accumulation_steps")  # its key in checkpoints
        return saved

    @staticmethod
    def from_saved(saved: Mapping[str, Any]) -> "LoopProgress":
        fields = dict(saved)
        return LoopProgress(accumulation_steps=fields.pop("parts"), **fields)

    @staticmethod
    def from_lightning(
        loop_state: Mapping[str, Any], batches_per_step: int, **fields: Any
    ) -> "LoopProgress":
        """Read the saved state of Lightning's fit loop. `fields` holds what that does not say."""
        epochs, batches = loop_state["epoch_progress"]["total"], loop_state[_BATCH_PROGRESS]
        current = batches["current"]
        exhausted = batches["is_last_batch"] and current["processed"] == current["ready"]
        half_accumulated = 0 if exhausted else current["processed"] % batches_per_step
        total = batches["total"]["processed"] - half_accumulated
        if not epochs["started"] or (exhausted and epochs["processed"] == epochs["started"]):
            return LoopProgress(epochs["started"], 0, total, begun=False, **fields)
        done = current["processed"] - half_accumulated
        return LoopProgress(epochs["started"] - 1, done, total, exhausted=exhausted, **fields)

    def with_accumulation_steps(self, steps: int) -> "LoopProgress":
        """Return the same optimizer step, for another number of batches in each step."""
        before = self.accumulation_steps
        return dataclasses.replace(
            self,
            batches=self.batches * steps // before,
            total_batches=self.total_batches * steps // before,
            validate_every=self.validate_every and max(1, self.validate_every * steps // before),
            accumulation_steps=steps,
        )

    def to_lightning(self, step: int, check_val_every_n_epoch: int | None) -> dict[str, Any]:
        """Return the entries to replace in the saved state of Lightning's fit loop."""
        epochs = _counts(self.epoch) | {"ready": self.epoch + 1, "started": self.epoch + self.begun}
        # Lightning repeats a validation that has begun, and ignores it unless one is due.
        pending = int(self.batches > 0 and not self.validated)
        validation = _counts(0) | {"ready": pending, "started": pending}
        # If one is due, Lightning first runs an iteration with no batch, and counts it as a step.
        counted = self.batches if check_val_every_n_epoch else self.total_batches
        due = bool(self.validate_every and counted % self.validate_every == 0)
        due &= (self.epoch + 1) % (check_val_every_n_epoch or 1) == 0
        batches = _progress(_counts(self.total_batches), _counts(self.batches), self.exhausted)
        return {
            "epoch_progress": {"total": epochs, "current": dict(epochs)},
            _BATCH_PROGRESS: batches,
            "epoch_loop.val_loop.batch_progress": _progress(validation, _counts(0), False),
            "epoch_loop.state_dict": {"_batches_that_stepped": step - due},
        }


def _counts(done: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), done)


def _progress(total: dict[str, int], current: dict[str, int], last: bool) -> dict[str, Any]:
    return {"total": total, "current": current, "is_last_batch": last}
