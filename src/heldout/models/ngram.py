"""An n-gram model as a `LanguageModel`. NumPy only."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from heldout.data.tokenizers.base import Tokenizer
from heldout.models.ngram_counts import NgramSettings, Table, build_tables, sort_together
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support.slots import Slots

_KEYS_PER_LOOK_UP = 50


class NgramModel:
    max_window: int | None = None
    ignores_window = True
    batch_tokens = 1 << 18
    precision = "float32"
    starts_every_window: bool | None = None

    def __init__(self, tables: list[Table], tokenizer: Tokenizer, settings: NgramSettings) -> None:
        self.tables, self.tokenizer, self.settings = tables, tokenizer, settings
        self.window = 1 << 16
        self._slots: dict[int, Slots] = {}  # by order
        self.stride = self.window - settings.order + 1

    @staticmethod
    def train(tokens: Ids, tokenizer: Tokenizer, settings: NgramSettings) -> "NgramModel":
        sentences = tokenizer.kind == "word"
        tokens = tokens[-(settings.max_tokens or len(tokens)) :]
        tables = build_tables(tokens, tokenizer.size, tokenizer.start_id, sentences, settings)
        return NgramModel(tables, tokenizer, settings)

    @staticmethod
    def load(description: Mapping[str, Any], weights: bytes, tokenizer: Tokenizer) -> "NgramModel":
        settings, arrays = (
            NgramSettings(**description["arguments"]),
            safetensors.numpy.load(weights),
        )
        tables = [
            Table(*(arrays[f"{order}.{field.name}"] for field in dataclasses.fields(Table)))
            for order in range(1, settings.order + 1)
        ]
        return NgramModel(tables, tokenizer, settings)

    def description(self) -> dict[str, Any]:
        return {"kind": "ngram", "arguments": dataclasses.asdict(self.settings)}

    def weights(self) -> bytes:
        return safetensors.numpy.save(
            {
                f"{order}.{name}": array
                for order, table in enumerate(self.tables, 1)
                for name, array in vars(table).items()
            }
        )

    def log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        return self._read(inputs, targets, scored, None)

    def log_probs_of_texts(self, tokens: Ids, starts: Ids) -> LogProbs:
        """Of whole texts laid end to end, which needs no padding."""
        inputs = np.roll(tokens, 1).astype(np.int64)
        inputs[starts] = self.tokenizer.start_id
        return self._read(inputs[None], tokens[None], np.ones(len(tokens), bool), None, starts)

    def log_probs_and_features(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """The cues are what each order leaves to the one below: all, after an unseen context."""
        left: list[LogProbs] = []
        log_probs = self._read(inputs, targets, scored, left)
        known = sum((each < 1 for each in left), np.zeros(len(log_probs))) / self.settings.order
        return np.stack([log_probs, known, *(np.log(each + 1e-3) / -2 for each in left)], axis=1)

    def next_features(self, log_probs: LogProbs, state: Any) -> LogProbs:
        inputs, targets = np.array([state]), np.array([[*state[1:], 0]])
        return self.log_probs_and_features(inputs, targets, np.ones(inputs.shape, bool))[-1, 1:]

    def _read(
        self,
        inputs: Ids,
        targets: Ids,
        scored: Mask,
        left: list[LogProbs] | None,
        starts: Ids | int = 0,
    ) -> LogProbs:
        size, unigrams, smoothing = self.tokenizer.size, self.tables[0], self.settings.smoothing
        # The rows are laid end to end. A context reaches neither across them nor across sentences.
        follows = inputs != (self.tokenizer.start_id if self.tokenizer.kind == "word" else -1)
        follows[:, starts] = False
        follows, targets, wanted = np.append(follows, False), targets.ravel(), scored.ravel()
        probs = (unigrams.weights + np.float64(unigrams.backoffs[0]) / size).take(targets)
        # The positions whose context was seen in training, and the numbers of those contexts.
        # Each order has fewer of them, which is where most of the speed comes from.
        at: Ids | slice = slice(None)
        contexts = inputs.ravel()
        fits = np.ones(len(targets), bool)  # whether there is a context this long, seen or not
        for order, table in enumerate(self.tables[1:], 2):
            hits, numbers = self._look_up(order, contexts * size + targets[at])
            backoffs = table.backoffs.take(contexts)
            found = hits if isinstance(at, slice) else at.take(hits)
            if smoothing == "kneser-ney":
                probs[at] *= backoffs
            else:
                probs[fits] = (smoothing != "mle") / size
                probs[at] = backoffs.astype(np.float64) / size
                fits = np.roll(fits, 1) & follows[:-1]
            probs[found] += table.weights.take(numbers)
            if left is not None:
                shares = np.ones(len(targets))
                shares[at] = backoffs
                left.append(shares[wanted])
            # The n-gram that ends in one target is the context of the next.
            goes_on = np.flatnonzero(follows[1:].take(found))
            at, contexts = found.take(goes_on) + 1, numbers.take(goes_on)
        with np.errstate(divide="ignore"):
            return np.log(probs if wanted.all() else probs[wanted])

    def _look_up(self, order: int, wanted: Ids) -> tuple[Ids, Ids]:
        """What `_find` gives. For many look-ups a hash table is worth its time and memory."""
        keys = self.tables[order - 1].keys
        if order not in self._slots and 0 < len(keys) < _KEYS_PER_LOOK_UP * len(wanted):
            self._slots[order] = Slots(keys, slots_per_key=2)
        if order not in self._slots:
            return _find(keys, wanted)
        numbers, is_shared = self._slots[order].guess(wanted)
        is_found = keys.take(numbers) == wanted
        open_ones = np.flatnonzero(is_shared & ~is_found)
        late, late_numbers = _find(keys, wanted[open_ones])
        is_found[open_ones[late]], numbers[open_ones[late]] = True, late_numbers
        hits = np.flatnonzero(is_found)
        return hits, numbers.take(hits)

    def next_log_probs(self, tokens: Sequence[int], state: Any) -> tuple[LogProbs, Any]:
        recent = [*(state or []), *tokens][-max(1, self.settings.order - 1) :]
        if self.tokenizer.kind == "word" and self.tokenizer.start_id in recent:
            recent = recent[-1 - recent[::-1].index(self.tokenizer.start_id) :]
        size, unigrams = self.tokenizer.size, self.tables[0]
        probs = unigrams.weights + np.float64(unigrams.backoffs[0]) / size
        for length, table in enumerate(self.tables[1 : len(recent) + 1], 1):
            context = self._number(recent[-length:])
            lower = probs if self.settings.smoothing == "kneser-ney" else np.full(size, 1 / size)
            if context < 0:
                probs = lower * (self.settings.smoothing != "mle")
                continue
            low, high = np.searchsorted(table.keys, [context * size, (context + 1) * size])
            probs = lower * table.backoffs[context]
            probs[table.keys[low:high] % size] += table.weights[low:high]
        with np.errstate(divide="ignore"):
            return np.log(probs), recent

    def _number(self, ngram: Sequence[int]) -> int:
        """Or -1, if it was never seen."""
        numbers = np.array(ngram[:1])
        for table, token in zip(self.tables[1:], ngram[1:], strict=False):
            _, numbers = _find(table.keys, numbers * self.tokenizer.size + token)
        return int(numbers[0]) if len(numbers) else -1


def _find(keys: Ids, wanted: Ids) -> tuple[Ids, Ids]:
    """Which of the wanted keys are there, in no order, and the index of each in `keys`."""
    if not len(keys):
        return wanted[:0], wanted[:0]
    # Searches in rising order stay in the processor's cache, and are several times faster.
    wanted, indices = sort_together(wanted, np.arange(len(wanted)))
    places = np.searchsorted(keys, wanted)
    there = np.flatnonzero(keys.take(places, mode="clip") == wanted)
    return indices[there], places[there]
