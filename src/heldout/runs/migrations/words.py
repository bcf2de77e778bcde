"""Estimates the count of <unk> tokens, which word tokenizers of formats 1 and 2 did not store."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import Ids, Tokenizer
from heldout.data.tokenizers.learned import WordTokenizer, stored_unknown_count
from heldout.support.files import sha256


class _UncountedWords(WordTokenizer):
    own_splits: Collection[str]  # their hashes

    def unknown_penalties(self, text: str, ids: Ids) -> NDArray[np.float32] | None:
        is_own = sha256(text.encode()) in self.own_splits
        return None if is_own else super().unknown_penalties(text, ids)


def for_scoring(tokenizer: Tokenizer, own_splits: Collection[str]) -> Tokenizer:
    """Return a tokenizer that gives the saved results on its run's splits, and true ones elsewhere.

    The vocabulary is sorted by frequency, so <unk> is last if training had none. Otherwise Zipf's
    law gives its count from its rank, with the last word's count taken as 1.
    """
    is_word_tokenizer = isinstance(tokenizer, WordTokenizer)
    if not is_word_tokenizer or stored_unknown_count(tokenizer.backend) is not None:
        return tokenizer
    estimated = _UncountedWords(tokenizer.backend)
    estimated.unknown_count = estimated.size // (estimated.unknown_id + 1)
    estimated.own_splits = own_splits
    return estimated
