"""Training batches. Their order is a pure function of the seed, the epoch and the batch's index.

So a run resumes from Lightning's counters alone, and any number of ranks sees the same batches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from heldout.data.tokenizers.base import Ids
from heldout.support.errors import HeldoutError

_STEPS_AT_ONCE = 256  # whose starts are computed together; a whole epoch's would grow with the text


class RandomStream(IntEnum):
    DROPOUT = 0
    CALLBACKS = 1  # the random numbers that callbacks draw before the step


@dataclass
class Batch:
    """One rank's shard of a micro-batch. `accumulation_steps` micro-batches make one step."""

    tokens: Tensor  # [rows, context + 1]; the targets are the inputs shifted by one
    rows: slice  # which of the step's sequences these are
    sequences_per_step: int  # over all ranks and micro-batches
    accumulation_steps: int
    micro_batch: int  # counted from 0 within the step
    step: int  # counted across epochs
    starts_epoch: bool
    # Whether each row continues the same row of the step before, as truncated BPTT needs.
    is_sequential: bool = False
    world_size: int = 1  # the number of ranks that the micro-batch was sharded among

    @property
    def global_size(self) -> int:
        """The number of sequences in this micro-batch, on all ranks together."""
        return self.sequences_per_step // self.accumulation_steps

    def seed_torch(self, seed: int, earlier_steps: int, rank: int, stream: RandomStream) -> None:
        """Seed torch from this batch's position, so that a checkpoint needs no random state."""
        position = [seed, earlier_steps + self.step, self.micro_batch, rank]
        seed = int(np.random.SeedSequence(position).generate_state(2)[stream])
        torch.default_generator.manual_seed(seed)
        if self.tokens.is_cuda:
            torch.cuda.manual_seed(seed)
        elif self.tokens.is_mps:
            torch.mps.manual_seed(seed)


def token_rows(batch: Any) -> Tensor:
    """Return the token ids [rows, time + 1] in a batch from a user's own DataLoader.

    It is a tensor of ids, alone or in a tuple, or a pair of inputs and their targets.
    """
    parts = batch if isinstance(batch, list | tuple) else [batch]
    if all(isinstance(e, Tensor) and e.ndim == 2 and not e.is_floating_point() for e in parts):
        if len(parts) == 1 and parts[0].shape[1] > 1:
            return parts[0].long()  # type: ignore[no-any-return]
        if len(parts) == 2 and torch.equal(parts[0][:, 1:], parts[1][:, :-1]):
            return torch.cat([parts[0][:, :1], parts[1]], dim=1).long()
    raise HeldoutError(
        "A batch must be a tensor of token ids [batch, time] with at least two in each row, or a "
        "pair (inputs, targets) whose targets are the inputs shifted by one token."
    )


def permutation(size: int, random: np.random.Generator) -> Ids:
    """Return `random.permutation(size)` in the narrowest type, since every rank holds one."""
    indices = np.arange(size, dtype=np.min_scalar_type(size))
    random.shuffle(indices)
    return indices


class BatchOrder:
    """Says where in the text each training sequence starts.

    Each epoch cuts the text into windows from a new random offset, and wraps around at its end.
    """

    def __init__(
        self,
        tokens: int,
        context: int,
        sequences_per_step: int,
        sequential: bool,
        seed: Sequence[int],
    ) -> None:
        self.tokens, self.context, self.sequences_per_step = tokens, context, sequences_per_step
        self.sequential, self.seed = sequential, seed
        self.steps_per_epoch = max(1, tokens // (context * sequences_per_step))
        self._epoch: tuple[int, Ids | None, int] | None = None  # the last one, as `_draw` gives it

    def starts(self, epoch: int, steps: range | None = None) -> Ids:  # [steps, sequences_per_step]
        """Return where the sequences of some steps of an epoch start, by default of all steps."""
        if not self._epoch or self._epoch[0] != epoch:
            self._epoch = None  # so that two orders are never in memory together
            self._epoch = self._draw(epoch)
        _, shuffled, offset = self._epoch
        # Unshuffled, row r of each step follows on from row r of the step before.
        first_windows = np.arange(self.sequences_per_step) * self.steps_per_epoch
        windows = np.array(steps or range(self.steps_per_epoch))[:, None] + first_windows
        if shuffled is not None:
            windows = shuffled[windows].astype(np.int64)
        return np.asarray(offset + windows * self.context)

    def _draw(self, epoch: int) -> tuple[int, Ids | None, int]:
        """Return the epoch, the order of its windows if they are shuffled, and their offset."""
        random = np.random.default_rng([*self.seed, epoch])
        windows = self.steps_per_epoch * self.sequences_per_step
        shuffled = None if self.sequential else permutation(windows, random)
        return epoch, shuffled, int(random.integers(self.tokens))

    def advance(self, positions: Ids, distances: Ids) -> Ids:
        """Return the positions that lie these distances further on in the text."""
        return np.asarray((positions + distances) % self.tokens)


@dataclass
class TrainingLoader:
    """Yields one rank's batches for the rest of an epoch. Its length is always a whole epoch's."""

    tokens: Ids
    order: BatchOrder
    accumulation_steps: int
    rank: int
    world_size: int
    # Returns the epoch to serve, and the index of its first batch that has not been trained on.
    position: Callable[[], tuple[int, int]]

    def __len__(self) -> int:
        return self.order.steps_per_epoch * self.accumulation_steps

    def __iter__(self) -> Iterator[Batch]:
        # A generator runs this at its first batch, when Lightning has restored its counters.
        epoch, first_index = self.position()
        order, size = self.order, self.order.sequences_per_step // self.accumulation_steps
        steps, offsets = range(0), np.arange(order.context + 1)
        for index in range(first_index, len(self)):
            step, micro_batch = divmod(index, self.accumulation_steps)
            if step not in steps:
                steps = range(step, min(step + _STEPS_AT_ONCE, order.steps_per_epoch))
                starts = order.starts(epoch, steps)
            rows = slice(micro_batch * size + self.rank, (micro_batch + 1) * size, self.world_size)
            positions = order.advance(starts[step - steps.start, rows, None], offsets)
            yield Batch(
                torch.from_numpy(self.tokens[positions].astype(np.int64)),
                rows,
                order.sequences_per_step,
                self.accumulation_steps,
                micro_batch,
                step=epoch * order.steps_per_epoch + step,
                starts_epoch=step == 0,
                is_sequential=order.sequential,
                world_size=self.world_size,
            )


class ResumableTrainingLoader(TrainingLoader):
    """Tells Lightning that it can resume. Its position is the Trainer's, so it has no state."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
