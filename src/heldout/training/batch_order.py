"""The order of training batches, which is a pure function of the seed, the epoch and the step.

So a run resumes from Lightning's counters alone, and any number of ranks sees the same batches.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from heldout.data.tokenizers.base import Ids
from heldout.plan import steps_per_epoch
from heldout.support.errors import require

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
