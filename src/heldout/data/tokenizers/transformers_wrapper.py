"""The tokenizer of an `hf:` model, called through `transformers` so that any class of it works."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from heldout.data.hf_models import start_id_of
from heldout.data.tokenizers.base import Ids, byte_lengths_from
from heldout.data.tokenizers.checks import TextChecks
from heldout.data.tokenizers.identity import rules_sha256, vocabulary_sha256
from heldout.data.tokenizers.pretrained import single_token_id


class TransformersTokenizer:
    """Gives a `transformers` tokenizer the attributes and methods of `Tokenizer` that score."""

    kind = "pretrained"
    closes_documents = False

    def __init__(
        self,
        backend: Any,
        end_ids: Sequence[int] = (),
        start_token_text: str | None = None,
        special_tokens: bool = False,
    ) -> None:
        self.backend, self.special_tokens = backend, special_tokens
        self.start_id, self.end_ids = start_id_of(backend), frozenset(end_ids)
        unknown = backend.unk_token_id
        if unknown is None and backend.is_fast:  # its model may have one that is not special
            name = getattr(backend.backend_tokenizer.model, "unk_token", None)
            unknown = backend.backend_tokenizer.token_to_id(name) if name else None
        # GPT-2 names its end token as its unknown one, and never produces it.
        self.unknown_id = None if unknown in (backend.eos_token_id, self.start_id) else unknown
        self.checks = TextChecks(backend.added_tokens_decoder, self.unknown_id, special_tokens)
        self.special_ids, own_start_id = frozenset(self.checks.markers), self.start_id
        self.start_token_text: str | None = None  # looking up another token encodes its text
        if start_token_text is not None:
            self.start_id = single_token_id(self, start_token_text)
        self.start_token_overridden = self.start_id != own_start_id
        self.start_token_text = self.decode([self.start_id])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self.backend.get_vocab())

    @cached_property
    def sha256(self) -> str:
        return vocabulary_sha256(self.vocabulary)

    @cached_property
    def rules_sha256(self) -> str | None:
        return rules_sha256(self.backend.backend_tokenizer) if self.backend.is_fast else None

    def encode(self, text: str) -> Ids:
        return self.encode_each([text])[0]

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        self.checks.warn_of_markers(texts)
        self.checks.warn_of_second_start_token(texts, self.start_token_text)
        return [np.array(ids, np.int64) for ids in self._tokenize(list(texts))["input_ids"]]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        if not self.backend.is_fast:
            return [self.decode(ids) for ids in sequences]
        fast = self.backend.backend_tokenizer
        return list(fast.decode_batch(sequences, skip_special_tokens=False))

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        offsets = self._tokenize(text, return_offsets_mapping=True)["offset_mapping"]
        return byte_lengths_from(text, np.array([end for _, end in offsets], np.int64))

    def is_lossless(self, text: str, ids: Ids) -> bool:
        return self.checks.check_round_trip(text, ids, self.decode(ids.tolist()))

    def _tokenize(self, text: str | list[str], **options: bool) -> Any:
        options["split_special_tokens"] = not self.special_tokens
        return self.backend(text, add_special_tokens=False, verbose=False, **options)
