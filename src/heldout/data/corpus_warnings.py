"""Warnings about a corpus whose text or tokenizer would make a perplexity mislead."""

import re
from collections.abc import Mapping

import numpy as np

from heldout.data import composition, overlap, shuffling
from heldout.data.corpus import Corpus, overlaps_with
from heldout.data.files import text
from heldout.data.settings import DataSettings
from heldout.data.texts import Split
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.support.errors import log

_BYTES_OF_A_SUSPICIOUS_WORD = 30
_MAX_IMBALANCE = 0.25
_SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 1_000_000, 100_000  # what the warnings look at
_SENTENCE_MARKER = re.compile(r"<[/|]?\w+\|?>|\[(/?s|[bes]os|start|end|cls|sep)\]", re.IGNORECASE)
_OTHER_SPLIT_CAVEAT = (
    " But keep this split if the run in init_from trained on this text, because another split "
    "would hold out text that the model has already seen."
)


def warn_of_flaws(corpus: Corpus, has_parent: bool = False) -> None:
    """Warn of whatever in the text or the tokenizer would make a perplexity mislead.

    `has_parent` says that the model starts from a run, which may have trained on this text.
    """
    if sources := corpus.data_settings.named_sources():
        _warn_of_leaks_across_sources(corpus.splits)
        for name, splits in composition.splits_by_source(corpus.splits).items():
            _warn_of_order(sources[name], splits, name, has_parent)
    else:
        _warn_of_leaks(corpus)
        _warn_of_order(corpus.data_settings, corpus.splits, None, has_parent)
    if corpus.tokenizer.kind == "word":
        _warn_of_few_spaces(corpus)
        _warn_of_sentence_markers(corpus)
    if isinstance(corpus.tokenizer, PretrainedTokenizer):
        _warn_of_misread_text(corpus, corpus.tokenizer)


def _warn_of_leaks(corpus: Corpus) -> None:
    for name, share in corpus.overlaps().items():
        if share >= overlap.WARNING_FRACTION:
            log.warning(
                "%.0f%% of the %s text also occurs in the training text, so its perplexity "
                "rewards memorising. Remove the duplicates, or name clean splits with "
                "data.validation=FILE.",
                100 * share,
                name,
            )


def _warn_of_leaks_across_sources(splits: Mapping[str, Split]) -> None:
    """Check each source alone, because a small one's leak would be lost in the whole."""
    train = splits["train"]
    for name in (each for each in splits if each != "train"):
        held_out = splits[name].by_source
        shares = overlaps_with(train, held_out)
        leaked = {k: held_out[k] for k, v in shares.items() if v >= overlap.WARNING_FRACTION}
        if not leaked:
            continue
        found = {origin: overlaps_with(each, leaked) for origin, each in train.by_source.items()}
        for source in leaked:
            _, origin = max((each[source], origin) for origin, each in found.items())
            log.warning(
                "%.0f%% of the %s text of %s also occurs in the training text, most of all in %s. "
                "Its perplexity therefore rewards memorising. Remove the duplicates.",
                *(100 * shares[source], name, source),
                "its own" if origin == source else f"that of {origin}",
            )


def _warn_of_order(
    data: DataSettings, splits: Mapping[str, Split], source: str | None, has_parent: bool
) -> None:
    """Warn where the order of a text's lines or files makes its validation loss mislead."""
    if data.name not in ("custom", "hub") or data.shuffle:
        return
    of_source, section = (f" of {source}", f"+data.sources.{source}") if source else ("", "data")
    caveat = _OTHER_SPLIT_CAVEAT if has_parent else ""
    if in_order := shuffling.sorted_share(splits["train"].path):
        log.warning(
            "The lines%s look sorted: %.0f%% follow the one before in alphabetical order. A net "
            "can then predict each line from the previous one, which makes its perplexity too "
            "low. If they are separate items, add %s.shuffle=true.%s",
            *(of_source, 100 * in_order, section, caveat),
        )
    if data.split_by == "contiguous" and composition.imbalance(splits) > _MAX_IMBALANCE:
        validation = splits["validation"]
        used, files = np.flatnonzero(validation.file_lengths), validation.files
        log.warning(
            "The contiguous split%s is lopsided: the validation text comes from %s of the %s "
            "files, starting in %s. To hold out a part of every file, set %s.split_by=auto.%s",
            *(of_source, f"{len(used):,}", f"{len(files):,}", files[used[0]].name, section, caveat),
        )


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
            "They are very easy to predict, so they make the perplexity too low. Remove them from "
            "the text: heldout adds its own token at each line end.",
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
