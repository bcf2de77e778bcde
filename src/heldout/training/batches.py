"""The order of the training data: a pure function of the seed and the step.

So a run resumes from a step number alone, and every number of ranks sees the same batches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from heldout.data.tokenizer import Ids


@dataclass
class Batch:
    tokens: torch.Tensor  # [rows, context + 1]: the inputs, and one further the targets
    rows: slice  # which of the step's sequences these are
    sequences: int  # in the whole step, over all ranks and accumulated batches
    step: int
    part: int  # which of the step's accumulated batches
    starts_epoch: bool


class Order:
    """Where each step's sequences start. The text is a ring, entered anew in each epoch."""

    def __init__(self, tokens: int, context: int, sequences: int, recurrent: bool, seed: int):
        self.tokens, self.context, self.sequences = tokens, context, sequences
        self.recurrent, self.seed = recurrent, seed
        self.steps_per_epoch = max(1, tokens // (context * sequences))
        self._epoch, self._starts = -1, np.zeros((0, sequences), np.int64)

    def starts(self, step: int) -> Ids:
        epoch, index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            random = np.random.default_rng([self.seed, epoch])
            # Unshuffled, row r of each step follows on from row r of the step before.
            windows = np.arange(self.steps_per_epoch * self.sequences)
            if not self.recurrent:
                random.shuffle(windows)
            starts = random.integers(self.tokens) + windows * self.context
            self._epoch, self._starts = epoch, starts.reshape(self.sequences, -1).T
        return np.asarray(self._starts[index])


@dataclass
class TrainingBatches:
    """One rank's batches, from the step that training has reached up to the next validation."""

    tokens: Ids
    order: Order
    parts: int
    rank: int
    ranks: int
    steps_done: Callable[[], int]
    next_validation: Callable[[int], int]

    def __len__(self) -> int:
        return len(self._steps()) * self.parts

    def __iter__(self) -> Iterator[Batch]:
        size = self.order.sequences // self.parts
        offsets = np.arange(self.order.context + 1)
        for step in self._steps():
            for part in range(self.parts):
                rows = slice(part * size + self.rank, (part + 1) * size, self.ranks)
                positions = (self.order.starts(step)[rows, None] + offsets) % len(self.tokens)
                tokens = torch.from_numpy(self.tokens[positions].astype(np.int64))
                starts_epoch = step % self.order.steps_per_epoch == 0
                yield Batch(tokens, rows, self.order.sequences, step, part, starts_epoch)

    def _steps(self) -> range:
        return range(self.steps_done(), self.next_validation(self.steps_done()))
