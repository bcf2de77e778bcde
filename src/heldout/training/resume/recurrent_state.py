"""A recurrent net's state, handed from each batch to the one that continues its rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heldout.training.batches import Batch
from heldout.training.distributed.collectives import Ranks

State = tuple[Tensor, ...]  # each [rows, ...]


class Carry:
    """The batches of an unfinished step stay apart: a checkpoint or L-BFGS will repeat them."""

    def __init__(self, saved: Sequence[Tensor] = ()) -> None:
        self._saved = list(saved)  # each [sequences, ...], from all ranks
        self._done: dict[int, tuple[Batch, State]] = {}  # by part
        self._open: dict[tuple[int, int], tuple[Batch, State]] = {}  # by step and part

    def state_for(self, batch: Batch) -> State | None:
        if batch.starts_epoch:
            return None
        if before := self._open.get((batch.step - 1, batch.part)) or self._done.get(batch.part):
            return before[1]
        if self._saved and len(self._saved[0]) == batch.sequences:
            return tuple(t[batch.rows].to(batch.tokens.device).contiguous() for t in self._saved)
        return None

    def keep(self, batch: Batch, state: State) -> None:
        copies = tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in state)
        self._open[batch.step, batch.part] = batch, copies

    def end_step(self) -> None:
        self._done |= {part: kept for (_, part), kept in self._open.items()}
        self._open = {}

    def gathered(self, ranks: Ranks) -> list[Tensor]:
        """Every rank's rows, so that any number of ranks can go on from them."""
        if not self._done:
            return self._saved
        batch, state = next(iter(self._done.values()))
        whole = [t.new_zeros(batch.sequences, *t.shape[1:], device="cpu") for t in state]
        for batch, state in self._done.values():
            for target, tensor in zip(whole, state, strict=True):
                target[batch.rows] = tensor.cpu()
        return [ranks.sum(tensor) for tensor in whole]
