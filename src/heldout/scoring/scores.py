"""Per-token log-probabilities with their text. Every figure and picture is computed from these."""

import json
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from heldout.scoring import statistics
from heldout.scoring.model import Ids, LogProbs

_SLICE = 1 << 22  # tokens or characters handled at once, to bound the temporary arrays


@dataclass(frozen=True)
class ScoringProtocol:
    text_sha256: str
    tokenizer_sha256: str
    tokenizer: str
    window: int | None
    stride: int | None
    precision: str
    name: str = "heldout"
    mixing: str | None = None  # where a mixture's weights come from
    adapt: str | None = None  # how the model learned from the text that it had scored
    per: str | None = None  # the items that were each scored alone
    start_token: str | None = None  # of a pretrained model: in "every window" or the "first window"

    @property
    def label(self) -> str:
        """Tells apart the ways in which one model can score one text. It suits a file's name."""
        spans = self.window and f"window{self.window}-stride{self.stride}"
        parts = self.name, spans, self.per, self.start_token, self.adapt
        return "-".join(str(each).replace(" ", "-") for each in parts if each)

    def to_dict(self) -> dict[str, Any]:
        optional = ("mixing", "adapt", "per", "start_token")
        return {k: v for k, v in vars(self).items() if v is not None or k not in optional}


@dataclass(frozen=True)
class Scores:
    text: bytes  # UTF-8
    log_probs: LogProbs  # [tokens], natural logarithms
    byte_lengths: Ids  # [tokens], the bytes of the text that each token stands for
    unknown_tokens: int
    lossless: bool  # whether the tokens spell out the text exactly
    protocol: ScoringProtocol

    @property
    def nats(self) -> float:
        return 0.0 - float(self.log_probs.sum(dtype=np.float64))

    def byte_ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.byte_lengths, dtype=np.int64)

    def blocks(self) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]:
        """Nats, tokens and bytes of each block. Blocks are cut by bytes, the same for any model."""
        count = statistics.block_count(len(self.text))
        edges = np.arange(count + 1) * len(self.text) // count
        nats, tokens, offset = np.zeros(count), np.zeros(count), 0
        for start in range(0, len(self.log_probs), _SLICE):
            ends = offset + np.cumsum(self.byte_lengths[start : start + _SLICE], dtype=np.int64)
            block = np.searchsorted(edges[1:-1], ends)
            nats -= np.bincount(block, self.log_probs[start : start + _SLICE], count)
            tokens += np.bincount(block, minlength=count)
            offset = int(ends[-1])
        return nats, tokens, np.diff(edges).astype(np.float64)

    def summary(self) -> dict[str, Any]:
        nats, tokens, words = self.nats, len(self.log_probs), count_words(self.text.decode())
        interval = statistics.loss_interval(*self.blocks()[:2])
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
            "zero_probability_tokens": int(np.isneginf(self.log_probs).sum()),
            "perplexity_ci95": interval and [exp(bound) for bound in interval],
            "protocol": self.protocol.to_dict(),
        }

    def to_bytes(self) -> bytes:
        facts = {
            "unknown_tokens": self.unknown_tokens,
            "lossless": self.lossless,
            "protocol": self.protocol.to_dict(),
        }
        narrow = np.min_scalar_type(int(self.byte_lengths.max()))
        return safetensors.numpy.save(
            {
                "log_probs": np.ascontiguousarray(self.log_probs, np.float32),
                "byte_lengths": self.byte_lengths.astype(narrow),
                "text": np.frombuffer(self.text, np.uint8),
                "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8),
            }
        )

    @staticmethod
    def from_bytes(content: bytes) -> "Scores":
        arrays = safetensors.numpy.load(content)
        facts = json.loads(arrays["facts"].tobytes())
        return Scores(
            text=arrays["text"].tobytes(),
            log_probs=arrays["log_probs"],
            byte_lengths=arrays["byte_lengths"],
            unknown_tokens=facts["unknown_tokens"],
            lossless=facts["lossless"],
            protocol=ScoringProtocol(**facts["protocol"]),
        )


def exp(value: float) -> float:
    """An exponential that overflows to infinity."""
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf


def count_words(text: str) -> int:
    count = 0
    for start in range(0, len(text), _SLICE):
        straddles = start and not text[start - 1].isspace() and not text[start].isspace()
        count += len(text[start : start + _SLICE].split()) - bool(straddles)
    return count
