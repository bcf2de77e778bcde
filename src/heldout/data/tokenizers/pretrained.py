"""Another model's tokenizer, with its ids as they are.

Its file always has a post-processor, which is how it is told from heldout's own. That names the
start token of a fine-tuned model. A net trained from nothing starts after a line end, as usual.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers.processors import TemplateProcessing

from heldout.data.hf_models import PRETRAINED_PREFIX, HfModel, start_id_of
from heldout.data.tokenizers.base import Ids, Tokenizer, byte_lengths_from, spells
from heldout.support.errors import HeldoutError, require
from heldout.support.files import sha256

# A long text is encoded in stretches, each with this much of its neighbours on both sides.
_STRETCH, _MARGIN = 1 << 17, 1 << 10


class PretrainedTokenizer(Tokenizer):
    kind = "pretrained"

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        backend.encode_special_tokens = True  # a typed <|endoftext|> is text
        self.size = max(self.vocabulary.values()) + 1
        model = json.loads(backend.to_str())["model"]
        self.unknown_id = model.get("unk_id", self.vocabulary.get(model.get("unk_token") or ""))

    @cached_property
    def sha256(self) -> str:
        """The same as under `eval hf:`, so that `compare` sets the two side by side."""
        return sha256("\0".join(self.pieces).encode())

    @cached_property
    def start_id(self) -> int:
        # Some tokenizers drop a line end, and then a full stop stands for it.
        found = (self.backend.encode(text).ids for text in ("", "\n", "."))
        return int(next(filter(None, found), [0])[-1])

    def encode(self, text: str) -> Ids:
        return np.concatenate(list(self.encode_stream([text])))

    def encode_each(self, texts: Sequence[str]) -> list[Ids]:
        if max(map(len, texts), default=0) > _STRETCH:
            return super().encode_each(texts)
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(each.ids, np.int32) for each in encodings]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return (ids for ids, _ in self._stretches(chunks))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        return byte_lengths_from(text, np.concatenate([e for _, e in self._stretches([text])]))

    def is_lossless(self, text: str, ids: Ids) -> bool:
        return spells(self.decode(ids.tolist()), text)

    def _stretches(self, chunks: Iterable[str]) -> Iterator[tuple[Ids, Ids]]:
        """Ids, and the character at which each ends. One long string takes 100x the memory."""
        held, base, done = "", 0, 0  # `held` begins at `base`, and its first `done` are context
        for chunk in chain(chunks, [None]):
            held += chunk or ""
            while chunk is None or len(held) > _STRETCH:
                is_last = len(held) <= _STRETCH
                encoding = self.backend.encode(held[:_STRETCH], add_special_tokens=False)
                starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
                starts, limit = np.maximum.accumulate(starts), _STRETCH - _MARGIN * (not is_last)
                low, high = np.searchsorted(starts, [done, limit + is_last])
                yield np.array(encoding.ids[low:high], np.int32), base + ends[low:high]
                if is_last:
                    return
                # The next context begins with a token, so that a run of one letter is cut alike.
                near = starts[(starts >= limit - _MARGIN) & (starts < limit)]
                cut = int(near[0]) if len(near) else limit - _MARGIN
                held, base, done = held[cut:], base + cut, limit - cut


def load_tokenizer(name: str, with_start_token: bool = False) -> PretrainedTokenizer:
    """From a tokenizer.json, a model's folder or a name on the Hub."""
    name, start = name.removeprefix(PRETRAINED_PREFIX), None
    path = Path(name).expanduser()
    if path.is_file() or path.suffix == ".json":
        require(path.is_file(), f"There is no file {name}. Check tokenizer.name.")
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise HeldoutError(f"{name} is not a whole tokenizer.json ({error}).") from None
    else:
        loaded = HfModel(name).tokenizer()
        require(loaded.is_fast, f"{name} has no tokenizer.json, which a run needs to hold.")
        backend, start = loaded.backend_tokenizer, start_id_of(loaded) if with_start_token else None
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    backend.post_processor = starting_with(backend, start)
    return PretrainedTokenizer(tokenizers.Tokenizer.from_str(backend.to_str()))


def starting_with(backend: tokenizers.Tokenizer, start_id: int | None) -> TemplateProcessing:
    if start_id is None:
        return TemplateProcessing(single="$A")
    token = {"id": "start", "ids": [start_id], "tokens": [backend.id_to_token(start_id)]}
    return TemplateProcessing(single="start $A", special_tokens=[token])
