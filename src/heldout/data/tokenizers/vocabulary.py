"""Learns a tokenizer from the training split, and from nothing else."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from heldout.data.files.text import read_verbatim
from heldout.data.tokenizers.base import byte_piece, code_points
from heldout.data.tokenizers.bpe import segment_batches
from heldout.data.tokenizers.word import LINE_END, UNKNOWN, cut_between_words, split_words
from heldout.support.errors import require, require_positive
from heldout.support.terminal import metered

MAX_WORD_TYPES = 5_000_000
BPE_SAMPLE_BYTES = 16_000_000
_SAMPLE_BLOCK_BYTES = 100_000
# Pre-tokens have a bounded length and no look-around, so a text can be cut between any two.
_BPE_PRE_TOKEN = r" ?[\p{L}\p{M}]{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}"
# Python's white space has four separators (1C to 1F) that the library's lacks.
_WORD = r"\n|[^\s\x1c-\x1f]+"


@dataclass(frozen=True)
class TokenizerSettings:
    """The `tokenizer` section of a configuration."""

    kind: Literal["char", "word", "bpe", "pretrained"] = "char"
    min_count: int = 1
    vocab_size: int | None = None
    name: str | None = None  # a pretrained tokenizer's Hub name, folder or file

    def __post_init__(self) -> None:
        is_learned = self.kind != "pretrained"
        require(
            not (is_learned and self.name),
            "tokenizer.name applies only to tokenizer=pretrained. Add that, or leave the name out.",
        )
        require(
            is_learned or (self.min_count, self.vocab_size) == (1, None),
            "A pretrained tokenizer keeps its vocabulary. Leave min_count and vocab_size out.",
        )
        require_positive("tokenizer.", min_count=self.min_count)
        smallest = 3 if self.kind == "word" else 256
        require(
            self.vocab_size is None or self.vocab_size >= smallest,
            f"tokenizer.vocab_size must be at least {smallest} for {self.kind}, "
            f"not {self.vocab_size}.",
        )


def learn(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """Build a character, word or BPE tokenizer from the training split's file."""
    learners = {"char": _learn_characters, "word": _learn_words, "bpe": _learn_bpe}
    return learners[settings.kind](train, settings)


def _chunks(train: Path) -> Iterator[str]:
    return metered(read_verbatim(train), "Building the vocabulary", train.stat().st_size)


def _by_frequency(counts: Counter[str]) -> list[str]:
    """Sort the tokens with the most frequent first, which the adaptive softmax relies on."""
    return sorted(counts, key=lambda piece: (-counts[piece], piece))


def _learn_characters(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    totals = np.zeros(sys.maxunicode + 1, np.int64)
    for chunk in _chunks(train):
        found = np.bincount(code_points(chunk))
        totals[: len(found)] += found
    counts = Counter({chr(point): int(totals[point]) for point in np.flatnonzero(totals)})
    seen = [piece for piece in _by_frequency(counts) if counts[piece] >= settings.min_count]
    if settings.vocab_size:
        dropped = set([piece for piece in seen if not piece.isascii()][settings.vocab_size - 256 :])
        seen = [piece for piece in seen if piece not in dropped]
    # An ASCII character that has a token never needs its byte.
    taken = {ord(piece) for piece in seen if piece.isascii()}
    pieces = seen + [byte_piece(byte) for byte in range(256) if byte not in taken]
    backend = tokenizers.Tokenizer(models.BPE(_numbered(pieces), [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _learn_words(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    # Counted here: the library's trainer leaves a hole in the ids when <unk> is in the text.
    counts: Counter[str] = Counter()
    for chunk in cut_between_words(_chunks(train)):
        counts.update(split_words(chunk))
        require(
            len(counts) <= MAX_WORD_TYPES,
            f"The text has over {MAX_WORD_TYPES:,} different words, the word tokenizer's limit. "
            "Use tokenizer=bpe.",
        )
    kept = Counter({word: counts.pop(word, 0) for word in (LINE_END, UNKNOWN)})
    frequent = [word for word in _by_frequency(counts) if counts[word] >= settings.min_count]
    for word in frequent[: settings.vocab_size and settings.vocab_size - 2]:
        kept[word] = counts.pop(word)
    kept[UNKNOWN] += counts.total()
    model = models.WordLevel(_numbered(_by_frequency(kept)), unk_token=UNKNOWN)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    return backend


def _learn_bpe(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_BPE_PRE_TOKEN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size or 2048,
        min_frequency=settings.min_count,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    segments = segment_batches(_bpe_sample(train), backend.pre_tokenizer)
    backend.train_from_iterator(chain.from_iterable(segments), trainer)
    return backend


def _bpe_sample(train: Path) -> Iterator[str]:
    """Yield all of a small text, or evenly spaced blocks of a large one."""
    size = train.stat().st_size
    if size <= BPE_SAMPLE_BYTES:
        yield from read_verbatim(train)
        return
    with train.open("rb") as file:
        for start in range(0, size, size * _SAMPLE_BLOCK_BYTES // BPE_SAMPLE_BYTES):
            file.seek(start)
            yield file.read(_SAMPLE_BLOCK_BYTES).decode(errors="ignore")  # a block cuts characters


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}
