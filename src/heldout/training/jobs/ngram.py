"""Counts an n-gram model."""

from contextlib import AbstractContextManager, nullcontext

from heldout.data.corpus import Corpus
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.runs.folder import Run
from heldout.scoring.model import LanguageModel
from heldout.support import schema
from heldout.training.budget.clock import Clock
from heldout.training.config.settings import Settings


class NgramJob:
    ranks = 1

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._own = schema.build(NgramSettings, settings.model_arguments, "model.")
        if settings.trainer.others:  # they have no effect here, but a misspelt one is still wrong
            from heldout.training.trainer import check_names

            check_names(settings.trainer)

    def prepare(self, corpus: Corpus) -> None:
        self.model = NgramModel.train(corpus.train, corpus.tokenizer, self._own)

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def fit(self, run: Run | None) -> tuple[LanguageModel, None]:
        if run is not None:
            sizes = [len(table.keys) for table in self.model.tables]
            run.update_meta(training={"ngrams": sizes, "device": "cpu"})
            run.write_model(self.model.description(), self.model.weights())
            if self.settings.budget.minutes:
                Clock(0, self.settings.invocation.started, run).save()
        return self.model, None
