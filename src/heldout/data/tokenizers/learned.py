"""heldout's own tokenizers, of characters, words and byte-level BPE.

Each is learned from the training split, and from nothing else. They have no special tokens, so
nothing that a user types can act as one (but for `<unk>` among words). Characters and words are
looked up directly, which is many times faster than the library and tested to give the same ids.
"""

import copy
import json
import math
import re
import sys
from array import array
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers
from tokenizers.processors import TemplateProcessing

from heldout.data.cache import sample_blocks
from heldout.data.reading.text import read_verbatim, require_record_fits
from heldout.data.settings import TokenizerSettings
from heldout.data.tokenizers.base import (
    FixedBytesTokenizer,
    Ids,
    Packed,
    Penalties,
    Tokenizer,
    byte_piece,
    code_points,
    count_of,
)
from heldout.data.tokenizers.word_index import UNKNOWN_PHRASE, WordIndex
from heldout.support.errors import require
from heldout.support.terminal import metered


def learn(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    """Build a character, word or BPE tokenizer from the training split's file."""
    learners = {"char": _learn_characters, "word": _learn_words, "bpe": _learn_bpe}
    return learners[settings.kind](train, settings)


def _chunks(train: Path) -> Iterator[str]:
    return metered(read_verbatim(train), "Building the vocabulary", train.stat().st_size)


def _by_frequency(counts: Counter[str]) -> list[str]:
    """Sort the tokens with the most frequent first, which the adaptive softmax relies on."""
    return sorted(counts, key=lambda piece: (-counts[piece], piece))


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: index for index, piece in enumerate(pieces)}


# Characters


class CharTokenizer(FixedBytesTokenizer):
    """Has a token for each character seen in training, and falls back to bytes for any other."""

    kind = "char"

    @cached_property
    def _id_of_code_point(self) -> Ids:
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        for piece, index in self.vocabulary.items():
            if len(piece) == 1:
                table[ord(piece)] = index
        return table

    def _bytes_of(self, piece: str) -> bytes:
        return piece.encode() if len(piece) == 1 else bytes.fromhex(piece[3:5])

    def encode(self, text: str) -> Ids:
        ids = self._id_of_code_point[code_points(text)]
        unseen = np.flatnonzero(ids < 0)
        if not len(unseen):
            return ids
        as_bytes = [text[position].encode() for position in unseen]
        tokens_per_character = np.ones(len(ids), np.int64)
        tokens_per_character[unseen] = [len(each) for each in as_bytes]
        ids = np.repeat(ids, tokens_per_character)
        ids[ids < 0] = [self.vocabulary[byte_piece(byte)] for byte in b"".join(as_bytes)]
        return ids

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return map(self.encode, chunks)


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


# Words

UNKNOWN = "<unk>"
# The word tokenizer's <eos>. No typed word can hold white space, so none can collide with it.
LINE_END = "\n"
_MAX_WORD_TYPES = 5_000_000
# Python's white space has four separators (1C to 1F) that the library's lacks.
_WORD_TOKEN = r"\n|[^\s\x1c-\x1f]+"
# How corpora for other toolkits mark the start and the end of a sentence, in either case.
_STARTS = "<s> <bos> <sos> <start> [bos] [sos] [start] [cls] <|startoftext|>"
_ENDS = "</s> <eos> <end> [eos] [end] [sep] <|endoftext|>"
_MARKERS = [f"{names} {names.upper()}".split() for names in (_STARTS, _ENDS)]
# A pattern for each first character, since a search for one character is several times faster.
_ANY_MARKER = [
    re.compile("|".join(re.escape(each) for each in chain(*_MARKERS) if each[0] == first))
    for first in "<["
]
# The text up to its last cut that splits no word, and puts no marker at a seeming end of a line.
_UP_TO_LAST_CUT = re.compile(r".*(?:\n|[^\s>\]]\s++(?=[^<\[]))", re.DOTALL)


def _has_marker(text: str) -> bool:
    return any(pattern.search(text) for pattern in _ANY_MARKER)


def split_words(text: str) -> list[str]:
    """Return the text's words, with LINE_END for each newline."""
    first, *lines = text.split("\n")
    words = first.split()
    for line in lines:
        words.append(LINE_END)
        words += line.split()
    return words


def cut_between_words(chunks: Iterable[str]) -> Iterator[str]:
    """Yield the same text in chunks that are cut only at white space."""
    pending: list[str] = []
    for chunk in chunks:
        if head := _UP_TO_LAST_CUT.match(chunk):
            yield "".join([*pending, head[0]])
            pending = []
        pending.append(chunk[head.end() :] if head else chunk)
        require_record_fits(sum(map(len, pending)))
    yield "".join(pending)


def _bounds_pattern(markers: Container[str]) -> str:
    """Return a pattern, for `re` and the library, of these markers where they bound a line."""
    starts, ends = ("|".join(re.escape(e) for e in names if e in markers) for names in _MARKERS)
    # An n-gram toolkit may pad a sentence with one marker for each order.
    opening = rf"^(?:[ \t]*+(?:{starts or '(?!)'})(?![^ \t\n])){{1,9}}"
    return rf"{opening}|(?<![^ \t\n])(?:(?:{ends or '(?!)'})(?:[ \t]++|$)){{1,9}}$"


def stored_unknown_count(backend: tokenizers.Tokenizer) -> int | None:
    """Return how many <unk> tokens a word tokenizer's training text had, or None for any other."""
    state = json.loads(backend.post_processor.__getstate__()) if backend.post_processor else {}
    entry = state.get("special_tokens", {}).get("unk_count")
    return int(entry["ids"][0]) if entry else None


def with_unknown_count(backend: tokenizers.Tokenizer, count: int) -> tokenizers.Tokenizer:
    """Return a copy that stores the count. The file has no place for it but an unused template."""
    backend = copy.deepcopy(backend)
    entry = {"id": "unk_count", "ids": [min(count, 2**32 - 1)], "tokens": [UNKNOWN]}
    backend.post_processor = TemplateProcessing(single="$A", special_tokens=[entry])
    return backend


class WordTokenizer(Tokenizer):
    """Splits on white space and adds a token for each line end, as the WikiText papers do."""

    kind = "word"
    unknown_id: int

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        self.unknown_id = self.vocabulary[UNKNOWN]
        count = stored_unknown_count(backend)
        self.unknown_count = count or 0
        # A copied <unk> is about as likely as any word, and only a large count makes up for that.
        self.uncopied_id = self.unknown_id if count is not None and count < self.size / 10 else None
        state = json.loads(backend.normalizer.__getstate__()) if backend.normalizer else {}
        self._bounds = state.get("pattern", {}).get("Regex")

    def without_bounds(self, text: str) -> str:
        if not self._bounds or not _has_marker(text):
            return text
        return re.sub(self._bounds, lambda bound: " " * len(bound[0]), text, flags=re.MULTILINE)

    def unknown_penalties(self, text: str, ids: Ids) -> Penalties:
        return self.encode_for_scoring([text])[2] if self.unknown_id in ids else None

    def for_adapting(self) -> "WordTokenizer":
        adapting = copy.copy(self)
        adapting.unknown_count = max(self.unknown_count, self.size)
        return adapting

    def continued_on(self, ids: Ids) -> "WordTokenizer":
        super().continued_on(ids)
        # The net is about to learn that <unk> is this frequent, which must earn it nothing.
        count = count_of(self.unknown_id, ids)
        is_more = count > self.unknown_count
        return WordTokenizer(with_unknown_count(self.backend, count)) if is_more else self

    def encode(self, text: str) -> Ids:
        words = split_words(self.without_bounds(text))
        ids = map(self.vocabulary.get, words, repeat(self.unknown_id))
        return np.fromiter(ids, np.int32, len(words))

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return (self.encode_for_scoring([each])[0].values for each in cut_between_words(chunks))

    def encode_for_scoring(self, texts: Sequence[str]) -> tuple[Packed, list[bool], Penalties]:
        ids, is_lossless = self._index.look_up(texts)
        # The vocabulary has no markers of bounds, so only a text with unknown words can have any.
        if (ids.values < 0).any() and _has_marker("".join(texts)):
            ids, is_lossless = self._index.look_up([*map(self.without_bounds, texts)])
        unknown, penalties = np.flatnonzero(ids.values < 0), np.zeros(len(ids.values), np.float32)
        # A phrase in a script without spaces would otherwise cost no more than one word.
        of_phrases = 2 * math.log(self.size) * (ids.values[unknown] == UNKNOWN_PHRASE)
        penalties[unknown] = -math.log(max(1, self.unknown_count)) - of_phrases
        ids.values[unknown] = self.unknown_id
        unknown_before = np.flatnonzero(ids.values == self.unknown_id).searchsorted(ids.bounds)
        is_lossless &= np.diff(unknown_before) == 0
        return ids, is_lossless.tolist(), penalties if penalties[unknown].any() else None

    @cached_property
    def _index(self) -> WordIndex:
        return WordIndex(self.vocabulary, self.pieces)

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces[i] for i in ids).replace(" \n", "\n").replace("\n ", "\n")

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        # Each token takes the spaces before it. The look-behind keeps a long run of spaces at the
        # end of the text from being tried at every position.
        matches = re.finditer(r"(?<![^\S\n])[^\S\n]*+(?:\n|\S+)", self.without_bounds(text))
        return np.fromiter((len(match[0].encode()) for match in matches), np.uint32, len(ids))

    def is_lossless(self, text: str, ids: Ids) -> bool:
        return self.unknown_id not in ids and self.decode(ids.tolist()) == text


def _learn_words(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    # Counted here: the library's trainer leaves a hole in the ids when <unk> is in the text.
    counts, as_bounds = Counter[str](), Counter[str]()
    bounds = re.compile(_bounds_pattern([*chain(*_MARKERS)]), re.MULTILINE)
    for chunk in cut_between_words(_chunks(train)):
        counts.update(split_words(chunk))
        if _has_marker(chunk):
            as_bounds.update(" ".join(bounds.findall(chunk)).split())
        require(
            len(counts) <= _MAX_WORD_TYPES,
            f"The text has over {_MAX_WORD_TYPES:,} different words, the word tokenizer's limit. "
            "Use tokenizer=bpe.",
        )
    # Markers are no words if many lines have them, and <s> and </s> unless most are inside lines.
    markers = {e for e, count in as_bounds.items() if count > counts[LINE_END] / 3}
    markers |= {e for e in ("<s>", "</s>") if as_bounds[e] >= counts[e] / 2}
    counts[UNKNOWN] += sum(counts.pop(marker, 0) - as_bounds[marker] for marker in markers)
    kept = Counter({word: counts.pop(word, 0) for word in (LINE_END, UNKNOWN)})
    frequent = [word for word in _by_frequency(counts) if counts[word] >= settings.min_count]
    for word in frequent[: settings.vocab_size and settings.vocab_size - 2]:
        kept[word] = counts.pop(word)
    kept[UNKNOWN] += counts.total()
    model = models.WordLevel(_numbered(_by_frequency(kept)), unk_token=UNKNOWN)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD_TOKEN), "removed", invert=True)
    backend.normalizer = normalizers.Replace(Regex(_bounds_pattern(markers)), " ")
    return with_unknown_count(backend, kept[UNKNOWN])


# Byte-level BPE

_BPE_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 16_000_000, 100_000
# Pre-tokens have a bounded length and no look-around, so a text can be cut between any two.
_BPE_PRE_TOKEN = r" ?[\p{L}\p{M}]{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}"
# A GGUF file can only name one of llama.cpp's patterns. This one keeps marks with their letters.
QWEN35_PRE_TOKEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level BPE writes printable bytes as themselves and the rest as U+0100 onward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_SEGMENT_CHARACTERS = 2048
_WORD_END = re.compile(r"\S(?= )")
# The text up to the next _WORD_END. No token spans that, so each such word can be encoded alone.
_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")
_MAX_CACHED_BYTES = 1 << 26
_BYTES_PER_CACHED_WORD = 150  # beside its ids


class BpeTokenizer(FixedBytesTokenizer):
    """Applies merges learned from the training text to its bytes, so no token is unknown."""

    kind = "bpe"

    def _bytes_of(self, piece: str) -> bytes:
        return bytes(BYTE_OF_SYMBOL[symbol] for symbol in piece)

    def encode(self, text: str) -> Ids:
        return np.concatenate(list(self.encode_stream([text])))

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        longest = 2 * _SEGMENT_CHARACTERS
        short = iter(self.backend.encode_batch_fast([e for e in texts if len(e) <= longest]))
        return [
            np.array(next(short).ids, np.int32) if len(text) <= longest else self.encode(text)
            for text in texts
        ]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        # Most words of a long text have occurred before, and a look-up is faster than the library.
        cache, cached_bytes = dict[str, bytes](), 0
        for batch in _segment_batches(chunks, self.backend.pre_tokenizer):
            if cached_bytes > _MAX_CACHED_BYTES:
                cache, cached_bytes = {}, 0
            words = list(chain.from_iterable(map(_WORD.findall, batch)))
            new = list(set(words).difference(cache))
            for word, encoding in zip(new, self.backend.encode_batch_fast(new), strict=True):
                cache[word] = ids = array("i", encoding.ids).tobytes()
                cached_bytes += _BYTES_PER_CACHED_WORD + len(ids)
            yield np.frombuffer(bytearray().join(map(cache.__getitem__, words)), np.int32)


def _segment_batches(
    chunks: Iterable[str], pre_tokenizer: tokenizers.pre_tokenizers.PreTokenizer
) -> Iterator[list[str]]:
    """Yield batches of short segments of the text, cut where no BPE token can span the cut.

    Encoding one long string is slow, and takes about 100 times its size in memory. So a pre-token
    of over 1,000 characters may be cut inside, and then gets other tokens than the library's.
    """
    pending = ""
    for chunk in chunks:
        text, start, batch = pending + chunk, 0, []
        while len(text) - start > 2 * _SEGMENT_CHARACTERS:
            middle = start + _SEGMENT_CHARACTERS
            if match := _WORD_END.search(text, middle, middle + _SEGMENT_CHARACTERS):
                end = match.end()
            else:  # no spaces, as in Chinese: only the last two pre-tokens can be cut short
                spans = pre_tokenizer.pre_tokenize_str(text[start:middle])[1:-1]
                cuts = (start + offset for _, (offset, _) in spans)
                # Qwen's pattern looks past white space, and its pre-tokens may fill a segment.
                end = max(cuts, key=lambda cut: (not text[cut - 1].isspace(), cut), default=middle)
            batch.append(text[start:end])
            start = end
            if len(batch) == 512:
                yield batch
                batch = []
        pending = text[start:]
        if batch:
            yield batch
    yield [pending]


def _learn_bpe(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own = pre_tokenizers.Split(Regex(_BPE_PRE_TOKEN), "isolated")
    splits = [pre_tokenizers.Split(Regex(QWEN35_PRE_TOKEN), "isolated")] if settings.pattern else []
    # Merges are always learned within heldout's own pre-tokens too. That bounds the trainer's work,
    # and no token joins a line end to punctuation, which would blur the scores of lines and words.
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, own, as_bytes])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=settings.vocab_size or 2048,
        min_frequency=settings.min_count,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    sample = read_verbatim(train)
    if train.stat().st_size > _BPE_SAMPLE_BYTES:
        blocks = sample_blocks(train, _BPE_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES)
        sample = (block.decode(errors="ignore") for block in blocks)  # a block may cut a character
    segments = _segment_batches(sample, backend.pre_tokenizer)
    backend.train_from_iterator(chain.from_iterable(segments), trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*(splits or [own]), as_bytes])
    return backend
