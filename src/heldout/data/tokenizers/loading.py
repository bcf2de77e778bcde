"""Rebuilds a tokenizer of any kind from its tokenizer.json."""

import tokenizers

from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.learned import (
    BpeTokenizer,
    CharTokenizer,
    WordTokenizer,
    stored_unknown_count,
)
from heldout.data.tokenizers.pretrained import PretrainedTokenizer


def tokenizer_from_json(content: str) -> Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # the library raises nothing more specific
        raise ValueError(str(error)) from None
    if backend.post_processor is not None and stored_unknown_count(backend) is None:
        return PretrainedTokenizer(backend)
    if isinstance(backend.model, tokenizers.models.WordLevel):
        return WordTokenizer(backend)
    return CharTokenizer(backend) if backend.pre_tokenizer is None else BpeTokenizer(backend)
