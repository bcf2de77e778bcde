"""The hidden state that a recurrent net carries from batch to batch (truncated BPTT)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from heldout.training.batches import Batch
from heldout.training.distributed.collectives import Collectives

HiddenState = tuple[Tensor, ...]  # each [rows, ...]


class RecurrentState:
    """Holds the hidden state after each micro-batch, for the one that continues its rows.

    The states of an unfinished optimizer step are kept apart, because a resumed run and L-BFGS
    both repeat that step's batches.
    """

    def __init__(self, from_checkpoint: Sequence[Tensor] = ()) -> None:
        self._from_checkpoint = list(from_checkpoint)  # each [sequences_per_step, ...]
        self._finished: dict[int, tuple[Batch, HiddenState]] = {}  # by micro-batch
        self._unfinished: dict[tuple[int, int], tuple[Batch, HiddenState]] = {}  # by step too

    def before(self, batch: Batch) -> HiddenState | None:
        """Return the state from which this batch's rows continue, or None to start afresh."""
        if batch.starts_epoch or not batch.is_sequential:
            return None
        previous = self._unfinished.get((batch.step - 1, batch.micro_batch))
        if previous := previous or self._finished.get(batch.micro_batch):
            return previous[1]
        saved = self._from_checkpoint
        if saved and len(saved[0]) == batch.sequences_per_step:
            return tuple(t[batch.rows].to(batch.tokens.device).contiguous() for t in saved)
        return None

    def save(self, batch: Batch, state: HiddenState) -> None:
        if batch.is_sequential:
            copies = tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in state)
            self._unfinished[batch.step, batch.micro_batch] = batch, copies

    def finish_step(self) -> None:
        self._finished |= {index: saved for (_, index), saved in self._unfinished.items()}
        self._unfinished = {}

    def gather(self, collectives: Collectives) -> list[Tensor]:
        """Return the rows of all ranks, so that any number of ranks can resume from them."""
        if not self._finished:
            return self._from_checkpoint
        batch, state = next(iter(self._finished.values()))
        whole = [t.new_zeros(batch.sequences_per_step, *t.shape[1:], device="cpu") for t in state]
        for batch, state in self._finished.values():
            for target, tensor in zip(whole, state, strict=True):
                target[batch.rows] = tensor.cpu()
        return [collectives.sum(tensor) for tensor in whole]
