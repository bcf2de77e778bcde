"""Character, word and byte-level BPE tokenizers, each saved as an ordinary `tokenizers` file.

None has special tokens, so nothing that a user types can act as one (but for `<unk>` among
words). Characters and words are looked up directly, which is many times faster than the library
and tested to give the same ids.
"""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat

import numpy as np
import tokenizers
from numpy.typing import NDArray

from heldout.data.files.text import require_record_fits
from heldout.data.tokenizers.word_index import WordIndex
from heldout.support.files import sha256

Ids = NDArray[np.integer]

UNKNOWN = "<unk>"
# The word tokenizer's <eos>. No typed word can hold white space, so none can collide with it.
LINE_END = "\n"


class Tokenizer(ABC):
    kind: str
    unknown_id: int | None = None
    # Only a pretrained tokenizer has special tokens.
    start_token_text: str | None = None  # how a fine-tuned model's start token is spelled
    start_token_overridden = False  # whether the user chose another than the model's own
    special_ids: frozenset[int] = frozenset()
    special_tokens = False  # whether a marker such as <|endoftext|> in a text is that token
    closes_documents = False  # whether an end token follows each document of a `DocumentText`
    end_ids: frozenset[int] = frozenset()  # the tokens at which generation stops

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.vocabulary: dict[str, int] = backend.get_vocab()
        self.pieces = sorted(self.vocabulary, key=self.vocabulary.__getitem__)
        self.size = len(self.pieces)

    def to_json(self) -> str:
        return str(self.backend.to_str())

    @cached_property
    def sha256(self) -> str:
        # Of the pieces, not the file, whose layout may change with the library's version.
        return sha256("\0".join([self.kind, *self.pieces]).encode())

    @cached_property
    def rules_sha256(self) -> str | None:
        """A hash of the merges and normalizer, or None where the vocabulary determines them."""
        return None

    @cached_property
    def start_id(self) -> int:
        """A text's first token is predicted as if it followed a line end."""
        return int(self.encode("\n")[0])

    @abstractmethod
    def encode(self, text: str) -> Ids: ...

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        return [self.encode(text) for text in texts]

    @abstractmethod
    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        """The ids of the joined chunks, wherever they were cut."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.decode(ids) for ids in sequences]

    @abstractmethod
    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        """How many of the text's UTF-8 bytes each token stands for."""

    def is_lossless(self, text: str, ids: Ids) -> bool:
        return True


class ByteExact(Tokenizer):
    """A tokenizer whose every token is a fixed string of bytes."""

    @abstractmethod
    def _bytes_of(self, piece: str) -> bytes: ...

    @cached_property
    def token_bytes(self) -> list[bytes]:
        return [self._bytes_of(piece) for piece in self.pieces]

    @cached_property
    def _lengths(self) -> Ids:
        return np.array([len(piece) for piece in self.token_bytes], np.uint32)

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.token_bytes[i] for i in ids).decode(errors="replace")

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        return self._lengths[ids]


def code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def byte_lengths_from(text: str, character_ends: Ids) -> Ids:
    """Tokens that share a character give all its bytes to the first. The last takes the rest."""
    ends = np.maximum.accumulate(character_ends)
    ends[-1:] = len(text)
    widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], code_points(text), side="right")
    return np.diff(np.append(0, np.cumsum(widths))[ends], prepend=0)


def byte_piece(byte: int) -> str:
    return f"<0x{byte:02X}>"


class CharTokenizer(ByteExact):
    """One token for each character seen in training; any other falls back to its bytes."""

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
        spelled = [text[position].encode() for position in unseen]
        copies = np.ones(len(ids), np.int64)
        copies[unseen] = [len(spelling) for spelling in spelled]
        ids = np.repeat(ids, copies)
        ids[ids < 0] = [self.vocabulary[byte_piece(byte)] for byte in b"".join(spelled)]
        return ids

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return map(self.encode, chunks)


def split_words(text: str) -> list[str]:
    first, *lines = text.split("\n")
    words = first.split()
    for line in lines:
        words.append(LINE_END)
        words += line.split()
    return words


def whole_words(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut only at white space."""
    held: list[str] = []
    for chunk in filter(None, chunks):
        tail = "" if chunk[-1].isspace() else chunk.rsplit(None, 1)[-1]
        if len(tail) < len(chunk):
            yield "".join([*held, chunk[: len(chunk) - len(tail)]])
            held = []
        held.append(tail)
        require_record_fits(sum(map(len, held)))
    yield "".join(held)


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
        is_worth_an_index = sum(map(len, texts)) > 10 * self.size
        return self._index.encode_each(texts) if is_worth_an_index else super().encode_each(texts)

    @cached_property
    def _index(self) -> WordIndex:
        return WordIndex(self.vocabulary, self.pieces, self.vocabulary[UNKNOWN])

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return map(self.encode, whole_words(chunks))

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces[i] for i in ids).replace(" \n", "\n").replace("\n ", "\n")

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        # Each token takes the spaces before it. The look-behind keeps a long run of spaces at the
        # end of the text from being tried at every position.
        matches = re.finditer(r"(?<![^\S\n])[^\S\n]*+(?:\n|\S+)", text)
        return np.fromiter((len(match[0].encode()) for match in matches), np.uint32, len(ids))

    def is_lossless(self, text: str, ids: Ids) -> bool:
        is_plain = not text.startswith(" ") and all(
            " ".join(e.split()) == e for e in text.split("\n")
        )
        return is_plain and self.unknown_id not in ids


class BpeTokenizer(ByteExact):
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
        for batch in segment_batches(chunks, self.backend.pre_tokenizer):
            encodings = self.backend.encode_batch_fast(batch)
            yield np.fromiter(chain.from_iterable(each.ids for each in encodings), np.int32)


# Byte-level BPE writes printable bytes as themselves and the rest as U+0100 onward.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
_SEGMENT_CHARACTERS = 2048
_WORD_END = re.compile(r"\S(?=[ \n])")


def segment_batches(
    chunks: Iterable[str], pre_tokenizer: tokenizers.pre_tokenizers.PreTokenizer
) -> Iterator[list[str]]:
    """Short segments that no BPE token can straddle. One long string is slow and takes 100x."""
    held = ""
    for chunk in chunks:
        text, start, batch = held + chunk, 0, []
        while len(text) - start > 2 * _SEGMENT_CHARACTERS:
            middle = start + _SEGMENT_CHARACTERS
            if match := _WORD_END.search(text, middle, middle + _SEGMENT_CHARACTERS):
                end = match.end()
            else:  # no spaces, as in Chinese: the last stretches may be cut short, the rest not
                _, (offset, _) = pre_tokenizer.pre_tokenize_str(text[start:middle])[-2]
                end = start + offset
            batch.append(text[start:end])
            start = end
            if len(batch) == 512:
                yield batch
                batch = []
        held = text[start:]
        if batch:
            yield batch
    yield [held]
