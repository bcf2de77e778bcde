"""Counts an n-gram model."""

import time

import numpy as np

from heldout.data.corpus import Corpus
from heldout.data.tokenizers.base import Ids
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.cost import record_cost
from heldout.runs.folder import Run
from heldout.support import schema
from heldout.support.errors import log
from heldout.training.budget.time_budget import TimeBudget
from heldout.training.config.settings import Settings
from heldout.training.jobs.base import Job, TrainedModel


class NgramJob(Job):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._ngram_settings = schema.build(NgramSettings, settings.model_arguments, "model.")
        if settings.trainer.others:  # they have no effect here, but a misspelt one is still wrong
            from heldout.training.trainer import require_known_arguments

            require_known_arguments(settings.trainer)

    def build(self, corpus: Corpus) -> None:
        if corpus.is_weighted:
            log.info("An n-gram model ignores the sources' weights, and counts each text once.")
        tokens = tokens_to_count(corpus, self._ngram_settings.max_tokens)
        # Counting is all of the work. Doing it here leaves no folder behind if it is refused.
        started = time.perf_counter()
        self._model = NgramModel.train(tokens, corpus.tokenizer, self._ngram_settings)
        self._seconds = round(time.perf_counter() - started, 3)
        self._tokens = len(corpus.train[-(self._ngram_settings.max_tokens or 0) :])

    def fit(self, run: Run | None) -> TrainedModel | None:
        if run is None:
            return None
        sizes = [len(table.keys) for table in self._model.tables]
        run.update_meta(training={"ngrams": sizes, "device": "cpu"})
        run.write_model(self._model.description(), self._model.weight_parts())
        record_cost(run, train_tokens=self._tokens, train_seconds=self._seconds)
        if self.settings.length.minutes:
            TimeBudget(self.settings).record_in(run)
        return TrainedModel(self._model)


def tokens_to_count(corpus: Corpus, max_tokens: int | None) -> Ids:
    """Return the training tokens. Under a limit, each named source gives its last ones."""
    total, spans = len(corpus.train), corpus.train_sources.values()
    if not spans or not max_tokens or max_tokens >= total:
        return corpus.train
    sizes = [(end * max_tokens // total - start * max_tokens // total, end) for start, end in spans]
    return np.concatenate([corpus.train[end - size : end] for size, end in sizes])
