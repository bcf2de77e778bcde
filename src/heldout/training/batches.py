"""The batches that `TextDataModule` serves, and the loaders that yield them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from heldout.data.tokenizers.base import Ids
from heldout.nets.tensors import to_device
from heldout.scoring.held_out import HeldOut
from heldout.scoring.scorer import END, FIRST, Spans, span_arrays
from heldout.support.errors import HeldoutError
from heldout.training.batch_order import BatchOrder

NOT_SCORED = -100  # the target that torch's cross_entropy ignores
_STEPS_AT_ONCE = 256  # whose starts are computed together; a whole epoch's would grow with the text


class RandomStream(IntEnum):
    DROPOUT = 0
    CALLBACKS = 1  # the random numbers that are drawn before `LanguageModule.training_step`


@dataclass(kw_only=True)
class Batch:
    """One rank's shard of a micro-batch. `accumulation_steps` micro-batches make one step."""

    step: int  # counted across epochs
    micro_batch: int  # counted from 0 within the step
    accumulation_steps: int
    sequences_per_step: int  # over all ranks and micro-batches
    rows: slice  # which of the step's sequences these are
    world_size: int  # the number of ranks that the micro-batch was sharded among
    starts_epoch: bool = False
    # Whether each row continues the same row of the step before, as truncated BPTT needs.
    is_sequential: bool = False
    # [rows, context + 1]. It comes last, or `self.log` would call the batch's size ambiguous.
    tokens: Tensor

    @property
    def inputs(self) -> Tensor:  # [rows, context]
        return self.tokens[:, :-1].contiguous()

    @property
    def targets(self) -> Tensor:  # [rows, context]
        return self.tokens[:, 1:].contiguous()

    @property
    def global_size(self) -> int:
        """The number of sequences in this micro-batch, on all ranks together."""
        return self.sequences_per_step // self.accumulation_steps

    def to(self, device: torch.device | str) -> Self:
        return replace(self, tokens=to_device(self.tokens, device))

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
                tokens=torch.from_numpy(self.tokens[positions].astype(np.int64)),
                step=epoch * order.steps_per_epoch + step,
                micro_batch=micro_batch,
                accumulation_steps=self.accumulation_steps,
                sequences_per_step=order.sequences_per_step,
                rows=rows,
                world_size=self.world_size,
                starts_epoch=step == 0,
                is_sequential=order.sequential,
            )


class ResumableTrainingLoader(TrainingLoader):
    """Tells Lightning that it can resume. Its position is the Trainer's, so it has no state."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@dataclass(frozen=True)
class HeldOutText:
    """A whole validation or test split, and how it is cut into sliding windows."""

    split: HeldOut
    window_and_stride: tuple[int, int]
    sha256: str


@dataclass(init=False, eq=False)
class ScoringBatch:
    """Some windows of a held-out text. Each token that is no repeat is a target exactly once."""

    # `self.log` weights a batch by the length of the tensors in its fields, so this is the only
    # field. With it, the mean cross-entropy of each batch logs as the exact loss. It is a multiple
    # of the number of ranks, because Lightning rounds down their mean weight.
    weight: Tensor  # [scored tokens * ranks, 0]

    def __init__(self, text: HeldOutText, spans: Spans, world_size: int) -> None:
        self.text, self.spans = text, spans
        self.device: torch.device | str = "cpu"
        counted = sum(int(text.split.counted[first:end].sum()) for _, first, end in spans.tolist())
        self.weight = torch.empty(counted * world_size, 0)

    @property
    def inputs(self) -> Tensor:  # [windows, time], padded on the right
        split = self.text.split
        _, inputs, _, _ = span_arrays(split.tokens, self.spans, split.tokenizer.start_id)
        return torch.from_numpy(inputs).to(self.device)

    @property
    def targets(self) -> Tensor:  # [windows, time], NOT_SCORED for context, repeats and padding
        split = self.text.split
        positions, _, targets, scored = span_arrays(split.tokens, self.spans, 0)
        scored[scored.nonzero()] = split.counted[positions]
        return torch.from_numpy(np.where(scored, targets, NOT_SCORED)).to(self.device)

    def to(self, device: torch.device | str) -> Self:
        self.device = device
        return self


@dataclass
class ScoringLoader:
    text: HeldOutText
    batches: list[Spans]
    world_size: int

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[ScoringBatch]:
        return (ScoringBatch(self.text, spans, self.world_size) for spans in self.batches)


def shard_spans(spans: Spans, rows: int, rank: int, world_size: int) -> list[Spans]:
    """Return one rank's batches of about `rows` spans. All ranks get equally many, none empty.

    Lightning's sampler would even out the ranks by scoring some text twice.
    """
    while len(spans) < world_size:  # two ranks then read one window, and each scores a half
        index = int(np.argmax(spans[:, END] - spans[:, FIRST]))
        start, first, end = spans[index]
        middle = (first + end) // 2
        halves = np.array([[start, first, middle], [start, middle, end]])
        spans = np.concatenate([spans[:index], halves, spans[index + 1 :]])
    size = rows * world_size
    batches = np.split(spans, range(size, len(spans) - world_size + 1, size))
    return [each[rank::world_size] for each in batches]
