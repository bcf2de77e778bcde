"""Where a checkpoint stands in training, and the loop state from which Lightning goes on there.

What Lightning does on resuming depends on the hook that saved: it may lose a validation, the end
of an epoch, the rest of one that was stopped early, or half-accumulated gradients. So every
checkpoint is taken back to its last whole step, and given one of two states that lose nothing.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_BATCHES = "epoch_loop.batch_progress"


@dataclass(frozen=True)
class Position:
    epoch: int
    batches: int  # done in this epoch
    total_batches: int
    parts: int  # batches in a step
    begun: bool = True  # whether the epoch's start hooks have run
    exhausted: bool = False  # whether only the end hooks are left
    validated: bool = False  # at this step
    validate_every: int | None = None  # batches

    @staticmethod
    def of(loop: Mapping[str, Any], accumulating: int, **facts: Any) -> "Position":
        """From the state of a fit loop that takes a step every `accumulating` batches."""
        epochs, batches = loop["epoch_progress"]["total"], loop[_BATCHES]
        current = batches["current"]
        exhausted = batches["is_last_batch"] and current["processed"] == current["ready"]
        open_batches = 0 if exhausted else current["processed"] % accumulating
        total = batches["total"]["processed"] - open_batches
        if not epochs["started"] or (exhausted and epochs["processed"] == epochs["started"]):
            return Position(epochs["started"], 0, total, begun=False, **facts)
        done = current["processed"] - open_batches
        return Position(epochs["started"] - 1, done, total, exhausted=exhausted, **facts)

    def in_parts(self, parts: int) -> "Position":
        """The same step, where each step has another number of batches."""
        return dataclasses.replace(
            self,
            batches=self.batches * parts // self.parts,
            total_batches=self.total_batches * parts // self.parts,
            validate_every=self.validate_every
            and max(1, self.validate_every * parts // self.parts),
            parts=parts,
        )

    def loop_state(self, step: int, check_val_every_n_epoch: int | None) -> dict[str, Any]:
        epochs = _counts(self.epoch) | {"ready": self.epoch + 1, "started": self.epoch + self.begun}
        # A validation that has begun is run again. Lightning ignores it unless one is due.
        owed = int(self.batches > 0 and not self.validated)
        validation = _counts(0) | {"ready": owed, "started": owed}
        # Where one is due, Lightning first makes a round with no batch, and counts that as a step.
        counted = self.batches if check_val_every_n_epoch else self.total_batches
        due = bool(self.validate_every and counted % self.validate_every == 0)
        due &= (self.epoch + 1) % (check_val_every_n_epoch or 1) == 0
        return {
            "epoch_progress": {"total": epochs, "current": dict(epochs)},
            _BATCHES: _progress(_counts(self.total_batches), _counts(self.batches), self.exhausted),
            "epoch_loop.val_loop.batch_progress": _progress(validation, _counts(0), False),
            "epoch_loop.state_dict": {"_batches_that_stepped": step - due},
        }


def _counts(done: int) -> dict[str, int]:
    return dict.fromkeys(("ready", "started", "processed", "completed"), done)


def _progress(total: dict[str, int], current: dict[str, int], last: bool) -> dict[str, Any]:
    return {"total": total, "current": current, "is_last_batch": last}
