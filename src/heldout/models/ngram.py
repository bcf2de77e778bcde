"""An n-gram model as a `LanguageModel`. NumPy only."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from heldout.data.tokenizer import Tokenizer
from heldout.models.ngram_counts import NgramSettings, Table, build_tables
from heldout.scoring.model import Ids, LogProbs, Mask


class NgramModel:
    max_window: int | None = None
    ignores_window = True
    batch_tokens = 1 << 18
    precision = "float32"

    def __init__(self, tables: list[Table], tokenizer: Tokenizer, settings: NgramSettings) -> None:
        self.tables, self.tokenizer, self.settings = tables, tokenizer, settings
        self.window = 1 << 16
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

    def cued_log_probs(self, inputs: Ids, targets: Ids, scored: Mask) -> LogProbs:
        """The cues are what each order leaves to the one below: all, after an unseen context."""
        left: list[LogProbs] = []
        log_probs = self._read(inputs, targets, scored, left)
        known = sum((each < 1 for each in left), np.zeros(len(log_probs))) / self.settings.order
        return np.stack([log_probs, known, *(np.log(each + 1e-3) / -2 for each in left)], axis=1)

    def next_cues(self, log_probs: LogProbs, state: Any) -> LogProbs:
        inputs, targets = np.array([state]), np.array([[*state[1:], 0]])
        return self.cued_log_probs(inputs, targets, np.ones(inputs.shape, bool))[-1, 1:]

    def _read(
        self, inputs: Ids, targets: Ids, scored: Mask, left: list[LogProbs] | None
    ) -> LogProbs:
        size, unigrams = self.tokenizer.size, self.tables[0]
        probs = unigrams.weights[targets] + np.float64(unigrams.backoffs[0]) / size
        contexts = inputs  # the number of each position's context, or -1 if it was never seen
        # Whether a context this long fits after the start of the text or sentence.
        fits = np.ones(inputs.shape, bool)
        for table in self.tables[1:]:
            seen = contexts >= 0
            numbers = np.full(inputs.shape, -1)
            numbers[seen] = _find(table.keys, contexts[seen] * size + targets[seen])
            weights = _take(table.weights, numbers, 0.0)
            backoffs = _take(table.backoffs, contexts, float(self.settings.smoothing != "mle"))
            lower = probs if self.settings.smoothing == "kneser-ney" else 1 / size
            probs = np.where(fits, weights + backoffs * lower, probs)
            if left is not None:
                left.append(np.where(fits, backoffs, 1)[scored])
            # The n-gram that ends in one target is the context of the next.
            contexts = np.pad(numbers[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
            fits = np.pad(fits[:, :-1], ((0, 0), (1, 0)))
            if self.tokenizer.kind == "word":
                fits &= inputs != self.tokenizer.start_id
        with np.errstate(divide="ignore"):
            return np.log(probs[scored])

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
        number = ngram[0]
        for table, token in zip(self.tables[1:], ngram[1:], strict=False):
            # An unseen prefix (-1) makes a negative key, which is never found.
            [number] = _find(table.keys, np.array([number * self.tokenizer.size + token]))
        return int(number)


def _find(keys: Ids, wanted: Ids) -> Ids:
    """The index of each wanted key, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[places] == wanted, places, -1)


def _take(values: LogProbs, numbers: Ids, missing: float) -> LogProbs:
    result = np.full(numbers.shape, missing)
    result[numbers >= 0] = values[numbers[numbers >= 0]]
    return result
