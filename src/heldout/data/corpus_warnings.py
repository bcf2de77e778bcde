"""Warnings about a corpus whose text or tokenizer would make a perplexity mislead."""

import re

import numpy as np

from heldout.data import overlap, shuffling
from heldout.data.corpus import Corpus
from heldout.data.files import text
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.support.errors import log

_BYTES_OF_A_SUSPICIOUS_WORD = 30
_SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 1_000_000, 100_000  # what the warnings look at
_SENTENCE_MARKER = re.compile(r"<[/|]?\w+\|?>|\[(/?s|[bes]os|start|end|cls|sep)\]", re.IGNORECASE)


def warn_of_flaws(corpus: Corpus) -> None:
    """Warn of whatever in the text or the tokenizer would make a perplexity mislead."""
    for name, share in corpus.overlaps().items():
        if share >= overlap.WARNING_FRACTION:
            log.warning(
                "%.0f%% of the %s text also occurs in the training text, so its perplexity "
                "rewards memorising. Remove the duplicates, or name clean splits with "
                "data.validation=FILE.",
                100 * share,
                name,
            )
    data = corpus.data_settings
    may_be_sorted = data.name in ("custom", "hub") and not data.shuffle
    if may_be_sorted and (in_order := shuffling.sorted_share(corpus.splits["train"].path)):
        log.warning(
            "The lines look sorted: %.0f%% follow the one before in alphabetical order. A net "
            "then predicts each from its neighbour, which flatters it. If they are separate "
            "items, add data.shuffle=true.",
            100 * in_order,
        )
    if corpus.tokenizer.kind == "word":
        _warn_of_few_spaces(corpus)
        _warn_of_sentence_markers(corpus)
    if isinstance(corpus.tokenizer, PretrainedTokenizer):
        _warn_of_misread_text(corpus, corpus.tokenizer)


def _warn_of_misread_text(corpus: Corpus, tokenizer: PretrainedTokenizer) -> None:
    for name in ("train", "validation"):  # their tokens may have come from the cache
        tokenizer.checks.warn_of_markers(text.read_verbatim(corpus.splits[name].path))
    sample = next(text.read_verbatim(corpus.splits["train"].path), "")[:_SAMPLE_CHARACTERS]
    tokenizer.is_lossless(sample, tokenizer.encode(sample))  # it warns if text is lost


def _warn_of_sentence_markers(corpus: Corpus) -> None:
    sample, vocabulary = corpus.train[:_SAMPLE_TOKENS], corpus.tokenizer.vocabulary
    is_line_end = np.concatenate([[True], sample == corpus.tokenizer.start_id, [True]])
    at_line_edges = sample[is_line_end[:-2] | is_line_end[2:]]
    lines = np.count_nonzero(is_line_end[:-2] & ~is_line_end[1:-1])  # that are not empty
    ids, counts = np.unique(at_line_edges, return_counts=True)
    frequent = set(ids[counts > lines / 2].tolist()) - {corpus.tokenizer.unknown_id}
    words = sorted(
        (each for each, i in vocabulary.items() if i in frequent),
        key=lambda each: np.argmax(at_line_edges == vocabulary[each]),
    )
    if found := list(filter(_SENTENCE_MARKER.fullmatch, words)):
        log.warning(
            "Most lines are marked with %s, which the word tokenizer counts as ordinary words. "
            "They are nearly certain, so they flatter the perplexity. Remove them from the "
            "text: heldout adds its own token at each line end.",
            " and ".join(found),
        )


def _warn_of_few_spaces(corpus: Corpus) -> None:
    share_of_words = float(np.mean(corpus.train[:_SAMPLE_TOKENS] != corpus.tokenizer.start_id))
    words = max(1.0, share_of_words * len(corpus.train))
    if corpus.splits["train"].bytes / words > _BYTES_OF_A_SUSPICIOUS_WORD:
        log.warning(
            "This text has few spaces, so the word tokenizer takes whole phrases for words. "
            "Use tokenizer=char or tokenizer=bpe."
        )
