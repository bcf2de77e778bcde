"""Makes the rows of `heldout score`, and warns of what would make them mislead."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, chain, groupby, starmap
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np

from heldout.data.reading.segments import METRICS, Inputs, Segment
from heldout.data.reading.text import normalise
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.models.ngram import NgramModel
from heldout.models.predictor import IncrementalPredictor, many_steps
from heldout.options import RowOptions
from heldout.scoring.items import Row, ScoredTexts
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, choose_window, require_no_nan
from heldout.scoring.scores import exp
from heldout.scoring.token_text import vocabulary_texts
from heldout.support.errors import HeldoutError, log, require
from heldout.support.machine import cores
from heldout.support.terminal import ProgressMeter

T = TypeVar("T")

# Enough lines to batch by length, and few enough that the first rows come soon.
_GROUP_CHARACTERS, _NGRAM_GROUP_CHARACTERS = 1 << 16, 1 << 20
_THREADS = 2  # for an n-gram model. Its NumPy calls use one core each, and release the GIL


class RowScorer:
    """Scores groups of lines or documents, and turns the results into rows."""

    def __init__(self, model: LanguageModel, options: RowOptions, warned: set[str]) -> None:
        """`warned` holds the warnings that were given, so that none is repeated."""
        choose_window(model, options.window, options.stride)  # refuses a bad one before any row
        self.model, self.options, self._warned = model, options, warned
        self._prefix = normalise(options.prefix, final_newline=False)
        self._trailing_space = None
        if options.trailing_space:
            self._trailing_space = TrailingSpace(model, options.window, options.stride)

    def row_batches(self, inputs: Inputs, show_progress: bool = True) -> Iterator[Iterable[Row]]:
        """Yield the rows of the input files in their order, as many at a time as are ready."""
        batches = starmap(self.rows, self.score_inputs(inputs, show_progress))
        if not self.options.group:
            return batches
        by_file = groupby(chain.from_iterable(batches), itemgetter("file"))
        return (sorted(rows, key=itemgetter("document")) for _, rows in by_file)

    def score_inputs(
        self, inputs: Inputs, show_progress: bool = True
    ) -> Iterator[tuple[Sequence[Segment], ScoredTexts]]:
        """Stream the input files through the model, a group of segments at a time."""
        characters = _NGRAM_GROUP_CHARACTERS if self.model.ignores_window else _GROUP_CHARACTERS
        template = self.model.tokenizer.chat_template
        sources = [replace(each, chat_template=template) for each in inputs.sources]
        groups = filter(None, replace(inputs, sources=sources).groups(characters))
        # Threads read ahead, and a pipe's next line may wait for the answer to this one.
        has_threads = isinstance(self.model, NgramModel) and inputs.are_files and cores() > 1
        with ProgressMeter("Scoring", size := inputs.size) as meter:
            for group, items in (_map_in_threads if has_threads else map)(self.score, groups):
                yield group, items
                if show_progress:
                    meter.advance(sum(map(len, items.texts)) if size else len(group))

    def score(self, group: Sequence[Segment]) -> tuple[Sequence[Segment], ScoredTexts]:
        options, texts = self.options, [each.text or "" for each in group]
        texts = texts if options.newline else [each.removesuffix("\n") for each in texts]
        prefixes = [each.prefix or self._prefix if each.text else "" for each in group]
        spans = options.window, options.stride, options.batch_size
        items = ScoredTexts(self.model, texts, prefixes, *spans)
        # A word model has no tokens for spaces, so a space changes none of its results.
        ignored = None if self.model.tokenizer.kind == "word" else ""
        if overlap := next((e for e in items.overlaps if e and e.strip(ignored)), None):
            self._warn_once(
                "A token straddles the prefix and the text, so the prefix's %r is scored too. "
                "End the prefix with a whole word, and begin the text with the space.",
                overlap.strip(ignored),
            )
        return group, items

    def rows(self, group: Sequence[Segment], items: ScoredTexts) -> Iterator[Row]:
        options = self.options
        null_row = dict.fromkeys([*["word"] * (options.per == "word"), *METRICS, "text"])
        is_total = options.per in ("line", "document")
        totals = items.rows([each.place for each in group]) if is_total else []
        for at, segment in enumerate(group):
            if segment.records:
                shares = self._shares(segment.records, items, at)
                for record, rows in zip(segment.records, shares, strict=True):
                    yield from (record.place | row for row in rows or [null_row])
            elif is_total and segment.text:
                yield totals[at]
            elif segment.text and (rows := self._parts(items, at, segment.place)):
                yield from rows
            elif options.keep:
                yield segment.place | null_row

    def _shares(self, records: Sequence[Segment], items: ScoredTexts, at: int) -> list[list[Row]]:
        """Deal the rows of a running text out to its records. A space goes with what follows it."""
        # Positions count the characters that are not white space, which every kind of row keeps.
        ends = list(accumulate(_count_visible(each.text or "") for each in records))
        position, shares = -_count_visible(items.overlaps[at]), [list[Row]() for _ in records]
        for row in self._parts(items, at, {}):
            shares[bisect_right(ends, min(max(0, position), ends[-1] - 1))].append(row)
            position += _count_visible(row["text"])
        if self.options.per in ("word", "token"):
            return shares
        pairs = zip(records, shares, strict=True)
        return [[_total(record.text, rows)] if record.text else [] for record, rows in pairs]

    def _parts(self, items: ScoredTexts, at: int, place: Row) -> list[Row]:
        """Return the rows of one text's tokens or words."""
        if self.options.per == "token":
            return items.token_rows(at, place)
        if self._trailing_space:
            self._trailing_space.correct(items, at)
        rows = items.word_rows(at, place)
        if items.texts[at].endswith("\n") and rows and rows[-1]["word"]:
            self._warn_once(
                "This model has no token for the newline alone after %r, so that word's surprisal "
                "may include it. --no-newline leaves it out.",
                rows[-1]["text"],
            )
        return rows

    def _warn_once(self, message: str, value: object) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message, value)


def _map_in_threads(function: Callable[[Any], T], values: Iterable[Any]) -> Iterator[T]:
    """Yield what `map` does, and work on the next few values meanwhile."""
    pending = deque[Future[T]]()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for value in values:
                pending.append(pool.submit(function, value))
                if len(pending) > _THREADS:
                    yield pending[0].result()
                    pending.popleft()
        except HeldoutError:  # the rows before a bad record come first
            yield from map(Future.result, pending)
            raise
        yield from map(Future.result, pending)


def _count_visible(text: str) -> int:
    return sum(map(len, text.split()))


def _total(text: str, rows: Sequence[Row]) -> Row:
    """Return the row for a text, from those of its words."""
    keys = "tokens", "nats", "unknown_tokens", "zero_probability_tokens", "bits"
    total: Row = dict.fromkeys(METRICS) | {key: sum(row[key] for row in rows) for key in keys}
    total["perplexity"] = exp(total["nats"] / total["tokens"])
    if all(row["bits_per_byte"] for row in rows):
        size = sum(row["bits"] / row["bits_per_byte"] for row in rows)
        total["bits_per_byte"] = total["bits"] / size
    return total | {"text": text}


class TrailingSpace:
    """Moves the probability that a word ends from the next token to the word's last token.

    Most tokenizers put a space at the start of a token. The product of a word's token probabilities
    then leaves open whether the word ends there, and the next word pays for that. Oh and Schuler
    (arXiv 2406.10851) correct it, with B the set of tokens that begin with white space:

        P(word | context) * P(B | context, word) / P(B | context)
    """

    def __init__(self, model: LanguageModel, window: Window, stride: int | None) -> None:
        require(not isinstance(model, AdaptiveModel), "Give --trailing-space or --adapt, not both.")
        self._model, self._window, self._stride = model, window, stride
        texts, end_ids = vocabulary_texts(model), list(model.tokenizer.end_ids)
        # Both are [vocabulary]. The end of the text ends a word too.
        self._is_boundary = np.array([text[:1].isspace() for text in texts])
        self._ends_in_space = np.array([text[-1:].isspace() for text in texts])
        self._is_boundary[end_ids] = self._ends_in_space[end_ids] = True

    def correct(self, items: ScoredTexts, at: int) -> None:
        """Change one text's `log_probs`, for its `word_rows`."""
        if self._is_boundary.all():  # every token is a whole word
            return
        text, ids, first = items.texts[at], items.ids[at], items.firsts[at]
        self._require_boundary_tokens(items.wholes[at][-1 - len(text) :])
        inputs, predictor = [items.tokenizer.start_id, *ids.tolist()], self._new_predictor(len(ids))
        # [tokens]: whether a word ends with this token, and the next token pays for that.
        ends_word = ~self._ends_in_space[ids] & np.append(self._is_boundary[ids[1:]], True)
        log_probs = np.append(items.log_probs[at], 0.0)
        with many_steps(self._model):
            for last in filter(ends_word.__getitem__, range(max(0, first - 1), len(ids))):
                [after] = require_no_nan(predictor.feed([inputs[predictor.length : last + 2]]))
                boundary = np.logaddexp.reduce(after[self._is_boundary], dtype=np.float64)
                log_probs[last] += boundary
                if boundary > -np.inf:  # otherwise the next token has probability zero, as before
                    log_probs[last + 1] -= boundary
        # Rounding can leave a token that is nearly certain a little above probability one.
        items.log_probs[at][:] = np.minimum(0.0, log_probs[:-1])

    def _new_predictor(self, tokens: int) -> IncrementalPredictor:
        """Return a predictor that sees the same context at each position as the scorer did."""
        window, stride = choose_window(self._model, self._window, self._stride, 1 + tokens)
        if not isinstance(self._model, MixtureModel):
            return IncrementalPredictor(self._model, window, stride)
        predictor = IncrementalPredictor(self._model)
        members = zip(self._model.models, self._model.windows(window, stride), strict=True)
        predictor.state = [IncrementalPredictor(member, *spans) for member, spans in members]
        return predictor

    def _require_boundary_tokens(self, text: str) -> None:
        for space in set(re.findall(r"\S(\s)", text)):
            require(
                self._is_boundary[self._model.tokenizer.encode(space)].all(),
                f"This model has no token that begins with the white space {space!r}, so "
                "--trailing-space cannot count it with the previous word. Replace it with a space.",
            )
