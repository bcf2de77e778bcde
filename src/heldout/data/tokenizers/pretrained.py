"""What all pretrained tokenizers share, and the copy of one that a run holds.

A run holds one tokenizer.json, with its ids unchanged. The file always has a post-processor, which
tells it from heldout's own tokenizers and stores the `Conventions`. So a run folder or a checkpoint
needs nothing else to tokenize as in training.
"""

import dataclasses
import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers.processors import TemplateProcessing

from heldout.data.documents import DocumentText
from heldout.data.hf_models import PRETRAINED_PREFIX, HfModel, chat_template_of, start_id_of
from heldout.data.tokenizers.base import Ids, Tokenizer, code_points
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256

# A long text is encoded in windows of this many characters, which overlap by the margin.
_WINDOW, _MARGIN = 1 << 17, 1 << 10
_TAIL_TOKENS = 32  # of a document, in which its own end token is looked for
# These settings of a tokenizer.json change no token id. heldout turns BPE dropout off.
_IGNORED = ("trim_offsets", "dropout")


@dataclass(frozen=True)
class Conventions:
    """How a run uses special tokens. Only a fine-tuned model has start and end tokens."""

    start_id: int | None = None
    end_ids: tuple[int, ...] = ()  # generation stops at any; the first one closes a document
    special_tokens: bool = False  # whether a marker such as <|endoftext|> in a text is that token
    closes_documents: bool = False
    chat_template: str | None = None

    @staticmethod
    def stored_in(tokenizer_json: dict[str, Any]) -> "Conventions":
        stored = tokenizer_json["post_processor"].get("special_tokens", {})
        return Conventions(
            start_id=stored["start"]["ids"][0] if "start" in stored else None,
            end_ids=tuple(stored["end"]["ids"]) if "end" in stored else (),
            special_tokens="special_tokens" in stored,
            closes_documents="closes_documents" in stored,
            chat_template=stored.get("chat_template", {"tokens": [None]})["tokens"][0],
        )

    def post_processor(self, backend: tokenizers.Tokenizer) -> TemplateProcessing:
        """Return a template that adds only the start token. Its other entries are just stored."""
        entries: dict[str, Sequence[int] | None] = {
            "start": None if self.start_id is None else [self.start_id],
            "end": self.end_ids or None,
            "special_tokens": [] if self.special_tokens else None,
            "closes_documents": [] if self.closes_documents else None,
        }
        stored = [
            {"id": name, "ids": list(ids), "tokens": [backend.id_to_token(i) for i in ids]}
            for name, ids in entries.items()
            if ids is not None
        ]
        if self.chat_template:
            stored.append({"id": "chat_template", "ids": [0], "tokens": [self.chat_template]})
        single = "$A" if self.start_id is None else "start $A"
        return TemplateProcessing(single=single, special_tokens=stored)


class ForeignTokenizer(Tokenizer):
    """A tokenizer that was learned elsewhere. It warns, once each, of ways to misread a text."""

    kind = "pretrained"

    def __init__(
        self,
        backend: Any,
        added_tokens: dict[int, tokenizers.AddedToken],
        special_tokens: bool,
        chat_template: str | None,
    ) -> None:
        super().__init__(backend)
        inner = getattr(backend, "backend_tokenizer", backend)  # `transformers` may wrap one
        self._fast: Any = inner if isinstance(inner, tokenizers.Tokenizer) else None
        self.special_tokens, self.chat_template = special_tokens, chat_template
        self._spells_markers = not (special_tokens or chat_template)
        self.skips_start = bool(chat_template)  # many templates begin with the start token
        self._markers = {i: each.content for i, each in added_tokens.items() if each.special}
        self._marker_pattern = re.compile("|".join(map(re.escape, self._markers.values())))
        self.special_ids = frozenset(self._markers)
        self._warned_of_markers = self._warned_of_loss = False

    @cached_property
    def sha256(self) -> str:
        return sha256("\0".join(self.pieces).encode())

    @cached_property
    def rules_sha256(self) -> str | None:  # type: ignore[override]
        return rules_sha256(self._fast) if self._fast else None

    def decode_each(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        if self._fast is None:
            return super().decode_each(sequences)
        return list(self._fast.decode_batch(sequences, skip_special_tokens=False))

    def is_chat(self, content: bytes) -> bool:
        has_markers = self.chat_template and self._markers
        return bool(has_markers and self._marker_pattern.search(content.decode()))

    def _skipped(self, ids: Sequence[int]) -> int:
        """Return how many of a text's first tokens are the start token, which is never scored."""
        return self.skips_start and len(ids) > 0 and ids[0] == self.start_id in self.special_ids

    def warn_of_markers(self, texts: Iterable[str]) -> None:
        """Warn of a special token that is read as text, or of one that doubles the start token."""
        if self._warned_of_markers or self.chat_template or not self._markers:
            return
        if self.special_tokens:
            start = self.start_token_text
            if start in self._markers.values() and any(e.startswith(str(start)) for e in texts):
                self._warned_of_markers = True
                log.warning(
                    f"The text begins with {start}, the start token that heldout puts before every "
                    "text (except under --protocol hf). Remove it, or the model sees it twice."
                )
        elif found := next(filter(None, map(self._marker_pattern.search, texts)), None):
            self._warned_of_markers = True
            log.warning(
                f"The text holds {found[0]}, which is read as plain text. To read it as a special "
                "token, add --special-tokens (data.special_tokens=true when training)."
            )

    @abstractmethod
    def _character_ends(self, text: str) -> Ids:
        """Return the character offset at which each of the text's tokens ends."""

    def byte_lengths(self, text: str, ids: Ids) -> Ids:
        # The first of the tokens that share a character gets its bytes, and the last one the rest.
        ends = np.maximum.accumulate(self._character_ends(text))
        ends[-1:] = len(text)
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], code_points(text), side="right")
        return np.diff(np.append(0, np.cumsum(widths))[ends], prepend=0)

    def is_lossless(self, text: str, ids: Ids) -> bool:
        decoded = self.decode(ids.tolist())
        if self.skips_start and self.start_id in self.special_ids:
            text = text.removeprefix(self._markers[self.start_id])
        # Llama's decoder strips the space that its encoder adds, and so a text's own first space.
        if text in (decoded, " " + decoded):
            return True
        adds_spaces = len(decoded) > len(text) and decoded.replace(" ", "") == text.replace(" ", "")
        has_unknown = self.unknown_id is not None and self.unknown_id in ids  # reported already
        if not (self._warned_of_loss or adds_spaces or has_unknown):
            self._warned_of_loss = True
            same = next((i for i, c in enumerate(text) if decoded[i : i + 1] != c), len(text))
            around = slice(max(0, same - 10), same + 10)
            log.warning(
                f"This tokenizer changes the text: {text[around]!r} is read as "
                f"{decoded[around]!r}. What it loses is never predicted, so the perplexity is too "
                "low for the text as written, and there are no bits per byte."
            )
        return False


class PretrainedTokenizer(ForeignTokenizer):
    """The copy that a run holds."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        content = json.loads(backend.to_str())
        self.conventions = conventions = Conventions.stored_in(content)
        added = backend.get_added_tokens_decoder()
        super().__init__(backend, added, conventions.special_tokens, conventions.chat_template)
        self.closes_documents = conventions.closes_documents
        self.end_ids = frozenset(conventions.end_ids)
        if conventions.start_id is not None:
            self.start_token_text = self.decode([conventions.start_id])
        backend.encode_special_tokens = self._spells_markers
        model = content["model"]
        self.unknown_id = model.get("unk_id", self.vocabulary.get(model.get("unk_token") or ""))

    def with_conventions(self, **changes: Any) -> "PretrainedTokenizer":
        """Return this tokenizer with some fields of its `Conventions` replaced."""
        conventions = dataclasses.replace(self.conventions, **changes)
        return self if conventions == self.conventions else _copy_with(self.backend, conventions)

    @cached_property
    def start_id(self) -> int:
        # The empty text gives a fine-tuned model's start token. Any other net starts after a
        # newline, or after a full stop if its tokenizer drops newlines.
        found = (self.backend.encode(text).ids for text in ("", "\n", "."))
        return int(next(filter(None, found), [0])[-1])

    def encode(self, text: str) -> Ids:
        self.warn_of_markers([text])
        return np.concatenate([ids for ids, _ in self._encode_text(text)])

    def encode_each(self, texts: Sequence[str]) -> Sequence[Ids]:
        if max(map(len, texts), default=0) > _WINDOW:
            return super().encode_each(texts)
        self.warn_of_markers(texts)
        encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(each.ids[self._skipped(each.ids) :], np.int32) for each in encodings]

    def encode_stream(self, chunks: Iterable[str]) -> Iterator[Ids]:
        return (ids for ids, _ in self._encode_windows(chunks))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def _character_ends(self, text: str) -> Ids:
        return np.concatenate([ends for _, ends in self._encode_text(text)])

    def is_lossless(self, text: str, ids: Ids) -> bool:
        if self.closes_documents and isinstance(text, DocumentText):
            documents = [document for document, _ in text.documents()]
            return all(map(self.is_lossless, documents, self.encode_each(documents)))
        return super().is_lossless(text, ids)

    def _encode_text(self, text: str) -> Iterator[tuple[Ids, Ids]]:
        if self.closes_documents and isinstance(text, DocumentText):
            documents = text.documents()
            return self.encode_documents(([e], len(e) if ended else None) for e, ended in documents)
        return self._encode_windows([text])

    def encode_documents(
        self, documents: Iterable[tuple[Iterable[str], int | None]]
    ) -> Iterator[tuple[Ids, Ids]]:
        """Encode and close each (chunks, length). The last may be unfinished, and has no length.

        This yields what `_encode_windows` does, and an inserted token has no text. A model whose
        start token is not an end token gets both, as in its pretraining: `text</s><s>text</s>`.
        """
        has_own_start = self.start_id in self.special_ids - self.end_ids
        start, needs_start = 0, False
        for chunks, length in documents:
            tail: list[int] = []
            for ids, ends in self._encode_windows(chunks):
                if needs_start and len(ids):
                    needs_start = False
                    if ids[0] != self.start_id:
                        yield np.array([self.start_id], np.int32), np.array([start])
                tail = (tail + ids[-_TAIL_TOKENS:].tolist())[-_TAIL_TOKENS:]
                yield ids, start + ends
            start, needs_start = start + (length or 0), has_own_start
            if length and self._lacks_end_token(tail):
                yield np.array(self.conventions.end_ids[:1], np.int32), np.array([start])

    def _lacks_end_token(self, tail: list[int]) -> bool:
        """Return False for a document that is blank, or that ends in an end token of its own."""
        for token in reversed(tail):
            if self.decode([token]).strip():
                return token not in self.end_ids
        return len(tail) == _TAIL_TOKENS  # a longer document, which ends in much white space

    def _encode_windows(self, chunks: Iterable[str]) -> Iterator[tuple[Ids, Ids]]:
        """Yield token ids, and the character offset at which each token ends.

        Encoding one long string would take about 100 times its size in memory.
        """
        # `buffer` begins at `offset` of the text. Its first `context` characters were yielded.
        buffer, offset, context = "", 0, 0
        for chunk in chain(chunks, [None]):
            buffer += chunk or ""
            while chunk is None or len(buffer) > _WINDOW:
                is_last = len(buffer) <= _WINDOW
                encoding = self.backend.encode(buffer[:_WINDOW], add_special_tokens=False)
                starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
                starts, limit = np.maximum.accumulate(starts), _WINDOW - _MARGIN * (not is_last)
                low, high = np.searchsorted(starts, [context, limit + is_last])
                low += 0 if offset else self._skipped(encoding.ids)
                yield np.array(encoding.ids[low:high], np.int32), offset + ends[low:high]
                if is_last:
                    return
                # The next window begins with a token, so that a run of one letter is cut alike.
                near = starts[(starts >= limit - _MARGIN) & (starts < limit)]
                cut = int(near[0]) if len(near) else limit - _MARGIN
                buffer, offset, context = buffer[cut:], offset + cut, limit - cut


def load_tokenizer(
    name: str, with_start_token: bool = False, start_id: int | None = None
) -> PretrainedTokenizer:
    """Load a tokenizer from a tokenizer.json, a model's folder or a name on the Hub.

    `with_start_token` is for fine-tuning, and keeps the model's start token and end tokens.
    `start_id` then replaces the start token, as a saved configuration may require.
    """
    name, conventions = name.removeprefix(PRETRAINED_PREFIX), Conventions()
    path = Path(name).expanduser()
    if path.is_file() or path.suffix == ".json":
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise HeldoutError(f"Cannot read {name} as a tokenizer.json: {error}") from None
    else:
        source = HfModel(name)
        loaded = source.tokenizer()
        require(loaded.is_fast, f"{name} has no tokenizer.json for the run to keep. Use another.")
        backend = loaded.backend_tokenizer
        if with_start_token:
            start_id = start_id_of(loaded) if start_id is None else start_id
            conventions = Conventions(
                start_id, source.end_ids(loaded), chat_template=chat_template_of(loaded)
            )
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    return _copy_with(backend, conventions)


def _copy_with(backend: tokenizers.Tokenizer, conventions: Conventions) -> PretrainedTokenizer:
    copy = tokenizers.Tokenizer.from_str(backend.to_str())
    copy.post_processor = conventions.post_processor(copy)
    return PretrainedTokenizer(copy)


def single_token_id(tokenizer: Tokenizer, text: str) -> int:
    """Return the id of the one token that `text` names."""
    if text in tokenizer.vocabulary:
        return tokenizer.vocabulary[text]
    # SentencePiece puts a space before a text, which may be a token that decodes to nothing.
    ids = tokenizer.encode(text).tolist()
    if len(ids) == 2 and not tokenizer.decode(ids[:1]):
        ids = ids[1:]
    require(
        len(ids) == 1 and ids[0] != tokenizer.unknown_id,
        f"--start-token-text must be exactly one of the model's tokens, and {text!r} is not.",
    )
    return int(ids[0])


def rules_sha256(backend: tokenizers.Tokenizer) -> str:
    """Hash what turns a text into tokens: normalizer, pre-tokenizer, merges and added tokens."""
    content = json.loads(backend.to_str())
    model = content["model"]
    # A Unigram model's vocabulary holds the scores by which it segments a text.
    scores = [round(score, 6) for _, score in model["vocab"]] if model["type"] == "Unigram" else []
    rules = {
        "normalizer": _steps(content["normalizer"]),
        "pre_tokenizer": _steps(content["pre_tokenizer"]),
        "model": _without_defaults(model | {"vocab": scores}),
        "added": [_without_defaults(e) for e in content["added_tokens"] if not e["special"]],
    }
    return sha256(json.dumps(rules, sort_keys=True).encode())


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """List a normalizer's or pre-tokenizer's steps, however its Sequences are nested."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [_without_defaults(component)]
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the unset settings, which one library writes as null and another as "" or false."""
    return {key: value for key, value in settings.items() if value and key not in _IGNORED}
