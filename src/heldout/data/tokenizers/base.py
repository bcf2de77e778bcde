"""What every tokenizer does. Each is saved as an ordinary `tokenizers` file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from heldout.support.errors import require
from heldout.support.files import sha256

Ids = NDArray[np.integer]
Penalties = NDArray[np.float32] | None


class Packed(Sequence[NDArray[Any]]):
    """Many arrays laid end to end, so that one NumPy call serves them all."""

    def __init__(self, values: NDArray[Any], bounds: Ids) -> None:
        self.values, self.bounds = values, bounds  # `bounds` is [arrays + 1], from 0 up

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]]) -> "Packed":
        if isinstance(arrays, Packed):
            return arrays
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return Packed(values, np.cumsum([0, *map(len, arrays)]))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> NDArray[Any]:  # type: ignore[override]
        return self.values[self.bounds[:-1][index] : self.bounds[1:][index]]


class Tokenizer(ABC):
    """Turns text into token ids and back. `pieces` lists the tokens' names in the order of ids."""

    kind: str
    unknown_id: int | None = None
    uncopied_id: int | None = None  # <unk>, if a pointer must not take two unknown words for one
    # Only a pretrained tokenizer has special tokens.
    start_token_text: str | None = None  # how a fine-tuned model's start token is spelled
    start_token_overridden = False  # whether the user chose another than the model's own
    special_ids: frozenset[int] = frozenset()
    special_tokens = False  # whether a marker such as <|endoftext|> in a text is that token
    closes_documents = False  # whether an end token follows each document of a `DocumentText`
    end_ids: frozenset[int] = frozenset()  # the tokens at which generation stops
    # A chat model's template and its variables, as JSON. Such a model always reads its markers.
    chat_template: str | None = None
    skips_start = False  # whether a start token that begins a text is the one that heldout adds
    revision: str | None = None  # the commit of a model on the Hub
    rules_sha256: str | None = None  # of merges and normalizer, unless the vocabulary settles them

    def __init__(self, backend: Any) -> None:
        self.backend = backend  # of the `tokenizers` library, or `transformers` for an hf: model
        self.vocabulary: dict[str, int] = backend.get_vocab()
        self.pieces = sorted(self.vocabulary, key=self.vocabulary.__getitem__)
        self.size = self.vocabulary[self.pieces[-1]] + 1  # a pretrained one may skip some ids

    def to_json(self) -> str:
        return str(self.backend.to_str())

    @cached_property
    def sha256(self) -> str:
        """A hash of the vocabulary. The file's layout may change with the library's version."""
        return sha256("\0".join([self.kind, *self.pieces]).encode())

    @cached_property
    def start_id(self) -> int:
        """The token from which a text's first token is predicted, by default a newline."""
        return int(self.encode("\n")[0])

    @abstractmethod
    def encode(self, text: str) -> Ids: ...

    def encode_each(self, texts: Sequence[str]) -> Sequence[Ids]:
        return [self.encode(text) for text in texts]

    def encode_for_scoring(self, texts: Sequence[str]) -> tuple[Packed, list[bool], Penalties]:
        """Return the texts' ids, whether each is lossless and known, and `unknown_penalties`."""
        sequences, unknown = self.encode_each(texts), self.unknown_id
        is_lossless = [
            (unknown is None or unknown not in ids) and self.is_lossless(text, ids)
            for text, ids in zip(texts, sequences, strict=True)
        ]
        return Packed.of(sequences), is_lossless, None

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        """Yield the ids of the joined chunks, which do not depend on where they were cut."""
        yield self.encode("".join(chunks))

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return [self.decode(ids) for ids in sequences]

    @abstractmethod
    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        """Return how many of the text's UTF-8 bytes each token stands for."""

    def is_lossless(self, text: str, ids: Ids) -> bool:
        """Return whether `ids` spell out the text exactly, as bits per byte requires."""
        return True

    def is_chat(self, content: bytes) -> bool:
        """Return whether this is a chat model's tokenizer, and the text has its markers."""
        return False

    def without_bounds(self, text: str) -> str:
        """Return the text with spaces for the <s> and </s> that a word model has no tokens for."""
        return text

    def unknown_penalties(self, text: str, ids: Ids) -> Penalties:
        """Return the [tokens] amounts to add to the log-probabilities, or None if all are zero.

        A model predicts only that a word is unknown. Which word it is, is taken as a uniform choice
        among as many as training had <unk> tokens. A literal <unk> needs no such choice.
        """
        return None

    def for_adapting(self) -> "Tokenizer":
        """Return the tokenizer of a model that learns from the text how frequent <unk> is."""
        return self

    def continued_on(self, ids: Ids) -> "Tokenizer":
        """Return the tokenizer of a model that goes on to train on `ids`, if it covers them."""
        unknown = 0 if self.unknown_id is None else count_of(self.unknown_id, ids)
        share = unknown and unknown / max(unknown, len(ids) - count_of(self.start_id, ids))
        require(
            share <= 0.5,
            f"init_from keeps its parent's vocabulary, which does not cover this text: {share:.0%} "
            "of its words are unknown. Train a new model on both texts, or continue one that has "
            "tokenizer=bpe or tokenizer=char.",
        )
        return self


class FixedBytesTokenizer(Tokenizer):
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


def count_of(token: int, ids: Ids) -> int:
    """Count a token in slices, since `ids` may be mapped from a file larger than memory."""
    parts = np.array_split(ids, 1 + (len(ids) >> 24))
    return sum(int(np.count_nonzero(part == token)) for part in parts)


def code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def byte_piece(byte: int) -> str:
    """Return the name of the token that stands for one byte, such as <0x0A>."""
    return f"<0x{byte:02X}>"
