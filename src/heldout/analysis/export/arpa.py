"""Writes a Kneser-Ney model as an ARPA file. docs/pretrained.md gives the spelling of its tokens.

An interpolated model is a backoff model too: a listed n-gram has its whole probability, and for
any other the context's backoff multiplies the probability of the order below.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from heldout.data.tokenizers.base import FixedBytesTokenizer, Tokenizer, byte_piece
from heldout.models.ngram import NgramModel
from heldout.scoring.model import Ids
from heldout.support.errors import log, require
from heldout.support.terminal import metered

COMPRESSIONS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz"}  # those that KenLM reads
# The words that KenLM, SRILM, Kaldi or OpenFst give a meaning. KenLM reads <UNK> as <unk>.
_RESERVED_WORD = re.compile(r"</?s>|<unk>|<eps>|<epsilon>|#0|-pau-", re.IGNORECASE)
# A NUL ends a word in KenLM. A typed <0x3C> must stay apart from an escaped character.
_ESCAPED_IN_WORDS = re.compile(r"\0|<(?=0x[0-9A-F]{2}>)")
_ESCAPED_IN_SUBWORDS = re.compile("[<\\s\0-\x1f\x7f\udc80-\udcff]")
_LOG_ZERO = -99  # ARPA's log10 of a probability of zero
_ROWS_AT_ONCE = 1 << 16


class _Order(NamedTuple):
    """All n-grams of one length."""

    tokens: Ids  # [n-grams, n]
    probs: NDArray[np.float64]
    backoffs: NDArray[np.float32] | None  # of each as a context; the top order has none


def write(model: NgramModel, path: Path) -> None:
    """Create the file `path`, compressed if its ending says so."""
    require(model.settings.smoothing == "kneser-ney", "ARPA needs model.smoothing=kneser-ney.")
    tokenizer, orders = model.tokenizer, list(_orders(model))
    names, start = np.array(_spellings(tokenizer), object), tokenizer.start_id
    has_sentences = tokenizer.kind == "word"
    missing_markers = [each for each in ("</s>", "<unk>") if each not in set(names)]
    # A text begins as if after a line end. Among words nothing else follows one, and <s> takes
    # its place. Otherwise the text is one sentence, and <s> has a copy of what follows it.
    after_start = [np.flatnonzero(each.tokens[:, 0] == start) for each in orders]
    counts = [
        len(order.probs) + len(rows) * (not has_sentences)
        for order, rows in zip(orders, after_start, strict=True)
    ]
    counts[0] = len(names) + 1 + len(missing_markers)
    options: Any = {"format": COMPRESSIONS.get(path.suffix.lower()), "compresslevel": 6}
    with xopen(path, "wt", newline="", threads=0, **options) as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={c}\n" for n, c in enumerate(counts, 1)))
        for length, (order, start_rows) in enumerate(zip(orders, after_start, strict=True), 1):
            file.write(f"\n\\{length}-grams:\n")
            rows = np.arange(len(order.probs))
            if length == 1:
                file.writelines(f"{_LOG_ZERO}\t{name}\n" for name in missing_markers)
            elif has_sentences:
                rows = np.delete(rows, start_rows)
            file.writelines(_lines(order, start_rows, names, "<s>"))
            slices = np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
            for part in metered(slices, f"Writing {length}-grams", len(rows)):
                file.writelines(_lines(order, part, names))
        file.write("\n\\end\\\n")
    if has_sentences:
        log.info(
            "To get heldout's results, query ' '.join(line.split()): heldout splits words at all "
            "white space, a no-break space included, and KenLM only at that of ASCII."
        )
        _report_escaped_words(tokenizer, names.tolist())


def _orders(model: NgramModel) -> Iterator[_Order]:
    """Yield the n-grams of each length, with their interpolated probabilities."""
    size = model.tokenizer.size
    tables = [table for table in model.tables if len(table.keys)]
    tokens, suffixes = np.arange(size, dtype=np.int32)[:, None], np.zeros(size, np.int64)
    probs = tables[0].weights + np.float64(tables[0].backoffs[0]) / size
    for index, table in enumerate(tables):
        if index:
            contexts, last = np.divmod(table.keys, size)
            # The index of each n-gram without its first token, in the order below.
            suffixes = np.searchsorted(tables[index - 1].keys, suffixes[contexts] * size + last)
            probs = table.weights + table.backoffs[contexts] * probs[suffixes]
            tokens = np.column_stack([tokens[contexts], last.astype(np.int32)])
        yield _Order(tokens, probs, tables[index + 1].backoffs if index + 1 < len(tables) else None)


def _lines(order: _Order, rows: Ids, names: NDArray[np.object_], first: str = "") -> list[str]:
    """Return the ARPA lines of those n-grams. `first` replaces the first word of each."""
    words, log_probs = names[order.tokens[rows]], np.minimum(0, np.log10(order.probs[rows]))
    if first:
        words[:, 0] = first
        log_probs = log_probs if words.shape[1] > 1 else np.full(len(rows), _LOG_ZERO)
    pairs = zip(log_probs.tolist(), map(" ".join, words.tolist()), strict=True)
    if order.backoffs is None:
        return [f"{log_prob:.7g}\t{ngram}\n" for log_prob, ngram in pairs]
    backoffs = np.where(words[:, -1] == "</s>", 0, np.log10(order.backoffs[rows])).tolist()
    return [f"{p:.7g}\t{ngram}\t{b:.7g}\n" for (p, ngram), b in zip(pairs, backoffs, strict=True)]


def _spellings(tokenizer: Tokenizer) -> list[str]:
    """Return each token's word in the file, by id."""
    pieces = tokenizer.pieces
    if isinstance(tokenizer, FixedBytesTokenizer):
        pieces = [each.decode(errors="surrogateescape") for each in tokenizer.token_bytes]
    special = _ESCAPED_IN_WORDS if tokenizer.kind == "word" else _ESCAPED_IN_SUBWORDS
    names = [special.sub(lambda match: _escape(match[0]), piece) for piece in pieces]
    names = [
        _escape(name[0]) + name[1:] if _RESERVED_WORD.fullmatch(name) else name for name in names
    ]
    if tokenizer.kind == "word":
        assert tokenizer.unknown_id is not None
        names[tokenizer.start_id], names[tokenizer.unknown_id] = "</s>", "<unk>"
    are_distinct = len(set(names)) == tokenizer.size and all(names)
    require(are_distinct, "ARPA needs a different spelling for each of the vocabulary's tokens.")
    return names


def _escape(text: str) -> str:
    return "".join(map(byte_piece, text.encode(errors="surrogateescape")))


def _report_escaped_words(tokenizer: Tokenizer, names: list[str]) -> None:
    pairs = zip(tokenizer.pieces, names, strict=True)
    escaped = [f"{word!r} as {name}" for word, name in pairs if name not in (word, "</s>")]
    if escaped:
        listed = textwrap.shorten(", ".join(escaped), 300)
        log.warning("ARPA reserves some words. As this file does, spell %s in your text.", listed)
