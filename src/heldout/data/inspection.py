"""Says what a corpus is made of, and warns of whatever in it would make a perplexity mislead."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from heldout.data import overlap
from heldout.data.cache import sample_blocks
from heldout.data.corpus import Corpus
from heldout.data.reading import text
from heldout.data.settings import DataSettings
from heldout.data.texts import Split
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.support.errors import log

_MAX_PARTS = 12
# In prose, plays and code about half of the lines come after the one before in the alphabet.
_MIN_SORTED_SHARE, _MIN_PAIRS = 0.8, 100
_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 1 << 19, 1 << 15  # in which sorted lines are looked for
_BYTES_OF_A_SUSPICIOUS_WORD = 30
_MAX_IMBALANCE = 0.25
_SAMPLE_TOKENS, _SAMPLE_CHARACTERS = 1_000_000, 100_000  # what the warnings look at
_SENTENCE_MARKER = re.compile(r"<[/|]?\w+\|?>|\[(/?s|[bes]os|start|end|cls|sep)\]", re.IGNORECASE)
_OTHER_SPLIT_CAVEAT = (
    " But keep this split if the run in init_from trained on this text, because another split "
    "would hold out text that the model has already seen."
)


@dataclass(frozen=True)
class Part:
    """A file or subfolder of a corpus, or all of its smaller ones together."""

    name: str
    files: int
    shares: dict[str, float]  # of each split's characters
    files_in: dict[str, int]  # how many of its files give text to each split


def splits_by_source(splits: Mapping[str, Split]) -> dict[str, dict[str, Split]]:
    """Return each named source's own splits, or {} for a single text."""
    return {
        source: {name: e.by_source[source] for name, e in splits.items() if source in e.by_source}
        for source in splits["train"].by_source
    }


def parts_of(splits: Mapping[str, Split]) -> list[Part]:
    """Return the parts of a text that was cut from several files, the largest first."""
    files = splits["train"].files
    if len(files) < 2:
        return []
    lengths = {name: split.file_lengths for name, split in splits.items() if split.files}
    total = sum(lengths.values(), np.zeros(len(files), np.int64))
    depth = len(Path(os.path.commonpath(files)).parts)
    groups: dict[str, list[int]] = {}
    for index, file in enumerate(files):
        groups.setdefault(file.parts[depth] + "/" * (len(file.parts) > depth + 1), []).append(index)
    sizes = {name: int(total[indices].sum()) for name, indices in groups.items()}
    names = sorted(groups, key=lambda name: -sizes[name])
    if len(names) > _MAX_PARTS:
        large = [name for name in names[: _MAX_PARTS - 1] if sizes[name] >= total.sum() / 100]
        rest = "all others" if large else "all files"
        groups[rest] = [index for name in names[len(large) :] for index in groups[name]]
        names = [*large, rest]
    return [
        Part(
            name,
            len(groups[name]),
            {k: float(v[groups[name]].sum() / max(1, v.sum())) for k, v in lengths.items()},
            {k: int(np.count_nonzero(v[groups[name]])) for k, v in lengths.items()},
        )
        for name in names
    ]


def warn_of_flaws(corpus: Corpus, has_parent: bool = False) -> None:
    """Warn of whatever in the text or the tokenizer would make a perplexity mislead.

    `has_parent` says that the model starts from a run, which may have trained on this text.
    """
    overlap.warn_of_leaks(corpus.splits)
    if sources := corpus.data_settings.named_sources():
        for name, splits in splits_by_source(corpus.splits).items():
            _warn_of_order(sources[name], splits, name, has_parent)
    else:
        _warn_of_order(corpus.data_settings, corpus.splits, None, has_parent)
    if corpus.tokenizer.kind == "word":
        _warn_of_few_spaces(corpus)
        _warn_of_sentence_markers(corpus)
    if isinstance(corpus.tokenizer, PretrainedTokenizer):
        _warn_of_misread_text(corpus, corpus.tokenizer)


def _warn_of_order(
    data: DataSettings, splits: Mapping[str, Split], source: str | None, has_parent: bool
) -> None:
    """Warn where the order of a text's lines or files makes its validation loss mislead."""
    if data.name not in ("custom", "hub") or data.shuffle:
        return
    of_source, section = (f" of {source}", f"+data.sources.{source}") if source else ("", "data")
    caveat = _OTHER_SPLIT_CAVEAT if has_parent else ""
    if in_order := _sorted_share(splits["train"].path):
        log.warning(
            "The lines%s look sorted: %.0f%% follow the one before in alphabetical order. A net "
            "can then predict each line from the previous one, which makes its perplexity too "
            "low. If they are separate items, add %s.shuffle=true.%s",
            *(of_source, 100 * in_order, section, caveat),
        )
    if data.split_by == "contiguous" and _imbalance(splits) > _MAX_IMBALANCE:
        validation = splits["validation"]
        used, files = np.flatnonzero(validation.file_lengths), validation.files
        log.warning(
            "The contiguous split%s is lopsided: the validation text comes from %s of the %s "
            "files, starting in %s. To hold out a part of every file, set %s.split_by=auto.%s",
            *(of_source, f"{len(used):,}", f"{len(files):,}", files[used[0]].name, section, caveat),
        )


def _sorted_share(path: Path) -> float | None:
    """Return the share of adjacent lines in alphabetical or reverse order, or None if it is low."""
    ascending: list[bool] = []
    for block in sample_blocks(path, _SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES):
        lines = block.decode(errors="ignore").split("\n")[1:-1]
        # Digits are left out, or numbered verses would count as sorted.
        keys = [re.sub(r"[\W\d_]+", "", e).casefold() or e for e in lines if e.strip()]
        ascending += [a < b for a, b in pairwise(keys) if a != b]
    if len(ascending) < _MIN_PAIRS:
        return None
    share = max(sum(ascending), len(ascending) - sum(ascending)) / len(ascending)
    return share if share >= _MIN_SORTED_SHARE else None


def _imbalance(splits: Mapping[str, Split]) -> float:
    """Return how differently training and validation draw on the files, from 0 to 1.

    It is the total variation distance between the files' shares of the two splits.
    """
    if len(splits["train"].files) < 2 or not splits["validation"].bytes:
        return 0.0
    train, validation = splits["train"].file_lengths, splits["validation"].file_lengths
    return float(np.abs(train / max(1, train.sum()) - validation / validation.sum()).sum() / 2)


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
