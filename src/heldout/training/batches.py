"""The order of the training data: a pure function of the seed, the epoch and the batch's index.

So a run resumes from Lightning's counters alone, and every number of ranks sees the same batches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from heldout.data.tokenizers.base import Ids


@dataclass
class Batch:
    tokens: torch.Tensor  # [rows, context + 1]: the inputs, and one further the targets
    rows: slice  # which of the step's sequences these are
    sequences: int  # in the whole step, over all ranks and accumulated batches
    parts: int  # batches in a step
    part: int
    step: int  # its place in the order, counted across epochs
    starts_epoch: bool

    @property
    def size(self) -> int:
        """Its sequences on all ranks together."""
        return self.sequences // self.parts

    def seed_torch(self, seed: int, earlier_steps: int, rank: int, stream: int) -> None:
        """Draws depend only on where training stands, so a checkpoint needs no random state."""
        place = [seed, earlier_steps + self.step, self.part, rank]
        seed = int(np.random.SeedSequence(place).generate_state(2)[stream])
        torch.default_generator.manual_seed(seed)
        if self.tokens.is_cuda:
            torch.cuda.manual_seed(seed)


class Order:
    """Where each step's sequences start. The text is a ring, entered anew in each epoch."""

    def __init__(
        self, tokens: int, context: int, sequences: int, recurrent: bool, seed: Sequence[int]
    ) -> None:
        self.tokens, self.context, self.sequences = tokens, context, sequences
        self.recurrent, self.seed = recurrent, seed
        self.steps_per_epoch = max(1, tokens // (context * sequences))

    def starts(self, epoch: int) -> Ids:  # [steps, sequences]
        random = np.random.default_rng([*self.seed, epoch])
        # Unshuffled, row r of each step follows on from row r of the step before.
        windows = np.arange(self.steps_per_epoch * self.sequences)
        if not self.recurrent:
            random.shuffle(windows)
        starts = random.integers(self.tokens) + windows * self.context
        return np.asarray(starts.reshape(self.sequences, -1).T)


@dataclass
class TrainingBatches:
    """One rank's batches for what is left of an epoch. Its length is always a whole epoch's."""

    tokens: Ids
    order: Order
    parts: int
    rank: int
    ranks: int
    # The epoch, and the indices of the batches that it still needs.
    remaining: Callable[[], tuple[int, range]]

    def __len__(self) -> int:
        return self.order.steps_per_epoch * self.parts

    def __iter__(self) -> Iterator[Batch]:
        # A generator asks at its first batch, and only by then has Lightning restored its counters.
        epoch, indices = self.remaining()
        order, size = self.order, self.order.sequences // self.parts
        starts, offsets = order.starts(epoch), np.arange(order.context + 1)
        for index in indices:
            step, part = divmod(index, self.parts)
            rows = slice(part * size + self.rank, (part + 1) * size, self.ranks)
            positions = (starts[step, rows, None] + offsets) % len(self.tokens)
            tokens = torch.from_numpy(self.tokens[positions].astype(np.int64))
            place = epoch * order.steps_per_epoch + step
            yield Batch(tokens, rows, order.sequences, self.parts, part, place, step == 0)

    # These two tell Lightning that the loader resumes. It needs no state of its own to do so.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
