"""Maps tokens to the text that they stand for."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from heldout.data.tokenizers.base import Tokenizer
from heldout.scoring.model import Ids, LanguageModel

REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete character decodes to


def token_texts(content: bytes, byte_lengths: Ids, start: int = 0) -> Iterator[str]:
    """Yield each token's part of `content`, where the first token begins at the offset `start`.

    A character that is split over several tokens goes to the last of them.
    """

    def character_start(offset: int) -> int:
        while is_inside_character(content, offset):
            offset -= 1
        return offset

    offsets = list(accumulate(byte_lengths.tolist(), initial=start))
    # A pretrained tokenizer gives a shared character's bytes to the first token, and none to the
    # tokens after it.
    for index in range(1, len(offsets) - 1):
        if start < offsets[index] == offsets[index + 1]:
            offsets[index] -= 1
    offsets = list(map(character_start, offsets))
    return (content[low:high].decode() for low, high in pairwise(offsets))


def is_inside_character(content: bytes, offset: int) -> bool:
    """Return whether `offset` points at a UTF-8 continuation byte."""
    return offset < len(content) and content[offset] & 0xC0 == 0x80


def token_ends(tokenizer: Tokenizer, text: str, ids: Ids) -> Ids:
    """Return the byte offset in `text` at which each token ends.

    The offset of a token that leaves a character incomplete lies inside that character.
    """
    ends = np.cumsum(tokenizer.byte_lengths(text, ids), dtype=np.int64)
    if tokenizer.kind != "pretrained" or text.isascii():
        return ends
    # A pretrained tokenizer's offsets count whole characters, so only decoding shows a split one.
    content, first_pending = text.encode(), 0
    for index, end in enumerate(ends.tolist()):
        decoded = tokenizer.decode(ids[first_pending : index + 1].tolist())
        # The text itself may hold the replacement character.
        is_literal = content.endswith(REPLACEMENT_CHARACTER.encode(), 0, end)
        next_shares_character = end in ends[index + 1 : index + 2]
        if decoded.endswith(REPLACEMENT_CHARACTER) and (next_shares_character or not is_literal):
            ends[index] -= is_inside_character(content, end - 1)
        else:
            first_pending = index + 1
    return np.minimum.accumulate(ends[::-1])[::-1]


def mid_text_context(tokenizer: Tokenizer) -> list[int]:
    """Return a token after which others decode as they do in the middle of a text.

    Many decoders drop the space before a text's first word.
    """
    return list(tokenizer.encode("a")[-1:].tolist())


def decode_mid_text(tokenizer: Tokenizer, sequences: Sequence[Sequence[int]]) -> list[str]:
    """Return the text that each sequence of ids adds in the middle of a text."""
    context = mid_text_context(tokenizer)
    start = len(tokenizer.decode(context))
    return [text[start:] for text in tokenizer.decode_each([[*context, *e] for e in sequences])]


def vocabulary_texts(model: LanguageModel) -> list[str]:
    """Return the text of every token that the model predicts, in the order of their ids."""
    # A pretrained model can have more outputs than its tokenizer has tokens.
    log_probs, _ = model.next_log_probs(np.array([[model.tokenizer.start_id]]), None)
    return decode_vocabulary(model.tokenizer, log_probs.shape[1])


@lru_cache(maxsize=2)
def decode_vocabulary(tokenizer: Tokenizer, size: int) -> list[str]:
    return decode_mid_text(tokenizer, [[token] for token in range(size)])
