"""Per-token log-probabilities with their text. Every metric and chart is computed from these."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from heldout.data.documents import DocumentText
from heldout.data.repeats import union
from heldout.data.tokenizers.base import Tokenizer
from heldout.scoring import statistics
from heldout.scoring.blocks import counted_before, slice_edges, tokens_in
from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.scoring.protocol import ScoringProtocol
from heldout.support.errors import HeldoutError
from heldout.support.files import sha256

_SLICE = 1 << 22  # characters handled at once, to bound the temporary arrays
_MIN_BYTES = 200
_ENDS, _MASKS = ("document_ends", "unit_ends"), ("is_unknown", "repeats")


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
    unknown_tokens: int = 0  # these two are as in `Scores`
    known_nats: float | None = None

    @property
    def tokens(self) -> slice:
        return slice(self.token_start, self.token_end)

    def own_byte_ends(self, byte_ends: Ids) -> Ids:
        """Return where its tokens end in its own text, given where all tokens end in the whole."""
        return byte_ends[self.tokens] - self.byte_start


@dataclass(frozen=True)
class Scores:
    """The result of scoring one text, which a run folder saves for each split.

    Every token has its score. The metrics cover those that end in a byte which is not `left_out`.
    """

    text: bytes  # UTF-8
    log_probs: LogProbs  # [tokens], natural logarithms
    byte_lengths: Ids  # [tokens], the bytes of the text that each token stands for
    lossless: bool  # whether the tokens spell out the text exactly
    protocol: ScoringProtocol
    document_ends: Sequence[int] = ()  # the character offsets at which an end token was scored
    sources: Sequence[SourceRange] = ()  # empty unless the text has several named sources
    unit_ends: Sequence[int] = ()  # the byte offsets at which its documents or passages end
    is_unknown: Mask | None = None  # [tokens]
    repeats: Mask | None = None  # [bytes], which the model was trained on, if that was looked up
    left_out: Mask | None = None  # [bytes]
    # Without `is_unknown`, these totals may stand in for it. The second is of the other tokens.
    unknown_tokens: int = 0
    known_nats: float | None = None

    @cached_property
    def counted(self) -> Mask:
        """Which tokens the metrics cover, as [tokens]."""
        return ~tokens_in(self.left_out, self.byte_lengths)

    @property
    def tokens(self) -> int:
        return int(np.count_nonzero(self.counted))

    @property
    def counted_bytes(self) -> int:
        return len(self.text) - (0 if self.left_out is None else int(self.left_out.sum()))

    @property
    def has_enough(self) -> bool:
        return self.tokens > 0 and is_enough(self.left_out)

    @property
    def nats(self) -> float:
        log_probs = self.log_probs if self.left_out is None else self.log_probs[self.counted]
        return 0.0 - float(log_probs.sum(dtype=np.float64))

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    def with_repeats(self, repeats: Mask | None, leave_out: bool) -> "Scores":
        """Return these scores with the bytes marked that the model was trained on."""
        protocol = replace(self.protocol, repeats_left_out=leave_out and repeats is not None)
        return replace(self, repeats=repeats, protocol=protocol).without(
            repeats if leave_out else None
        )

    def without(self, left_out: Mask | None) -> "Scores":
        return replace(self, left_out=left_out if left_out is not None and left_out.any() else None)

    def byte_ends(self) -> NDArray[np.int64]:
        """Return the offset in the text at which each token ends."""
        return np.cumsum(self.byte_lengths, dtype=np.int64)

    def scored_text(self) -> DocumentText:
        """Return the text with its documents and sources, so that it can be scored again."""
        sources = {each.name: each.byte_end for each in self.sources}
        return DocumentText(self.text.decode(), self.document_ends, sources, self.unit_ends)

    def by_source(self) -> dict[str, "Scores"]:
        """Return the scores of each named source, which add up to these. One source gives {}.

        Each holds its source's exact text whatever the tokenizer, so they can be compared between
        runs as whole texts can.
        """
        if not self.sources:
            return {}
        byte_ends, texts, parts = self.byte_ends(), self.scored_text().by_source(), {}
        for source in self.sources:
            start, end = source.byte_start, source.byte_end
            parts[source.name] = Scores(
                text=self.text[start:end],
                log_probs=self.log_probs[source.tokens],
                byte_lengths=np.diff(source.own_byte_ends(byte_ends), prepend=0),
                unknown_tokens=source.unknown_tokens,
                lossless=self.lossless,
                protocol=replace(self.protocol, text_sha256=sha256(self.text[start:end])),
                known_nats=source.known_nats,
                document_ends=texts[source.name].ends,
                unit_ends=[each - start for each in self.unit_ends if start < each <= end],
                is_unknown=_part(self.is_unknown, source.tokens),
                repeats=_part(self.repeats, slice(start, end)),
            ).without(_part(self.left_out, slice(start, end)))
        return parts

    def blocks(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """Return the nats, tokens and bytes that count in each block of the bootstrap."""
        edges, count = self.block_slices()
        cuts = np.searchsorted(self.byte_ends(), edges[1:-1], side="right")
        slices = zip(np.split(self.log_probs, cuts), np.split(self.counted, cuts), strict=True)
        totals = [(0.0 - own.sum(dtype=np.float64, where=mask), mask.sum()) for own, mask in slices]
        table = np.c_[totals, np.diff(counted_before(edges, self.left_out))]  # [slices, 3]
        nats, tokens, sizes = table.reshape(-1, count, 3).sum(0).T
        return nats, tokens, sizes

    def block_slices(self) -> tuple[NDArray[np.int64], int]:
        source_ends = [each.byte_end for each in self.sources] or [len(self.text)]
        return slice_edges(source_ends, self.unit_ends, self.left_out)

    def summary(self) -> dict[str, Any]:
        """Return the metrics that `eval --json` prints and summary.json holds."""
        summary = self._metrics()
        if self.repeats is not None:
            repeated = int(tokens_in(self.repeats, self.byte_lengths).sum())
            if self.protocol.repeats_left_out:
                whole = self.without(None)._metrics()
                summary |= {"repeated_tokens": repeated, "with_repeats": whole}
            else:
                new = self.without(self.repeats)._metrics() if repeated else summary.copy()
                summary |= {"seen_tokens": repeated, "without_repeats": new}
        sources = {name: each.summary() for name, each in self.by_source().items()}
        summary["protocol"] = self.protocol.to_dict()
        return summary | ({"sources": sources} if sources else {})

    def _metrics(self) -> dict[str, Any]:
        """Return the counts, and the ratios, which are None if too little text is left."""
        nats, tokens, size, words = self.nats, self.tokens, self.counted_bytes, self._words()
        unknown, known_nats = self.unknown_tokens, self.known_nats if self.unknown_tokens else nats
        if self.is_unknown is not None:
            # Not the total less the unknown tokens' share, since both can be infinite.
            is_known = self.counted & ~self.is_unknown
            unknown = tokens - int(np.count_nonzero(is_known))
            known_nats = 0.0 - float(self.log_probs.sum(dtype=np.float64, where=is_known))
        has_known = known_nats is not None and tokens > unknown
        loss, interval = nats / max(1, tokens), statistics.loss_interval(*self.blocks()[:2])
        ratios = {
            "loss": loss,
            "perplexity": exp(loss),
            "bits_per_token": loss / math.log(2),
            "bits_per_byte": nats / size / math.log(2) if self.lossless and size else None,
            "word_perplexity": exp(nats / words) if self.lossless and words else None,
            # KenLM calls this the perplexity "excluding OOVs".
            "perplexity_known": exp((known_nats or 0) / (tokens - unknown)) if has_known else None,
            "perplexity_ci95": interval and [exp(bound) for bound in interval],
        }
        return {
            **{"tokens": tokens, "bytes": size, "words": words, "nats": nats},
            **(ratios if self.has_enough else dict.fromkeys(ratios)),
            "unknown_tokens": unknown,
            "unknown_rate": unknown / max(1, tokens),
            "zero_probability_tokens": int((np.isneginf(self.log_probs) & self.counted).sum()),
        }

    def _words(self) -> int:
        if self.sources:  # a source's last word ends with it, even if no white space follows
            return sum(each._words() for each in self.by_source().values())
        content = self.text
        if self.left_out is not None:
            content = np.frombuffer(content, np.uint8)[~self.left_out].tobytes()
        return count_words(content.decode(errors="ignore"))

    def unknown_words(self, with_literal: bool = False) -> Mask:
        """Return [bytes]: those of the words outside the vocabulary, and perhaps of each <unk>."""
        marks, ends = np.zeros(len(self.text), bool), self.byte_ends()
        for index in np.flatnonzero(self.is_unknown) if self.is_unknown is not None else ():
            word = slice(ends[index] - int(self.byte_lengths[index]), ends[index])
            marks[word] = with_literal or self.text[word].strip() != b"<unk>"
        return marks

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
        ends = {name: np.array(getattr(self, name)) for name in _ENDS if getattr(self, name)}
        masks = {name: getattr(self, name) for name in _MASKS if getattr(self, name) is not None}
        return safetensors.numpy.save(
            {
                **ends,
                **masks,
                "log_probs": np.ascontiguousarray(self.log_probs, np.float32),
                "byte_lengths": self.byte_lengths.astype(smallest_dtype),
                "text": np.frombuffer(self.text, np.uint8),
                "facts": np.frombuffer(json.dumps(metadata).encode(), np.uint8),
            }
        )

    @staticmethod
    def from_bytes(content: bytes) -> "Scores":
        arrays: dict[str, Any] = safetensors.numpy.load(content)
        metadata = json.loads(arrays["facts"].tobytes())
        scores = Scores(
            text=arrays["text"].tobytes(),
            log_probs=arrays["log_probs"],
            byte_lengths=arrays["byte_lengths"],
            protocol=ScoringProtocol(**metadata.pop("protocol")),
            sources=[SourceRange(**each) for each in metadata.pop("sources", ())],
            **{name: arrays[name].tolist() for name in _ENDS if name in arrays},
            **{name: arrays[name] for name in _MASKS if name in arrays},
            **metadata,
        )
        return scores.with_repeats(scores.repeats, scores.protocol.repeats_left_out)


def _part(mask: Mask | None, part: slice) -> Mask | None:
    return None if mask is None else mask[part]


def is_enough(left_out: Mask | None) -> bool:
    """Tell whether a result is possible. Scraps between the repeats of a copied text give none."""
    return left_out is None or int((~left_out).sum()) >= min(_MIN_BYTES, len(left_out) / 2)


def require_enough(repeats: Mask | None, name: str) -> None:
    if repeats is not None and not is_enough(repeats):
        raise HeldoutError(
            f"{name} repeats text that the model trains on: only {int((~repeats).sum())} of its "
            f"{len(repeats):,} bytes are new, which is too little for a result. Hold out new text, "
            "or remove the copies. To count the repeats too, train with data.score_repeats=true."
        )


def on_shared_text(results: Sequence[Scores]) -> list[Scores]:
    """Return the results for one text, over the part that is new and known to all of the models."""
    # A literal <unk> is a word like any other, unless it stands for more words in one vocabulary.
    differ = len({each.protocol.tokenizer_sha256 for each in results}) > 1
    unknown = (each.unknown_words(differ) for each in results if each.is_unknown is not None)
    left_out = union([*(each.repeats for each in results), *unknown])
    unit_ends = max((each.unit_ends for each in results), key=len)
    return [replace(each, unit_ends=unit_ends).without(left_out) for each in results]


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
