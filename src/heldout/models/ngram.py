"""Scores and samples with n-gram tables, through the `LanguageModel` protocol, without torch."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.data.tokenizers.base import Packed, Tokenizer
from heldout.models.gate import Floats
from heldout.models.ngram_counts import NgramSettings, Table, build_tables
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import array_files
from heldout.support.hash_index import HashIndex, find
from heldout.support.machine import available_memory

# An order gets a hash table once its searches have cost as much as building one would.
_KEYS_PER_SEARCH = 20
_ROOM_PER_KEY = 64  # in bytes, of which the tables take up to 24
# In place of a context's index: training never saw it, or the text or sentence is not that long.
_UNSEEN, _TOO_LONG = -1, -2
_THIS_AND_NEXT = np.array([[0], [1]])


class NgramModel:
    """A smoothed n-gram model. `tables` holds one table for each order, from unigrams up."""

    window = 1 << 16
    max_window: int | None = None
    ignores_window = True
    batch_tokens = 1 << 18
    starts_every_window: bool | None = None

    def __init__(self, tables: list[Table], tokenizer: Tokenizer, settings: NgramSettings) -> None:
        self.tables, self.tokenizer, self.settings = tables, tokenizer, settings
        self.stride = self.window - settings.order + 1
        self._hash_indexes: dict[int, HashIndex | None] = {}  # each order's, once it pays
        self._look_ups = Counter[int]()

    @staticmethod
    def train(
        tokens: Ids,
        tokenizer: Tokenizer,
        settings: NgramSettings,
        sources: Sequence[tuple[int, float]] = (),
    ) -> "NgramModel":
        """Count all of `tokens`. Weighted `sources` give each one's length and share."""
        return NgramModel(build_tables(tokens, tokenizer, settings, sources), tokenizer, settings)

    @staticmethod
    def load(description: Mapping[str, Any], weights: bytes, tokenizer: Tokenizer) -> "NgramModel":
        settings = NgramSettings(**description["arguments"])
        arrays = array_files.views_of(weights)
        tables = [
            Table(*(arrays[f"{order}.{field}"] for field in Table._fields))
            for order in range(1, settings.order + 1)
        ]
        return NgramModel(tables, tokenizer, settings)

    def description(self) -> dict[str, Any]:
        return {"kind": "ngram", "arguments": dataclasses.asdict(self.settings)}

    def weight_parts(self) -> list[memoryview]:
        """Return the contents of model.safetensors in parts, which share the tables' memory."""
        arrays: dict[str, Any] = {}
        for order, table in enumerate(self.tables, 1):
            arrays |= {f"{order}.{field}": array for field, array in table._asdict().items()}
        return array_files.parts_of(arrays)

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self._score(inputs, targets)[scored.ravel()]

    def log_probs_of_texts(self, texts: Packed) -> LogProbs:
        """Return every token's log-probability, with each text scored alone."""
        starts = texts.bounds[texts.bounds < len(texts.values)]
        inputs = np.concatenate([[0], texts.values[:-1]], dtype=np.int64)
        inputs[starts] = self.tokenizer.start_id
        return self._score(inputs[None], texts.values[None], starts=starts)

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """Return log-probabilities, and gate features made from each order's backoff weight."""
        weights = np.ones((self.settings.order - 1, inputs.size))  # 1 after an unseen context
        log_probs = self._score(inputs, targets, backoffs_out=weights)
        return np.vstack([log_probs, self._features(weights)]).T[scored.ravel()]

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        weights = np.ones(state.shape)
        for own, table, contexts in zip(weights, self.tables[1:], state, strict=True):
            own[contexts >= 0] = table.backoffs[contexts[contexts >= 0]]
        return self._features(weights).T

    def _features(self, weights: Floats) -> Floats:
        """Map each order's backoff weights [order - 1, n] to gate features [order, n]."""
        seen_contexts = (weights < 1).sum(0) / self.settings.order
        return np.vstack([seen_contexts, np.log(weights + 1e-3) / -2])

    def _score(
        self, inputs: Ids, targets: Ids, starts: Ids | int = 0, backoffs_out: Floats | None = None
    ) -> LogProbs:
        """Return every position's log-probability, and fill `backoffs_out` [order - 1, n]."""
        size, unigrams, smoothing = self.tokenizer.size, self.tables[0], self.settings.smoothing
        # The rows are laid end to end. A context reaches neither across them nor across sentences.
        has_context = inputs != (self.tokenizer.start_id if self.tokenizer.kind == "word" else -1)
        has_context[:, starts] = False
        has_context = np.append(has_context, False)
        targets = targets.ravel()
        probs = (unigrams.weights + np.float64(unigrams.backoffs[0]) / size).take(targets)
        # The positions whose context was seen in training, and the indices of those contexts.
        # Each order has fewer of them, which is where most of the speed comes from.
        at: Ids | slice = slice(None)
        contexts = inputs.ravel()
        # Whether a position has a context of this order's length, seen or not.
        is_long_enough, found = np.ones(len(targets), bool), np.zeros(0, int)
        for order, table in enumerate(self.tables[1:], 2):
            backoffs = table.backoffs.take(contexts)
            if isinstance(at, slice):
                found, indices = self._look_up(order, contexts * size + targets)
            else:  # an n-gram can only have been seen if it was without its first token too
                has_suffix = np.zeros(len(targets), bool)
                has_suffix[found] = True
                tried = np.flatnonzero(has_suffix.take(at))
                found = at.take(tried)
                wanted = contexts.take(tried) * size + targets.take(found)
                hits, indices = self._look_up(order, wanted)
                found = found.take(hits)
            if smoothing == "kneser-ney":
                probs[at] *= backoffs
            else:
                probs[is_long_enough] = (smoothing != "mle") / size
                probs[at] = backoffs.astype(np.float64) / size
                is_long_enough = np.roll(is_long_enough, 1) & has_context[:-1]
            probs[found] += table.weights.take(indices)
            if backoffs_out is not None:
                backoffs_out[order - 2, at] = backoffs
            # The n-gram that ends in one target is the context of the next.
            continues = np.flatnonzero(has_context[1:].take(found))
            at, contexts = found.take(continues) + 1, indices.take(continues)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(probs))

    def _look_up(self, order: int, wanted: Ids) -> tuple[Ids, Ids]:
        """Return what `find` does, through a hash table if it pays and there is room for one."""
        keys = self.tables[order - 1].keys
        self._look_ups[order] += len(wanted)
        pays = 0 < len(keys) < _KEYS_PER_SEARCH * self._look_ups[order]
        if pays and order not in self._hash_indexes:
            self._hash_indexes[order] = None  # so that another thread does not build it too
            if _ROOM_PER_KEY * len(keys) < available_memory():
                self._hash_indexes[order] = HashIndex(keys, slots_per_key=2)
        index = self._hash_indexes.get(order)
        return index.find(wanted) if index else find(keys, wanted)

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        """The state is the index of each order's context, [order - 1, rows]."""
        size, smoothing = self.tokenizer.size, self.settings.smoothing
        if state is None:
            state = np.full((self.settings.order - 1, len(tokens)), _TOO_LONG)
        for column in tokens[:, -self.settings.order :].T:
            state = self._contexts_after(state, column)
        # From the highest order down, `scales` is the share that is left for the orders below.
        counted, scales, parts = state.copy(), np.ones(len(tokens)), []
        lowest = self.tables[0].weights + self.tables[0].backoffs[0] / size  # [vocabulary]
        if smoothing != "kneser-ney" and len(state):  # only the longest context counts
            lowest[:] = 1 / size
            counted[:-1][state[1:] != _TOO_LONG] = _TOO_LONG
            scales[(counted == _UNSEEN).any(0)] = smoothing != "mle"
        for table, contexts in zip(self.tables[:0:-1], counted[::-1], strict=True):
            if len(rows := (contexts >= 0).nonzero()[0]):
                seen, own = contexts[rows], scales[rows]
                # The n-grams that go on from one context are neighbours in the table.
                low, high = table.keys.searchsorted((seen + _THIS_AND_NEXT) * size)
                counts = high - low
                indices = (high - counts.cumsum()).repeat(counts)
                indices += np.arange(len(indices))
                places = table.keys.take(indices) + ((rows - seen) * size).repeat(counts)
                parts.append((places, table.weights.take(indices) * own.repeat(counts)))
                scales[rows] = own * table.backoffs[seen]
        # There are only two passes over [rows, vocabulary], in float32 unless it would underflow.
        dtype = np.float32 if scales.min() > 1e-25 else np.float64
        probs = scales.astype(dtype)[:, None] * lowest
        for places, weights in parts:
            np.add.at(probs.ravel(), places, weights.astype(dtype))
        with np.errstate(divide="ignore"):
            return np.log(probs, out=probs), state

    def _contexts_after(self, contexts: Ids, tokens: Ids) -> Ids:
        """Return the state after one more token [rows]."""
        after = np.concatenate([tokens[None], contexts])[:-1]
        wanted = after[1:] * self.tokenizer.size + tokens
        for own, table, keys in zip(after[1:], self.tables[1:], wanted, strict=False):
            indices = table.keys.searchsorted(keys)
            is_found = table.keys.searchsorted(keys, "right") > indices
            own[:] = np.where(is_found, indices, np.minimum(own, _UNSEEN))
        if self.tokenizer.kind == "word":
            after[1:, tokens == self.tokenizer.start_id] = _TOO_LONG
        return after

    def select_rows(self, state: Any, rows: list[int]) -> Any:
        return state[:, rows]
