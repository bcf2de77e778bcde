"""Scores and samples with n-gram tables, through the `LanguageModel` protocol, without torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.data.tokenizers.base import Tokenizer
from heldout.models.gate import Floats
from heldout.models.ngram_counts import NgramSettings, Table, build_tables
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support import array_files
from heldout.support.hash_index import HashIndex, find
from heldout.support.machine import available_memory

# An order gets a hash table once it has fewer than this many keys for each look-up in a batch.
_KEYS_PER_LOOK_UP = 50
_ROOM_PER_KEY = 64  # in bytes, of which the tables take up to 24
# In place of a context's index: training never saw it, or the text or sentence is not that long.
_UNSEEN, _TOO_LONG = -1, -2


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
        self._hash_indexes: dict[int, HashIndex] = {}  # each order's, once it is needed

    @staticmethod
    def train(
        tokens: Ids,
        tokenizer: Tokenizer,
        settings: NgramSettings,
        sources: Sequence[tuple[int, float]] = (),
    ) -> "NgramModel":
        """Count all of `tokens`. Weighted `sources` give each one's length and share."""
        sentences = tokenizer.kind == "word"
        tables = build_tables(
            tokens, tokenizer.size, tokenizer.start_id, sentences, settings, sources
        )
        return NgramModel(tables, tokenizer, settings)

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

    def log_probs_of_texts(self, tokens: Ids, starts: Ids) -> LogProbs:
        """Score texts packed end to end, which needs no padding. `starts` holds their offsets."""
        inputs = np.roll(tokens, 1).astype(np.int64)
        inputs[starts] = self.tokenizer.start_id
        return self._score(inputs[None], tokens[None], starts=starts)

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
        is_long_enough = np.ones(len(targets), bool)
        for order, table in enumerate(self.tables[1:], 2):
            hits, indices = self._look_up(order, contexts * size + targets[at])
            backoffs = table.backoffs.take(contexts)
            found = hits if isinstance(at, slice) else at.take(hits)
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
        if order not in self._hash_indexes:
            pays = 0 < len(keys) < _KEYS_PER_LOOK_UP * len(wanted)
            if not pays or _ROOM_PER_KEY * len(keys) > available_memory():
                return find(keys, wanted)
            self._hash_indexes[order] = HashIndex(keys, slots_per_key=2)
        return self._hash_indexes[order].find(wanted)

    def next_log_probs(self, tokens: Ids, state: Any) -> tuple[LogProbs, Any]:
        """The state is the index of each order's context, [order - 1, rows]."""
        size, unigrams, smoothing = self.tokenizer.size, self.tables[0], self.settings.smoothing
        if state is None:
            state = np.full((self.settings.order - 1, len(tokens)), _TOO_LONG)
        for column in tokens[:, -self.settings.order :].T:
            state = self._contexts_after(state, column)
        probs = unigrams.weights + np.full((len(tokens), 1), unigrams.backoffs[0], float) / size
        for table, contexts in zip(self.tables[1:], state, strict=True):
            [rows] = (contexts >= 0).nonzero()
            seen = contexts[rows]
            if smoothing != "kneser-ney":
                probs[contexts == _UNSEEN], probs[rows] = (smoothing != "mle") / size, 1 / size
            probs[rows] *= table.backoffs[seen, None]
            # The n-grams that go on from one context are neighbours in the table.
            low = table.keys.searchsorted(seen * size)
            counts = table.keys.searchsorted((seen + 1) * size) - low
            indices = np.arange(counts.sum()) + (low + counts - counts.cumsum()).repeat(counts)
            probs[rows.repeat(counts), table.keys[indices] % size] += table.weights[indices]
        with np.errstate(divide="ignore"):
            return np.log(probs), state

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
