"""The rows of `heldout score`, and its warnings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from heldout.data.files.text import normalise
from heldout.data.reading.inputs import Inputs
from heldout.data.reading.segments import Segment
from heldout.scoring.items import METRICS, Item, Row, score_items
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, choose_window
from heldout.support.errors import log, require
from heldout.support.terminal import ProgressMeter

Per = Literal["line", "document", "word", "token"]
Scored = tuple[Segment, Item | None]

_OUR_KEY = re.compile(f"(input_)*(file|document|part|line|word|text|{'|'.join(METRICS)})")
# Enough lines to batch by length, and few enough that the first rows come soon.
_GROUP_CHARACTERS, _NGRAM_GROUP_CHARACTERS = 1 << 16, 1 << 20
_MANY_UNKNOWN = 0.02


@dataclass(frozen=True)
class Scoring:
    per: Per = "line"
    newline: bool = True
    prefix: str = ""
    window: Window = None
    stride: int | None = None
    batch_size: int | None = None


class Scorer:
    """Scores groups of entries, and says what would make their figures mislead."""

    def __init__(self, model: LanguageModel, settings: Scoring, said: set[str]) -> None:
        """`said` holds the warnings that have been given, and need not be again."""
        per = settings.per
        require(per in ("line", "document", "word", "token"), f"There is no per={per!r}.")
        choose_window(model, settings.window, settings.stride)
        self.model, self.settings = model, settings
        self._prefix = normalise(settings.prefix, final_newline=False)
        self._tokens = self._unknown = self._mostly_unknown = 0
        self._said = said

    def score(self, group: Sequence[Segment]) -> list[Scored]:
        settings, full = self.settings, [each for each in group if each.text is not None]
        texts = [each.text or "" for each in full]
        texts = texts if settings.newline else [each.removesuffix("\n") for each in texts]
        prefixes = [each.prefix or self._prefix for each in full]
        spans = settings.window, settings.stride, settings.batch_size
        items = score_items(self.model, texts, *spans, prefixes)
        self._tokens += sum([len(item.log_probs) for item in items])
        self._unknown += sum([item.unknown for item in items])
        self._mostly_unknown += any(2 * e.unknown > len(e.log_probs) for e in items if e.unknown)
        for item in items:
            if item.prefix:
                self._check_join(item)
        is_many = self._mostly_unknown or self._unknown > _MANY_UNKNOWN * self._tokens
        if is_many and self._is_new("unknown"):
            log.warning(
                "%.1f%% of the tokens so far are unknown to this model, and are scored as <unk>. "
                "In a word model that stands for every rare word and so is likely, which makes "
                "gibberish and foreign text look good. To rank texts, train with tokenizer=bpe.",
                100 * self._unknown / self._tokens,
            )
        scored = iter(items)
        return [(each, None if each.text is None else next(scored)) for each in group]

    def rows(self, scored: Iterable[Scored]) -> Iterator[Row]:
        per = self.settings.per
        for entry, item in scored:
            own: list[Row] = []
            if item is not None and per in ("line", "document"):
                if entry.kept is None:  # the usual case, which has to be fast
                    yield entry.place | item.row()
                    continue
                own = [item.row()]
            elif item is not None:
                own = list(item.word_rows() if per == "word" else item.token_rows())
            is_merged = per == "word" and self.settings.newline and own and own[-1]["word"]
            if is_merged and self._is_new("newline"):
                log.warning(
                    "This model has no token for the newline alone after %r, so that word's figure "
                    "may include it. --no-newline leaves it out.",
                    own[-1]["text"],
                )
            if entry.kept is None:
                yield from (entry.place | row for row in own)
                continue
            kept = {kept_name(key): value for key, value in entry.kept.items()}
            nothing = dict.fromkeys([*["word"] * (per == "word"), *METRICS, "text"])
            yield from (entry.place | kept | row for row in own or [nothing])

    def count_unknown_words(self) -> None:
        if self._unknown:
            count = f"{self._unknown:,}"
            log.info("%s words were unknown to this model, and were scored as <unk>.", count)

    def _is_new(self, warning: str) -> bool:
        is_new = warning not in self._said
        self._said.add(warning)
        return is_new

    def _check_join(self, item: Item) -> None:
        # A word model has no tokens for spaces, so a space moves none of its figures.
        shared = item.straddle.strip() if item.tokenizer.kind == "word" else item.straddle
        if shared and self._is_new("straddle"):
            log.warning(
                "A token straddles the join: it holds the prefix's %r with the start of %r, and "
                "is scored whole. To avoid that, end the prefix with a whole word, and begin the "
                "text with the space.",
                *(shared, item.text[:20]),
            )
        joint = item.prefix[-1] + item.text[:1]
        if re.fullmatch(r"[a-z,.]\w", joint, re.I) and not shared and self._is_new("space"):
            log.info("No space is added after a prefix: %r", item.prefix[-20:] + item.text[:20])


def kept_name(key: str) -> str:
    """A kept column that is named like one of ours becomes `input_NAME`."""
    return f"input_{key}" if _OUR_KEY.fullmatch(key) else key


def score_inputs(scorer: Scorer, inputs: Inputs, metered: bool = True) -> Iterator[list[Scored]]:
    characters = _NGRAM_GROUP_CHARACTERS if scorer.model.ignores_window else _GROUP_CHARACTERS
    done, size = 0, inputs.size
    with closing(ProgressMeter(f"{inputs.segmentation.unit.capitalize()}s scored", size)) as meter:
        for group in inputs.groups(characters):
            yield scorer.score(group)
            done += len(group)
            if metered:
                meter.note = f"({done:,})" if size else ""
                meter.advance(sum(len(e.text or "") for e in group) if size else len(group))
    scorer.count_unknown_words()
