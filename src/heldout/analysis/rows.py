"""Makes the rows of `heldout score`, and warns of what would make them mislead."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from heldout.analysis.trailing_space import TrailingSpace
from heldout.data.files.text import normalise
from heldout.data.reading.inputs import Inputs
from heldout.data.reading.segments import Segment
from heldout.scoring.items import METRICS, Row, ScoredItem, score_items
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, choose_window
from heldout.support.errors import log, require
from heldout.support.terminal import ProgressMeter

Per = Literal["line", "document", "word", "token"]
ScoredSegment = tuple[Segment, ScoredItem | None]  # None for a record that has no text

_OUTPUT_KEY = re.compile(f"(input_)*(file|document|part|line|word|text|{'|'.join(METRICS)})")
# Enough lines to batch by length, and few enough that the first rows come soon.
_GROUP_CHARACTERS, _NGRAM_GROUP_CHARACTERS = 1 << 16, 1 << 20
_HIGH_UNKNOWN_RATE = 0.02


@dataclass(frozen=True)
class RowSettings:
    """The flags of `heldout score` that decide its rows."""

    per: Per = "line"
    newline: bool = True
    prefix: str = ""
    trailing_space: bool = False
    window: Window = None
    stride: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require(self.per in ("line", "document", "word", "token"), f"There is no per={self.per!r}.")
        require(self.per == "word" or not self.trailing_space, "--trailing-space needs --per word.")


class RowScorer:
    """Scores groups of lines or documents, and turns the results into rows."""

    def __init__(self, model: LanguageModel, settings: RowSettings, warned: set[str]) -> None:
        """`warned` holds the names of the warnings that were given, so that none is repeated."""
        choose_window(model, settings.window, settings.stride)  # refuses a bad one before any row
        self.model, self.settings, self._warned = model, settings, warned
        self._prefix = normalise(settings.prefix, final_newline=False)
        self._tokens = self._unknown_tokens = 0
        self._trailing_space = None
        if settings.trailing_space:
            self._trailing_space = TrailingSpace(model, settings.window, settings.stride)

    def score(self, group: Sequence[Segment]) -> list[ScoredSegment]:
        settings, with_text = self.settings, [each for each in group if each.text is not None]
        texts = [each.text or "" for each in with_text]
        texts = texts if settings.newline else [each.removesuffix("\n") for each in texts]
        prefixes = [each.prefix or self._prefix for each in with_text]
        spans = settings.window, settings.stride, settings.batch_size
        items = score_items(self.model, texts, *spans, prefixes)
        for item in items:
            if item.prefix:
                self._warn_of_prefix_join(item)
        self._warn_of_unknown_tokens(items)
        scored = iter(self._trailing_space.apply(items) if self._trailing_space else items)
        return [(each, None if each.text is None else next(scored)) for each in group]

    def rows(self, scored: Iterable[ScoredSegment]) -> Iterator[Row]:
        per = self.settings.per
        for segment, item in scored:
            rows: list[Row] = []
            if item is not None and per in ("line", "document"):
                if segment.kept is None:  # the usual case, which has to be fast
                    yield segment.place | item.row()
                    continue
                rows = [item.row()]
            elif item is not None:
                rows = list(item.word_rows() if per == "word" else item.token_rows())
            lacks_newline_row = (
                per == "word" and self.settings.newline and rows and rows[-1]["word"]
            )
            if lacks_newline_row and self._is_first("newline"):
                log.warning(
                    "This model has no token for the newline alone after %r, so that word's "
                    "surprisal may include it. --no-newline leaves it out.",
                    rows[-1]["text"],
                )
            if segment.kept is None:
                yield from (segment.place | row for row in rows)
                continue
            kept = {kept_column_name(key): value for key, value in segment.kept.items()}
            null_row = dict.fromkeys([*["word"] * (per == "word"), *METRICS, "text"])
            yield from (segment.place | kept | row for row in rows or [null_row])

    def log_unknown_words(self) -> None:
        if self._unknown_tokens:
            count = f"{self._unknown_tokens:,}"
            log.info("%s words were unknown to this model, and were scored as <unk>.", count)

    def _is_first(self, warning: str) -> bool:
        is_first = warning not in self._warned
        self._warned.add(warning)
        return is_first

    def _warn_of_unknown_tokens(self, items: Sequence[ScoredItem]) -> None:
        self._tokens += sum([len(item.log_probs) for item in items])
        self._unknown_tokens += sum([item.unknown_tokens for item in items])
        is_many = self._unknown_tokens > _HIGH_UNKNOWN_RATE * self._tokens or any(
            2 * item.unknown_tokens > len(item.log_probs) for item in items if item.unknown_tokens
        )
        if is_many and self._is_first("unknown"):
            log.warning(
                "%.1f%% of the tokens so far are unknown to this model, and are scored as <unk>. "
                "A word model gives <unk> a high probability, because it stands for all rare "
                "words, so gibberish and foreign text look good. To rank texts, train with "
                "tokenizer=bpe.",
                100 * self._unknown_tokens / self._tokens,
            )

    def _warn_of_prefix_join(self, item: ScoredItem) -> None:
        # A word model has no tokens for spaces, so a space changes none of its results.
        is_word_model = item.tokenizer.kind == "word"
        overlap = item.scored_prefix.strip() if is_word_model else item.scored_prefix
        if overlap and self._is_first("straddle"):
            log.warning(
                "A token straddles the prefix and the text: it joins the prefix's %r with the "
                "start of %r, and all of it is scored. To avoid that, end the prefix with a whole "
                "word, and begin the text with the space.",
                *(overlap, item.text[:20]),
            )
        lacks_space = re.fullmatch(r"[a-z,.]\w", item.prefix[-1] + item.text[:1], re.I)
        if lacks_space and not overlap and self._is_first("space"):
            log.info(
                "No space is added after a prefix, so the model reads %r",
                item.prefix[-20:] + item.text[:20],
            )


def kept_column_name(key: str) -> str:
    """Return the name of a `--keep` column, which is `input_NAME` if a row has that key."""
    return f"input_{key}" if _OUTPUT_KEY.fullmatch(key) else key


def score_inputs(
    scorer: RowScorer, inputs: Inputs, show_progress: bool = True
) -> Iterator[list[ScoredSegment]]:
    """Stream the input files through the scorer, a group of segments at a time."""
    characters = _NGRAM_GROUP_CHARACTERS if scorer.model.ignores_window else _GROUP_CHARACTERS
    done, size = 0, inputs.size
    with closing(ProgressMeter(f"{inputs.segmentation.unit.capitalize()}s scored", size)) as meter:
        for group in inputs.groups(characters):
            yield scorer.score(group)
            done += len(group)
            if show_progress:
                meter.note = f"({done:,})" if size else ""
                meter.advance(sum(len(e.text or "") for e in group) if size else len(group))
    scorer.log_unknown_words()
