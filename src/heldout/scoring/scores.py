"""Per-token log-probabilities with their text. Every metric and chart is computed from these."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from heldout.data.documents import DocumentText, sources_of
from heldout.data.tokenizers.base import Tokenizer
from heldout.scoring import statistics
from heldout.scoring.model import Ids, LogProbs
from heldout.support.files import sha256

_SLICE = 1 << 22  # tokens or characters handled at once, to bound the temporary arrays


@dataclass(frozen=True)
class ScoringProtocol:
    """Everything beside the model's weights that affects a result."""

    text_sha256: str
    tokenizer_sha256: str
    tokenizer: str
    window: int | None
    stride: int | None
    precision: str
    name: str = "heldout"
    mixing: str | None = None  # where a mixture's weights come from
    adapt: str | None = None  # how the model learned from the text that it had scored
    per: str | None = None  # "line" or "document", if each was scored alone
    # Where a pretrained model's start token stands: in "every window" or the "first window".
    start_token: str | None = None
    start_token_text: str | None = None  # that token, if it is known
    start_token_overridden: bool = False  # whether it is another one than the model's own
    special_tokens: bool = False  # whether markers such as <|endoftext|> were read as special
    end_token: bool = False  # whether the model's end token was scored after each document
    no_end_token: bool = False  # whether --no-end-token left out those that the run would score
    tokenizer_rules_sha256: str | None = None  # of a pretrained tokenizer's merges and normaliser

    @property
    def variant(self) -> tuple[str | None, ...]:
        """The options that change one model's result on one text, other than `name` and window."""
        start = self.start_token_text if self.start_token_overridden else None
        return (
            *(self.per, self.start_token, self.adapt),
            start and f"start-{sha256(start.encode())[:8]}",  # a token's text is no file name
            "special-tokens" if self.special_tokens else None,
            "no-end-token" if self.no_end_token else None,
        )

    @property
    def label(self) -> str:
        """A file name that tells apart the ways in which one model can score one text."""
        spans = self.window and f"window{self.window}-stride{self.stride}"
        parts = self.name, spans, *self.variant
        return "-".join(str(each).replace(" ", "-") for each in parts if each)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, without the optional ones that do not apply."""
        optional = {each.name for each in fields(self) if each.default in (None, False)}
        return {key: value for key, value in vars(self).items() if value or key not in optional}


@dataclass(frozen=True)
class SourceRange:
    """The bytes and the tokens of one named source. As in a slice, each end is left out.

    The text is tokenized and scored as one sequence, so a token can straddle two sources. It
    belongs to the one that holds its last byte, as it does to a block of the bootstrap.
    """

    name: str
    byte_start: int
    byte_end: int
    token_start: int
    token_end: int

    @property
    def tokens(self) -> slice:
        return slice(self.token_start, self.token_end)

    def own_byte_ends(self, byte_ends: Ids) -> Ids:
        """Return where its tokens end in its own text, given where all tokens end in the whole."""
        return byte_ends[self.tokens] - self.byte_start


@dataclass(frozen=True)
class ScoredSource(SourceRange):
    """A source's range, with the two totals that need the token ids, which are not saved."""

    unknown_tokens: int
    known_nats: float | None


@dataclass(frozen=True)
class Scores:
    """The result of scoring one text, which a run folder saves for each split."""

    text: bytes  # UTF-8
    log_probs: LogProbs  # [tokens], natural logarithms
    byte_lengths: Ids  # [tokens], the bytes of the text that each token stands for
    unknown_tokens: int
    lossless: bool  # whether the tokens spell out the text exactly
    protocol: ScoringProtocol
    known_nats: float | None = None  # the negative log-likelihood without the unknown tokens
    document_ends: Sequence[int] = ()  # the character offsets at which an end token was scored
    sources: Sequence[ScoredSource] = ()  # empty unless the text has several named sources

    @property
    def nats(self) -> float:
        return 0.0 - float(self.log_probs.sum(dtype=np.float64))

    @property
    def perplexity_known(self) -> float | None:
        """The perplexity without the unknown tokens, which KenLM calls "excluding OOVs"."""
        nats = self.known_nats if self.unknown_tokens else self.nats
        known_tokens = len(self.log_probs) - self.unknown_tokens
        return exp(nats / known_tokens) if nats is not None and known_tokens else None

    def byte_ends(self) -> NDArray[np.int64]:
        """Return the offset in the text at which each token ends."""
        return np.cumsum(self.byte_lengths, dtype=np.int64)

    def scored_text(self) -> DocumentText:
        """Return the text with its documents and sources, so that it can be scored again."""
        sources = {each.name: each.byte_end for each in self.sources}
        return DocumentText(self.text.decode(), self.document_ends, sources)

    def by_source(self) -> dict[str, "Scores"]:
        """Return the scores of each named source, which add up to these. One source gives {}.

        Each holds its source's exact text whatever the tokenizer, so they can be compared between
        runs as whole texts can.
        """
        if not self.sources:
            return {}
        byte_ends, texts, parts = self.byte_ends(), self.scored_text().by_source(), {}
        for source in self.sources:
            content = self.text[source.byte_start : source.byte_end]
            parts[source.name] = Scores(
                text=content,
                log_probs=self.log_probs[source.tokens],
                byte_lengths=np.diff(source.own_byte_ends(byte_ends), prepend=0),
                unknown_tokens=source.unknown_tokens,
                lossless=self.lossless,
                protocol=replace(self.protocol, text_sha256=sha256(content)),
                known_nats=source.known_nats,
                document_ends=texts[source.name].ends,
            )
        return parts

    def blocks(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """Return the nats, tokens and bytes of each block of the bootstrap.

        Blocks are cut by bytes, so they are the same for every tokenizer. With several sources,
        each block takes an equal slice of every one. Their shares are fixed, so that one source is
        harder than another must not count as noise.
        """
        edges, count = self.block_slices()
        nats, tokens, offset = np.zeros(count), np.zeros(count), 0
        for start in range(0, len(self.log_probs), _SLICE):
            ends = offset + np.cumsum(self.byte_lengths[start : start + _SLICE], dtype=np.int64)
            block = np.searchsorted(edges[1:-1], ends) % count
            nats -= np.bincount(block, self.log_probs[start : start + _SLICE], count)
            tokens += np.bincount(block, minlength=count)
            offset = int(ends[-1])
        return nats, tokens, np.diff(edges).reshape(-1, count).sum(0, dtype=np.float64)

    def block_slices(self) -> tuple[NDArray[np.int64], int]:
        """Return the slices' byte offsets and the block count. Slice i is in block i % count."""
        source_ends = [each.byte_end for each in self.sources] or [len(self.text)]
        edges = _slice_edges(np.diff(source_ends, prepend=0))
        return edges, (len(edges) - 1) // len(source_ends)

    def summary(self) -> dict[str, Any]:
        """Return the metrics that `eval --json` prints and summary.json holds."""
        nats, tokens = self.nats, len(self.log_probs)
        interval = statistics.loss_interval(*self.blocks()[:2])
        sources = {name: each.summary() for name, each in self.by_source().items()}
        # A source's last word ends with it, even if no white space follows.
        words = sum(each["words"] for each in sources.values()) or count_words(self.text.decode())
        return {
            "tokens": tokens,
            "bytes": len(self.text),
            "words": words,
            "nats": nats,
            "loss": nats / tokens,
            "perplexity": exp(nats / tokens),
            "bits_per_token": nats / tokens / math.log(2),
            "bits_per_byte": nats / len(self.text) / math.log(2) if self.lossless else None,
            "word_perplexity": exp(nats / words) if self.lossless and words else None,
            "unknown_tokens": self.unknown_tokens,
            "unknown_rate": self.unknown_tokens / tokens,
            "perplexity_known": self.perplexity_known,
            "zero_probability_tokens": int(np.isneginf(self.log_probs).sum()),
            "perplexity_ci95": interval and [exp(bound) for bound in interval],
            "protocol": self.protocol.to_dict(),
            **({"sources": sources} if sources else {}),
        }

    def to_bytes(self) -> bytes:
        """Return the content of a safetensors file."""
        metadata = {
            "unknown_tokens": self.unknown_tokens,
            "known_nats": self.known_nats,
            "lossless": self.lossless,
            "protocol": self.protocol.to_dict(),
            **({"sources": [vars(each) for each in self.sources]} if self.sources else {}),
        }
        smallest_dtype = np.min_scalar_type(int(self.byte_lengths.max()))
        ends = {"document_ends": np.array(self.document_ends)} if self.document_ends else {}
        return safetensors.numpy.save(
            {
                **ends,
                "log_probs": np.ascontiguousarray(self.log_probs, np.float32),
                "byte_lengths": self.byte_lengths.astype(smallest_dtype),
                "text": np.frombuffer(self.text, np.uint8),
                "facts": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
            }
        )

    @staticmethod
    def from_bytes(content: bytes) -> "Scores":
        arrays = safetensors.numpy.load(content)
        metadata = json.loads(arrays["facts"].tobytes())
        return Scores(
            text=arrays["text"].tobytes(),
            log_probs=arrays["log_probs"],
            byte_lengths=arrays["byte_lengths"],
            protocol=ScoringProtocol(**metadata.pop("protocol")),
            document_ends=arrays["document_ends"].tolist() if "document_ends" in arrays else (),
            sources=[ScoredSource(**each) for each in metadata.pop("sources", ())],
            **metadata,
        )


def mean_scores(seeds: Sequence[Scores]) -> Scores:
    """Average each token's log-probability over the seeds, which gives their mean loss."""
    first, *others = seeds
    if not others:
        return first
    total = first.log_probs.astype(np.float64)
    for scores in others:
        total += scores.log_probs
    known_nats = [each.known_nats for each in seeds if each.known_nats is not None]
    return replace(
        first,
        log_probs=(total / len(seeds)).astype(np.float32),
        known_nats=sum(known_nats) / len(seeds) if len(known_nats) == len(seeds) else None,
        sources=(),
    )


def block_edges(text_bytes: int) -> NDArray[np.int64]:
    """Return the byte offsets at which the bootstrap cuts a text, with 0 and its end."""
    count = statistics.block_count(text_bytes)
    return np.arange(count + 1) * text_bytes // count


def _slice_edges(source_bytes: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the offsets that cut each source into as many slices as there are blocks."""
    total = int(source_bytes.sum())
    # The size of the source that a random byte is in, so that most slices are long enough.
    typical = sum(size**2 for size in source_bytes.tolist()) // max(1, total)
    count = max(statistics.block_count(typical), statistics.MIN_BLOCKS)
    count = min(count, statistics.block_count(total))
    starts = source_bytes.cumsum() - source_bytes
    return np.append(starts[:, None] + np.arange(count) * source_bytes[:, None] // count, total)


def find_source_ranges(
    source_ends: Mapping[str, int], tokens: Ids, byte_lengths: Ids, tokenizer: Tokenizer
) -> list[SourceRange]:
    """Return the sources' ranges, given the byte offset at which each ends, in the text's order.

    A source in which no token ends, such as an empty one, has no result and is left out.
    """
    if not source_ends:
        return []
    byte_ends, text_bytes = np.cumsum(byte_lengths, dtype=np.int64), max(source_ends.values())
    ranges: list[SourceRange] = []
    byte_start = token_start = 0
    for name, byte_end in source_ends.items():
        token_end = int(np.searchsorted(byte_ends, byte_end, side="right"))
        if token_end == len(tokens):
            byte_end = text_bytes
        elif tokenizer.start_id not in tokenizer.end_ids:
            # In `text</s><s>text` neither marker has bytes, and <s> belongs to the second source.
            first_empty = int(np.searchsorted(byte_ends, byte_end)) + 1
            if tokenizer.start_id in (empty := tokens[first_empty:token_end].tolist()):
                token_end = first_empty + empty.index(tokenizer.start_id)
        if token_end > token_start:
            ranges.append(SourceRange(name, byte_start, byte_end, token_start, token_end))
            byte_start, token_start = byte_end, token_end
    return ranges


def source_token_ends(text: str, tokens: Ids, tokenizer: Tokenizer) -> list[int]:
    """Return the token at which each source of a text ends, or [] if it has no named sources."""
    if not (source_ends := sources_of(text)):
        return []
    ranges = find_source_ranges(
        source_ends, tokens, tokenizer.byte_lengths(text, tokens), tokenizer
    )
    return [each.token_end for each in ranges]


def with_sources(
    scores: Scores, source_ends: Mapping[str, int], tokens: Ids, tokenizer: Tokenizer
) -> Scores:
    """Return the scores of `tokens`, marked with the sources that end at these byte offsets."""
    sources = []
    for each in find_source_ranges(source_ends, tokens, scores.byte_lengths, tokenizer):
        own_tokens, own_log_probs = tokens[each.tokens], scores.log_probs[each.tokens]
        totals = unknown_token_totals(own_tokens, own_log_probs, tokenizer.unknown_id)
        sources.append(ScoredSource(**vars(each), **totals))
    return replace(scores, sources=sources)


def unknown_token_totals(
    tokens: Ids, log_probs: LogProbs, unknown_id: int | None
) -> dict[str, Any]:
    """Return the fields `unknown_tokens` and `known_nats` of the `Scores` for these tokens."""
    if unknown_id is None:
        return {"unknown_tokens": 0, "known_nats": None}
    is_known = tokens != unknown_id
    return {
        "unknown_tokens": len(tokens) - int(np.count_nonzero(is_known)),
        # Not the total less the unknown tokens' share, since both can be infinite.
        "known_nats": 0.0 - float(log_probs.sum(dtype=np.float64, where=is_known)),
    }


def possible_token_counts(scores: Scores) -> set[int]:
    """Return how many tokens a text had, of which the Hugging Face recipe scored only some.

    There are two answers if the last window may have held only its unscored first token.
    """
    scored, window = len(scores.log_probs), scores.protocol.window
    if window is None or scores.protocol.stride != window:
        return {scored + 1}
    total = scored + math.ceil(scored / (window - 1))
    return {total} if total % window else {total, total + 1}


def exp(value: float) -> float:
    """Return e to the power of `value`, or infinity if that overflows."""
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf


def count_words(text: str) -> int:
    """Return `len(text.split())`, without a list of all the words in memory."""
    count = 0
    for start in range(0, len(text), _SLICE):
        splits_a_word = start and not text[start - 1].isspace() and not text[start].isspace()
        count += len(text[start : start + _SLICE].split()) - bool(splits_a_word)
    return count
