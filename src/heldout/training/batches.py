"""The batches that `TextDataModule` serves, their order, and the loaders that yield them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from heldout.data.tokenizers.base import Ids
from heldout.nets.tensors import to_device
from heldout.plan import steps_per_epoch
from heldout.scoring.held_out import HeldOut
from heldout.scoring.scorer import END, FIRST, Spans, span_arrays
from heldout.support.errors import HeldoutError, require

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


# The order of training batches is a pure function of the seed, the epoch and the step. So a run
# resumes from Lightning's counters alone, and any number of ranks sees the same batches.

# A recurrent net reads about this many consecutive tokens of a source before its row moves on.
_RECURRENT_PASSAGE_TOKENS = 2048
# A source with more passages is shuffled in a way that takes less memory for each.
_MANY_PASSAGES = 1 << 16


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
        self.steps_per_epoch = steps_per_epoch(tokens, sequences_per_step * context)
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


class WeightedBatchOrder(BatchOrder):
    """Divides the rows of each step among the sources, in proportion to their shares.

    A row holds a passage of one source. That is a single window, or for a recurrent net several
    consecutive windows, which the row reads over as many steps. Each source supplies its passages
    in shuffled order, and repeats none until it has supplied them all. An epoch has as many steps
    as it would have without weights, and the sources carry on across epochs.
    """

    def __init__(
        self,
        spans: Mapping[str, tuple[int, int]],
        shares: Mapping[str, float],
        context: int,
        sequences_per_step: int,
        sequential: bool,
        seed: Sequence[int],
    ) -> None:
        """`spans` holds each source's first token and its end, in the order of the text."""
        for name, (start, end) in spans.items():
            require(end > start, f"The source {name} gives no training tokens. Leave it out.")
        self._names, self._shares = list(spans), [shares[name] for name in spans]
        self._firsts, ends = np.array(list(spans.values())).T
        self._sizes = ends - self._firsts
        super().__init__(int(ends[-1]), context, sequences_per_step, sequential, seed)
        longest = min(_RECURRENT_PASSAGE_TOKENS // context, self.steps_per_epoch)
        self._steps_per_passage = max(1, longest) if sequential else 1
        self._passes: dict[int, tuple[int, Ids]] = {}  # each large source's last, and its order

    def starts(self, epoch: int, steps: range | None = None) -> Ids:  # [steps, sequences_per_step]
        in_run = epoch * self.steps_per_epoch + np.array(steps or range(self.steps_per_epoch))
        # In each round, every row reads one passage.
        rounds, windows_read = np.divmod(in_run, self._steps_per_passage)
        supplied = self._passages_before(np.arange(rounds[0], rounds[-1] + 2))
        counts = np.diff(supplied, axis=0)  # [rounds, sources]
        source_of = np.repeat(np.arange(counts.size) % len(self._names), counts.ravel())
        starts = np.empty(len(source_of), np.int64)
        for source, (first, end) in enumerate(zip(supplied[0], supplied[-1], strict=True)):
            starts[source_of == source] = self._passage_starts(source, int(first), int(end))
        starts = starts.reshape(-1, self.sequences_per_step)[rounds - rounds[0]]
        return self.advance(starts, windows_read[:, None] * self.context)

    def advance(self, positions: Ids, distances: Ids) -> Ids:
        """Return the positions that lie further on. Each source wraps around at its own end."""
        source = np.searchsorted(self._firsts, positions, side="right") - 1
        first = self._firsts[source]
        return np.asarray(first + (positions - first + distances) % self._sizes[source])

    def tokens_by_source(self, steps: int) -> dict[str, int]:
        """Return how many tokens of each source the first `steps` steps train on."""
        rounds, windows_read = divmod(steps, self._steps_per_passage)
        finished, begun = self._passages_before(np.array([rounds, rounds + 1]))
        windows = finished * self._steps_per_passage + (begun - finished) * windows_read
        return dict(zip(self._names, (windows * self.context).tolist(), strict=True))

    def _passages_before(self, rounds: Ids) -> Ids:  # [rounds, sources]
        """Return how many passages each source has supplied before each of these rounds.

        Each source takes its share of what the earlier ones left. So the counts add up exactly and
        never fall from one round to the next, and rounding errors do not accumulate over the run.
        """
        left, counts = rounds * self.sequences_per_step, []
        for index, share in enumerate(self._shares):
            counts.append(np.round(left * (share / sum(self._shares[index:]))).astype(np.int64))
            left = left - counts[-1]
        return np.stack(counts, axis=1)

    def _passage_starts(self, source: int, first: int, end: int) -> Ids:
        """Return where a source's passages start, from its `first` in the run to before `end`."""
        size, length = int(self._sizes[source]), self._steps_per_passage * self.context
        per_pass = max(1, size // length)
        passes = np.arange(first // per_pass, -(-end // per_pass))
        bits = np.random.PCG64([*self.seed, source])
        random = np.random.Generator(bits)
        origin = int(random.random() * size)
        if per_pass > _MANY_PASSAGES:
            starts = np.arange(first, end)
            for number in passes.tolist():
                own = starts[max(0, number * per_pass - first) : (number + 1) * per_pass - first]
                own[:] = self._starts_in_pass(source, number, own % per_pass, per_pass)
            return np.asarray(self._firsts[source] + (origin + starts) % size)
        # Each float takes one draw of the generator, so the earlier passes can be skipped.
        bits.advance(first // per_pass * (per_pass + 1))
        draws = random.random((len(passes), per_pass + 1))
        # A pass begins where the one before ended, and is shifted so that its windows are new ones.
        shifts = (draws[:, :1] * self.context).astype(np.int64)
        passages = passes[:, None] * per_pass + draws[:, 1:].argsort(axis=1)
        starts = (origin + shifts + passages * length).ravel()[first % per_pass :][: end - first]
        return np.asarray(self._firsts[source] + starts % size)

    def _starts_in_pass(self, source: int, number: int, places: Ids, per_pass: int) -> Ids:
        """Return where the passages at these places in one pass over a large source start."""
        random = np.random.default_rng([*self.seed, source, number + 1])
        shift = int(random.integers(self.context))
        if self._passes.get(source, [None])[0] != number:
            self._passes.pop(source, None)  # so that two orders are never in memory together
            self._passes[source] = number, permutation(per_pass, random)
        passages = number * per_pass + self._passes[source][1][places].astype(np.int64)
        return np.asarray(shift + passages * self._steps_per_passage * self.context)


# The loaders.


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
