"""A Kneser-Ney model as an ARPA file. docs/pretrained.md gives the spelling of its tokens.

An interpolated model is a backoff model too: a listed n-gram has its whole probability, and for
any other the context's backoff multiplies the probability of the order below.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from heldout.data.tokenizers.base import ByteExact, Tokenizer, byte_piece
from heldout.models.ngram import NgramModel
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.scoring.model import Ids
from heldout.support.errors import log, require
from heldout.support.terminal import metered

_NEVER = -99
_ROWS_AT_ONCE = 1 << 16
_KENLM_ORDERS = range(2, 7)


@dataclass(frozen=True)
class _Order:
    tokens: Ids  # [n-grams, n]
    probs: NDArray[np.float64]
    backoffs: NDArray[np.float32] | None  # of each as a context; the top order has none


def write(run: Run, path: Path) -> None:
    model = load_model(run.folder)
    assert isinstance(model, NgramModel)
    require(
        model.settings.smoothing == "kneser-ney",
        f"An ARPA model backs off to shorter contexts, and model.smoothing="
        f"{model.settings.smoothing} does not. Train it with kneser-ney.",
    )
    tokenizer, orders = model.tokenizer, list(_orders(model))
    names, start = np.array(_spellings(tokenizer), object), tokenizer.start_id
    has_sentences = tokenizer.kind == "word"
    absent = [each for each in ("</s>", "<unk>") if each not in set(names)]
    # A text begins as if after a line end. Among words nothing else follows one, and <s> takes
    # its place. Otherwise the text is one sentence, and <s> has a copy of what follows it.
    starting = [np.flatnonzero(each.tokens[:, 0] == start) for each in orders]
    counts = [
        len(e.probs) + len(rows) * (not has_sentences)
        for e, rows in zip(orders, starting, strict=True)
    ]
    counts[0] = len(names) + 1 + len(absent)
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={c}\n" for n, c in enumerate(counts, 1)))
        for length, (order, first) in enumerate(zip(orders, starting, strict=True), 1):
            file.write(f"\n\\{length}-grams:\n")
            rows = np.arange(len(order.probs))
            if length == 1:
                file.writelines(f"{_NEVER}\t{name}\n" for name in absent)
            elif has_sentences:
                rows = np.delete(rows, first)
            file.writelines(_lines(order, first, names, "<s>"))
            slices = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
            for part in metered(slices, f"Writing {length}-grams", len(rows)):
                file.writelines(_lines(order, part, names))
        file.write("\n\\end\\\n")
    if len(orders) not in _KENLM_ORDERS:
        log.warning("KenLM's usual build reads orders 2 to 6, and this file has %d.", len(orders))


def _orders(model: NgramModel) -> Iterator[_Order]:
    size = model.tokenizer.size
    tables = [table for table in model.tables if len(table.keys)]
    tokens, suffixes = np.arange(size, dtype=np.int32)[:, None], np.zeros(size, np.int64)
    probs = tables[0].weights + np.float64(tables[0].backoffs[0]) / size
    for index, table in enumerate(tables):
        if index:
            contexts, last = np.divmod(table.keys, size)
            # The number of each n-gram without its first token, in the order below.
            suffixes = np.searchsorted(tables[index - 1].keys, suffixes[contexts] * size + last)
            probs = table.weights + table.backoffs[contexts] * probs[suffixes]
            tokens = np.column_stack([tokens[contexts], last.astype(np.int32)])
        yield _Order(tokens, probs, tables[index + 1].backoffs if index + 1 < len(tables) else None)


def _lines(order: _Order, rows: Ids, names: NDArray[np.object_], first: str = "") -> list[str]:
    words, log_probs = names[order.tokens[rows]], np.minimum(0, np.log10(order.probs[rows]))
    if first:
        words[:, 0] = first
        log_probs = log_probs if words.shape[1] > 1 else np.full(len(rows), _NEVER)
    pairs = zip(log_probs.tolist(), map(" ".join, words.tolist()), strict=True)
    if order.backoffs is None:
        return [f"{log_prob:.7g}\t{ngram}\n" for log_prob, ngram in pairs]
    backoffs = np.where(words[:, -1] == "</s>", 0, np.log10(order.backoffs[rows])).tolist()
    return [f"{p:.7g}\t{ngram}\t{b:.7g}\n" for (p, ngram), b in zip(pairs, backoffs, strict=True)]


def _spellings(tokenizer: Tokenizer) -> list[str]:
    def escaped(match: re.Match[str]) -> str:
        return "".join(map(byte_piece, match[0].encode(errors="surrogateescape")))

    if tokenizer.kind == "word":
        names = [re.sub(r"^<(?=/?s>$)|\0", escaped, piece) for piece in tokenizer.pieces]
        names[tokenizer.start_id] = "</s>"
    else:
        pieces = tokenizer.pieces
        if isinstance(tokenizer, ByteExact):
            pieces = [each.decode(errors="surrogateescape") for each in tokenizer.token_bytes]
        names = [re.sub("[<\\s\0-\x1f\x7f\udc80-\udcff]", escaped, piece) for piece in pieces]
    require(
        len(set(names)) == tokenizer.size and all(names),
        "ARPA needs a different spelling for each token, and this vocabulary does not have one.",
    )
    return names
