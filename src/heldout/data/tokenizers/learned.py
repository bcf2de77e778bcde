"""heldout's own tokenizers, of characters, words and byte-level BPE.

Each is learned from the training split, and from nothing else. They have no special tokens, so
nothing that a user types can act as one (but for `<unk>` among words). Characters and words are
looked up directly, which is many times faster than the library and tested to give the same ids.
"""

import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers

from heldout.data.cache import sample_blocks
from heldout.data.reading.text import read_verbatim, require_record_fits
from heldout.data.settings import TokenizerSettings
from heldout.data.tokenizers.base import (
    FixedBytesTokenizer,
    Ids,
    Tokenizer,
    byte_piece,
    code_points,
)
from heldout.support.errors import require
from heldout.support.hash_index import HashIndex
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
_CHARACTERS_PER_TYPE = 10  # of the vocabulary; on a longer text, building a `_WordIndex` pays off
_MAX_WORD_TYPES = 5_000_000
# Python's white space has four separators (1C to 1F) that the library's lacks.
_WORD_TOKEN = r"\n|[^\s\x1c-\x1f]+"
# What str.split takes for white space, beside the space and the line end.
_OTHER_SPACES = "\t\v\f\r\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000"
_OTHER_SPACES += "".join(map(chr, range(0x2000, 0x200B)))
_BYTE_MASKS = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
_LONGEST_PACKED_WORD = 15  # bytes: a word and its length fill two 64-bit numbers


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
    for chunk in filter(None, chunks):
        tail = "" if chunk[-1].isspace() else chunk.rsplit(None, 1)[-1]
        if len(tail) < len(chunk):
            yield "".join([*pending, chunk[: len(chunk) - len(tail)]])
            pending = []
        pending.append(tail)
        require_record_fits(sum(map(len, pending)))
    yield "".join(pending)


class _WordIndex:
    """A vectorized hash table from words to ids. It keys each word by two 64-bit numbers."""

    def __init__(self, vocabulary: Mapping[str, int], pieces: Sequence[str]) -> None:
        self._vocabulary, self._unknown = vocabulary, vocabulary[UNKNOWN]
        lengths = np.array([len(piece.encode()) for piece in pieces])
        starts = np.cumsum(lengths) - lengths
        self._low, self._high = _pack_words("".join(pieces).encode(), starts, lengths)
        self._slots = HashIndex(self._low ^ (self._high * np.uint64(31)), slots_per_key=8)

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        as_bytes = [text.encode() for text in texts]
        text_ends = np.cumsum([len(each) + 1 for each in as_bytes])
        content, non_ascii = b" ".join(as_bytes), "".join(e for e in texts if not e.isascii())
        for space in _OTHER_SPACES:
            if ord(space) in content if space.isascii() else space in non_ascii:
                content = content.replace(space.encode(), b" " * len(space.encode()))
        padded = np.frombuffer(b" " + content + b" ", np.uint8)
        is_line_end = padded == ord("\n")
        is_break = is_line_end | (padded == ord(" "))
        # A token is a line end, or a run of bytes between two breaks.
        is_edge, is_token = is_break[1:] | is_break[:-1], padded[1:-1] != ord(" ")
        starts = np.flatnonzero(is_token & is_edge[:-1])
        ends = np.flatnonzero(is_token & is_edge[1:]) + 1
        low, high = _pack_words(content, starts, ends - starts)
        ids, is_shared = self._slots.candidates(low ^ (high * np.uint64(31)))
        is_wrong = (self._low.take(ids) != low) | (self._high.take(ids) != high)
        is_long = ends - starts > _LONGEST_PACKED_WORD
        ids[is_wrong] = self._unknown
        # The dictionary looks up long words, and misses in a slot that several words share.
        rest = np.flatnonzero(is_long | (is_wrong & is_shared))
        spans = zip(starts[rest].tolist(), ends[rest].tolist(), strict=True)
        ids[rest] = [self._vocabulary.get(content[a:b].decode(), self._unknown) for a, b in spans]
        cuts = np.searchsorted(starts, text_ends).tolist()
        return [ids[start:end] for start, end in zip([0, *cuts], cuts, strict=False)]


def _pack_words(content: bytes, starts: Ids, lengths: Ids) -> tuple[Ids, Ids]:
    """Return two uint64 for each word: its first 8 bytes, and its next 7 with its length."""
    content += bytes(16)
    from_each_byte = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))
    low = from_each_byte[starts] & _BYTE_MASKS.take(lengths, mode="clip")
    high, long = np.minimum(lengths, 255).astype(np.uint64), np.flatnonzero(lengths > 8)
    rest = from_each_byte[starts[long] + 8] & _BYTE_MASKS.take(lengths[long] - 8, mode="clip")
    high[long] |= rest << np.uint64(8)
    return low, high


class WordTokenizer(Tokenizer):
    """Splits on white space and adds a token for each line end, as the WikiText papers do."""

    kind = "word"

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        self.unknown_id = self.vocabulary[UNKNOWN]

    def encode(self, text: str) -> Ids:
        words = split_words(text)
        ids = map(self.vocabulary.get, words, repeat(self.vocabulary[UNKNOWN]))
        return np.fromiter(ids, np.int32, len(words))

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        is_worth_an_index = sum(map(len, texts)) > _CHARACTERS_PER_TYPE * self.size
        return self._index.encode_each(texts) if is_worth_an_index else super().encode_each(texts)

    @cached_property
    def _index(self) -> _WordIndex:
        return _WordIndex(self.vocabulary, self.pieces)

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return (self._index.encode_each([chunk])[0] for chunk in cut_between_words(chunks))

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces[i] for i in ids).replace(" \n", "\n").replace("\n ", "\n")

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        # Each token takes the spaces before it. The look-behind keeps a long run of spaces at the
        # end of the text from being tried at every position.
        matches = re.finditer(r"(?<![^\S\n])[^\S\n]*+(?:\n|\S+)", text)
        return np.fromiter((len(match[0].encode()) for match in matches), np.uint32, len(ids))

    def is_lossless(self, text: str, ids: Ids) -> bool:
        is_single_spaced = all(" ".join(line.split()) == line for line in text.split("\n"))
        return is_single_spaced and self.unknown_id not in ids


def _learn_words(train: Path, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    # Counted here: the library's trainer leaves a hole in the ids when <unk> is in the text.
    counts: Counter[str] = Counter()
    for chunk in cut_between_words(_chunks(train)):
        counts.update(split_words(chunk))
        require(
            len(counts) <= _MAX_WORD_TYPES,
            f"The text has over {_MAX_WORD_TYPES:,} different words, the word tokenizer's limit. "
            "Use tokenizer=bpe.",
        )
    kept = Counter({word: counts.pop(word, 0) for word in (LINE_END, UNKNOWN)})
    frequent = [word for word in _by_frequency(counts) if counts[word] >= settings.min_count]
    for word in frequent[: settings.vocab_size and settings.vocab_size - 2]:
        kept[word] = counts.pop(word)
    kept[UNKNOWN] += counts.total()
    model = models.WordLevel(_numbered(_by_frequency(kept)), unk_token=UNKNOWN)
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD_TOKEN), "removed", invert=True)
    return backend


# Byte-level BPE

_BPE_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES = 16_000_000, 100_000
# Pre-tokens have a bounded length and no look-around, so a text can be cut between any two.
_BPE_PRE_TOKEN = r" ?[\p{L}\p{M}]{1,24}| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]{1,24}|\s{1,24}"
# Byte-level BPE writes printable bytes as themselves and the rest as U+0100 onward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_SEGMENT_CHARACTERS = 2048
_WORD_END = re.compile(r"\S(?=[ \n])")
# The text up to the next _WORD_END. No token spans that, so each such word can be encoded alone.
_WORD = re.compile(r"\s*\S+(?:[^\S \n]\s*\S*)*|\s+")
_MAX_CACHED_BYTES = 1 << 26
_BYTES_PER_CACHED_WORD = 150  # beside its ids


class BpeTokenizer(FixedBytesTokenizer):
    """Applies merges learned from the training text to its bytes, so no token is unknown."""

    kind = "bpe"

    def _bytes_of(self, piece: str) -> bytes:
        return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)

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
        cache: dict[str, bytes] = {}
        cached_bytes = 0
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

    Encoding one long string is slow, and takes about 100 times its size in memory.
    """
    pending = ""
    for chunk in chunks:
        text, start, batch = pending + chunk, 0, []
        while len(text) - start > 2 * _SEGMENT_CHARACTERS:
            middle = start + _SEGMENT_CHARACTERS
            if match := _WORD_END.search(text, middle, middle + _SEGMENT_CHARACTERS):
                end = match.end()
            else:  # no spaces, as in Chinese: only the last two pre-tokens can be cut short
                _, (offset, _) = pre_tokenizer.pre_tokenize_str(text[start:middle])[-2]
                end = start + offset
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
    sample = read_verbatim(train)
    if train.stat().st_size > _BPE_SAMPLE_BYTES:
        blocks = sample_blocks(train, _BPE_SAMPLE_BYTES, _SAMPLE_BLOCK_BYTES)
        sample = (block.decode(errors="ignore") for block in blocks)  # a block may cut a character
    segments = _segment_batches(sample, backend.pre_tokenizer)
    backend.train_from_iterator(chain.from_iterable(segments), trainer)
    return backend
