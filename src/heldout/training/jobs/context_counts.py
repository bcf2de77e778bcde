"""`context_mixing`: saves the counts of the training text from which `--adapt` starts."""

from heldout.data.corpus import Corpus
from heldout.runs.folder import Run
from heldout.support.errors import log, require
from heldout.training.config.settings import Settings
from heldout.training.jobs.ngram import tokens_to_count
from heldout.training.signals import stopping_at_once

# For each minute of a time budget: the tokens that are counted, and those on which the network that
# reads the counts is trained. Together they take up to a tenth of that minute on two slow cores.
_COUNTED_PER_MINUTE, _TRAINED_PER_MINUTE = 500_000, 35_000
_MINUTES_WITHOUT_A_BUDGET = 2
_LEAST_TOKENS = 1000
BUDGET_SHARE = 0.08  # a single net is planned before the counting, and leaves it this share


def is_wanted(settings: Settings, corpus: Corpus) -> bool:
    """Tell whether the run is to have the counts, and refuse a request that cannot be met."""
    is_automatic = settings.context_mixing == "auto"
    if not settings.context_mixing or (is_automatic and settings.model_kind != "mixture"):
        return False
    from heldout.models.adaptive.context_mixing.counts import MAX_VOCAB_SIZE

    tokenizer = corpus.tokenizer
    has_few_characters = tokenizer.kind == "char" and tokenizer.size <= MAX_VOCAB_SIZE
    is_possible = has_few_characters and len(corpus.train) >= _LEAST_TOKENS
    require(
        is_possible or is_automatic,
        f"context_mixing=true needs tokenizer=char, a vocabulary of at most {MAX_VOCAB_SIZE} and "
        f"{_LEAST_TOKENS:,} training tokens. This run has a {tokenizer.kind} tokenizer, a "
        f"vocabulary of {tokenizer.size:,} and {len(corpus.train):,} tokens. Leave it out.",
    )
    return is_possible


def add_to_finished_run(run: Run, settings: Settings, corpus: Corpus) -> None:
    if not run.has_context_model and is_wanted(settings, corpus):
        with run.locked():
            save(run, settings, corpus)


@stopping_at_once()
def save(run: Run, settings: Settings, corpus: Corpus) -> None:
    from heldout.models.adaptive.context_mixing.context_model import (
        MAX_COUNTED_TOKENS,
        ContextModel,
    )

    log.info(
        "Saving counts of the text for `eval --adapt`. To skip this, set context_mixing=false."
    )
    tokenizer, minutes = corpus.tokenizer, settings.length.minutes or _MINUTES_WITHOUT_A_BUDGET
    counted, trained = (
        max(_LEAST_TOKENS, round(minutes * each))
        for each in (_COUNTED_PER_MINUTE, _TRAINED_PER_MINUTE)
    )
    counted, trained = min(counted, MAX_COUNTED_TOKENS), min(trained, MAX_COUNTED_TOKENS // 2)
    tokens = tokens_to_count(corpus, counted)[-counted:].astype("int64")
    texts = tokenizer.decode_each([[token] for token in range(tokenizer.size)])
    run.write_context_model(ContextModel.train(tokens, texts, trained).to_bytes())
