"""The counts of a run's training text, from which `--adapt` starts its context mixing.

The text can be read back from them. So a run records only what to count, and the counts are made in
the cache when they are first needed. With `context_mixing=true`, the run holds them itself.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from heldout.data.cache import cached_bytes
from heldout.data.corpus import Corpus
from heldout.data.texts import Split
from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.runs import leakage
from heldout.runs.folder import CONTEXT_MODEL, Run, model_label
from heldout.runs.record import TrainingCounts
from heldout.support.errors import log, require

if TYPE_CHECKING:  # it needs torch, which an n-gram model does not
    from heldout.models.adaptive.context_mixer import ContextModel

# For each minute of a time budget: the tokens that are counted, and those on which the network that
# reads the counts is trained. Together they take up to a tenth of that minute on two slow cores.
_COUNTED_PER_MINUTE, _TRAINED_PER_MINUTE = 500_000, 35_000
_MINUTES_WITHOUT_A_BUDGET, _LEAST_TOKENS = 2, 1000
SHARE_OF_BUDGET = 0.08  # a single net is planned before the counting, and leaves it this share


def plan(config: Mapping[str, Any], corpus: Corpus) -> TrainingCounts | None:
    """Return what to count for a run, if anything, and refuse a request that cannot be met."""
    setting, kind = config["context_mixing"], model_label(config["model"]["_target_"])
    if not (setting is True or (setting and kind == "mixture")):
        return None
    from heldout.models.adaptive.context_counts import MAX_COUNTED_TOKENS, MAX_VOCAB_SIZE

    tokenizer, total = corpus.tokenizer, len(corpus.train)
    if tokenizer.kind != "char" or tokenizer.size > MAX_VOCAB_SIZE or total < _LEAST_TOKENS:
        require(
            setting is not True,
            f"context_mixing=true needs tokenizer=char, a vocabulary of at most {MAX_VOCAB_SIZE} "
            f"and {_LEAST_TOKENS:,} training tokens. This run has a {tokenizer.kind} tokenizer, a "
            f"vocabulary of {tokenizer.size:,} and {total:,} tokens. Leave it out.",
        )
        return None
    minutes = config["budget"]["minutes"] or _MINUTES_WITHOUT_A_BUDGET
    counted = min(
        max(_LEAST_TOKENS, round(minutes * _COUNTED_PER_MINUTE)), total, MAX_COUNTED_TOKENS
    )
    trained = min(max(_LEAST_TOKENS, round(minutes * _TRAINED_PER_MINUTE)), MAX_COUNTED_TOKENS // 2)
    # Each source gives its last tokens, in proportion to its length.
    spans = [
        [end - (end * counted // total - start * counted // total), end]
        for start, end in corpus.train_sources.values() or [(0, total)]
    ]
    digest = corpus.splits["train"].sha256
    return TrainingCounts(text_sha256=digest, spans=spans, trained_tokens=trained)


def record(run: Run, config: Mapping[str, Any], corpus: Corpus) -> None:
    """Note in the run what to count, and with `context_mixing=true` save the counts in it."""
    with run.updating() as saved:
        planned = saved.training_counts = plan(config, corpus)
    if planned and config["context_mixing"] is True and not run.has_context_model:
        run.write(CONTEXT_MODEL, _count(planned, corpus.train, corpus.tokenizer))


def pass_on(members: Sequence[Run], mixture: Run) -> None:
    """Give a mixture the counts of the first member that has any."""
    if first := next(filter(has_counts, members), None):
        with mixture.updating() as saved:
            saved.training_counts = first.record.training_counts
        if first.has_context_model:
            mixture.write(CONTEXT_MODEL, first.read(CONTEXT_MODEL, bytes))


def has_counts(run: Run) -> bool:
    """Tell whether the run is meant to adapt with counts, whether or not they can be made."""
    return run.has_context_model or (run.exists and run.record.training_counts is not None)


def load(run: Run, tokenizer: Tokenizer) -> "ContextModel | None":
    """Return the counts of a run that `has_counts`, or None if its training text is gone."""
    from heldout.models.adaptive.context_mixer import VERSION, ContextModel

    if run.has_context_model:
        return run.read(CONTEXT_MODEL, ContextModel.from_bytes)
    planned = run.record.training_counts
    assert planned is not None

    def count() -> bytes:
        texts = (e for e in leakage.located_texts_of(run) if e.sha256 == planned.text_sha256)
        if not (path := next(filter(None, (each.path() for each in texts)), None)):
            raise FileNotFoundError
        return _count(planned, Split(path, planned.text_sha256).tokens(tokenizer), tokenizer)

    with suppress(FileNotFoundError):
        key = [VERSION, planned.model_dump(), tokenizer.sha256]
        return ContextModel.from_bytes(cached_bytes("counts", key, count))
    return None


def _count(planned: TrainingCounts, train: Ids, tokenizer: Tokenizer) -> bytes:
    from heldout.models.adaptive.context_mixer import ContextModel

    log.info("Counting the training text for --adapt. This is done once.")
    tokens = np.concatenate([train[start:end] for start, end in planned.spans]).astype(np.int64)
    texts = tokenizer.decode_each([[token] for token in range(tokenizer.size)])
    return b"".join(ContextModel.train(tokens, texts, planned.trained_tokens).to_bytes())
