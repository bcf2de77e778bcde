"""Counts an n-gram model. This needs neither torch nor Lightning."""

import time

import numpy as np

from heldout.config import Config
from heldout.data.corpus import Corpus
from heldout.data.tokenizers.base import Ids
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.plan import Plan
from heldout.runs.folder import Run
from heldout.runs.record import Cost, Training
from heldout.support import schema
from heldout.training.jobs.run_folder import Trained

# A sample of the text is evenly spaced stretches. Each joint makes a few n-grams that it never had.
_MAX_STRETCHES, _MIN_STRETCH_TOKENS = 1000, 250


def ngram_settings(config: Config) -> NgramSettings:
    if config.trainer.others:  # they have no effect here, but a misspelt one is still wrong
        from heldout.training.jobs.trainer import require_known_arguments

        require_known_arguments(config.trainer)
    return schema.build(NgramSettings, config.model_arguments, "model.")


def tokens_to_count(corpus: Corpus, max_tokens: int | None) -> list[Ids]:
    """Return each source's training tokens. Under a limit, each gives the same share of them."""
    total, data = len(corpus.train), corpus.data_settings
    spans, limit, parts = corpus.train_sources.values(), min(total, max_tokens or total), []
    for (start, end), source in zip(
        spans or [(0, total)], data.named_sources().values() or [data], strict=True
    ):
        count = end * limit // total - start * limit // total
        # Where the held-out text follows the training text, the last tokens are the most like it.
        is_followed = source.split_by == "contiguous" or source.name not in ("custom", "hub")
        if is_followed or count == end - start:
            parts.append(corpus.train[end - count : end])
            continue
        stretches = min(_MAX_STRETCHES, count // _MIN_STRETCH_TOKENS + 1)
        taken, passed = (
            np.arange(stretches + 1) * each // stretches for each in (count, end - start - count)
        )
        ranges = zip(start + passed[1:] + taken[:-1], start + passed[1:] + taken[1:], strict=True)
        parts.append(np.concatenate([corpus.train[first:last] for first, last in ranges]))
    return parts


class NgramFit:
    """Counting is all of the work. It is done at once, so that a refusal leaves no folder."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self.plan, settings = Plan(config), ngram_settings(config)
        started = time.perf_counter()
        parts = tokens_to_count(corpus, settings.max_tokens)
        tokens = np.concatenate(parts) if sum(map(len, parts)) < len(corpus.train) else corpus.train
        shares = corpus.shares.values() if corpus.is_weighted else ()
        sources = list(zip(map(len, parts), shares, strict=False))
        self._model = NgramModel.train(tokens, corpus.tokenizer, settings, sources)
        seconds = round(time.perf_counter() - started, 3)
        self._cost = Cost(train_tokens=len(tokens), train_seconds=seconds)

    def fit(self, run: Run | None) -> Trained | None:
        if run is None:
            return None
        run.write_model(self._model.description(), self._model.weight_parts())
        with run.updating() as record:
            sizes = [len(table.keys) for table in self._model.tables]
            record.training = Training(ngrams=sizes, device="cpu")
            record.set_cost(self._cost)
        return Trained(self._model)
