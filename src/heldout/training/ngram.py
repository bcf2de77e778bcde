"""Counts an n-gram model. This needs neither torch nor Lightning."""

import time

from heldout.config import Config
from heldout.data.corpus import Corpus
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.plan import Plan
from heldout.runs.folder import Run
from heldout.runs.record import Cost, Training
from heldout.support import schema
from heldout.support.errors import log
from heldout.training.results import Trained, tokens_to_count


def ngram_settings(config: Config) -> NgramSettings:
    if config.trainer.others:  # they have no effect here, but a misspelt one is still wrong
        from heldout.training.trainer import require_known_arguments

        require_known_arguments(config.trainer)
    return schema.build(NgramSettings, config.model_arguments, "model.")


class NgramFit:
    """Counting is all of the work. It is done at once, so that a refusal leaves no folder."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self.plan, settings = Plan(config), ngram_settings(config)
        if corpus.is_weighted:
            log.info("An n-gram model ignores the sources' weights, and counts each text once.")
        tokens, started = tokens_to_count(corpus, settings.max_tokens), time.perf_counter()
        self._model = NgramModel.train(tokens, corpus.tokenizer, settings)
        self._cost = Cost(
            train_tokens=len(corpus.train[-(settings.max_tokens or 0) :]),
            train_seconds=round(time.perf_counter() - started, 3),
        )

    def fit(self, run: Run | None) -> Trained | None:
        if run is None:
            return None
        run.write_model(self._model.description(), self._model.weight_parts())
        with run.updating() as record:
            sizes = [len(table.keys) for table in self._model.tables]
            record.training = Training(ngrams=sizes, device="cpu")
            record.set_cost(self._cost)
        return Trained(self._model)
