"""Says what a corpus is made of, and warns of whatever in it would make a perplexity mislead."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from heldout.data.cache import sample_blocks
from heldout.data.corpus import Corpus
from heldout.data.reading import text
from heldout.data.texts import Split
from heldout.data.tokenizers.pretrained import PretrainedTokenizer
from heldout.support.errors import log

_MAX_PARTS = 12
_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 1 << 19, 1 << 15  # what the warnings look at
_LENGTH_OF_A_SUSPICIOUS_WORD = 30  # in bytes, on average


@dataclass(frozen=True)
class Part:
    """A file or subfolder of a corpus, or all of its smaller ones together."""

    name: str
    files: int
    shares: dict[str, float]  # of each split's bytes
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
    if len(files) < 2 or "validation" not in splits:
        return []
    lengths = {name: split.file_bytes for name, split in splits.items() if split.files}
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


def warn_of_flaws(corpus: Corpus) -> None:
    """Warn of whatever in the text or the tokenizer would make a perplexity mislead."""
    train, tokenizer = corpus.splits["train"], corpus.tokenizer
    if tokenizer.kind == "word":
        sample = "".join(_sample(train))
        if len(sample.encode()) > _LENGTH_OF_A_SUSPICIOUS_WORD * max(1, len(sample.split())):
            log.warning(
                "This text has few spaces, so the word tokenizer takes whole phrases for words. "
                "Use tokenizer=char or tokenizer=bpe."
            )
    if isinstance(tokenizer, PretrainedTokenizer):
        for name in ("train", "validation"):  # their tokens may have come from the cache
            tokenizer.warn_of_markers(text.read_verbatim(corpus.splits[name].path))
        sample = _sample(train)[0]
        tokenizer.is_lossless(sample, tokenizer.encode(sample))  # it warns if text is lost


def _sample(split: Split) -> list[str]:
    blocks = sample_blocks(split.path, _SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES)
    return [block.decode(errors="ignore") for block in blocks]
