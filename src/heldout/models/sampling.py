"""Generates text from any `LanguageModel`."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, takewhile, tee
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from heldout.data.reading.chats import RenderedChat
from heldout.data.tokenizers.base import Tokenizer
from heldout.models.gate import Floats
from heldout.models.predictor import IncrementalPredictor, PromptCache, many_steps
from heldout.options import SamplingSettings
from heldout.scoring.model import Ids, LanguageModel, LogProbs
from heldout.scoring.scorer import require_no_nan
from heldout.scoring.token_text import (
    REPLACEMENT_CHARACTER,
    decode_mid_text,
    mid_text_context,
    vocabulary_texts,
)
from heldout.support.errors import log

_MAX_CUT_CHARACTERS = 32
_BLOCK, _TINY = 256, 1e-12
_BURST_SECONDS = 0.05
_NO_TOKEN = -1  # what is drawn where every token has a probability of zero


class Cut(NamedTuple):
    """One place at which the last token of a prompt could begin."""

    kept_ids: tuple[int, ...]  # the prompt before that place
    removed_text: str  # the prompt after it
    candidates: list[int]  # the tokens whose text begins with `removed_text`


class Healing(NamedTuple):
    """The ways for a prompt's last token to go on. A choice is a cut and one of its candidates."""

    shared: list[int]  # the tokens that all cuts keep
    choices: list[tuple[Cut, int]]
    log_probs: LogProbs  # of the kept tokens and the candidate together, normalised over choices


class Sampler:
    """A text that grows by prompts and sampled tokens."""

    def __init__(self, model: LanguageModel, settings: SamplingSettings) -> None:
        self.model, self.settings = model, settings
        self.random = np.random.default_rng(settings.seed)
        self.reset()

    def reset(self) -> None:
        """Start a new text. The random generator is not reset, so the next sample differs."""
        self.history, self._cache = [self.model.tokenizer.start_id], PromptCache(self.model)

    def append(self, text: str) -> None:
        """Add text as context, with no token healing."""
        self.history += encode_prompt(self.model.tokenizer, text)

    def generate(self, prompt: str = "") -> Iterator[str]:
        """Add a prompt, and return its continuation piece by piece."""
        return next(self.samples(prompt, 1))

    def samples(self, prompt: str, number: int) -> Iterator[Iterator[str]]:
        """Add a prompt, and yield continuations of it. The first one joins `history`.

        They are sampled in batches. Each has its own random generator, so none depends on how many
        there are, or on where another stops.
        """
        settings, tokenizer = self.settings, self.model.tokenizer
        heals = settings.token_healing and settings.tokens
        healing = heal(self._cache, self.history, prompt) if heals else None
        self.history += healing.shared if healing else encode_prompt(tokenizer, prompt)
        start = self._cache.after(self.history)
        before = decoding_context(tokenizer, prompt, self.history)
        randoms = (self.random.spawn(1)[0] if index else self.random for index in range(number))
        rows = start.rows_at_once(settings.tokens)
        while batch := list(islice(randoms, rows)):
            openings: list[list[int]] = [[] for _ in batch]
            if healing:
                log_probs = np.tile(healing.log_probs, (len(batch), 1))
                chosen = [healing.choices[i] for i in sample_indices(log_probs, settings, batch)]
                openings = [[*cut.kept_ids[len(healing.shared) :], last] for cut, last in chosen]
            steps = self._steps(start.select([0] * len(batch)), openings, batch)
            for row, own in enumerate(tee(steps, len(batch))):
                ids = self._until_end(map(itemgetter(row), own), len(openings[row]))
                if healing:  # the opening spells the end of the prompt again
                    ids = islice(ids, len(openings[row]) - 1, None)
                    pieces = decode_stream(tokenizer, mid_text_context(tokenizer), ids)
                    pieces = _skip(len(chosen[row][0].removed_text), pieces)
                else:
                    pieces = decode_stream(tokenizer, before, ids)
                pieces = until_stop(settings.stop, pieces) if settings.stop else pieces
                yield self._in_bursts(pieces)

    def _steps(
        self,
        predictor: IncrementalPredictor,
        openings: list[list[int]],
        randoms: list[np.random.Generator],
    ) -> Iterator[list[int]]:
        """Yield the next token of every row, without end. Each row begins with its opening."""
        longest = max(map(len, openings))
        for step in count():
            if step < longest:
                tokens = [
                    own[step] if step < len(own) else sample_indices(p[None], self.settings, [r])[0]
                    for own, p, r in zip(openings, predictor.log_probs, randoms, strict=True)
                ]
            else:
                tokens = sample_indices(predictor.log_probs, self.settings, randoms)
            if randoms[0] is self.random and tokens[0] != _NO_TOKEN:
                self.history.append(tokens[0])
            yield tokens
            predictor.feed([[max(0, token)] for token in tokens])

    def _until_end(self, tokens: Iterator[int], opening: int) -> Iterator[int]:
        """Yield one sample's tokens. Its opening replaces the prompt's end, and does not count."""
        yield from islice(tokens, opening)
        for token in islice(tokens, self.settings.tokens):
            if token == _NO_TOKEN:
                log.warning("Stopped: this unsmoothed n-gram model never saw that context.")
                return
            if token in self.model.tokenizer.end_ids and not self.settings.ignore_eos:
                return
            yield token

    def _in_bursts(self, pieces: Iterator[str]) -> Iterator[str]:
        """Yield the same pieces, computed a few at a time, since `many_steps` cannot stay on."""
        while True:
            burst, end = [], time.monotonic() + _BURST_SECONDS
            with many_steps(self.model):
                for piece in pieces:
                    burst.append(piece)
                    if time.monotonic() > end:
                        break
            if not burst:
                return
            yield from burst


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text).tolist()
    if unknown := sum(token == tokenizer.unknown_id for token in ids):
        log.info("%d of the prompt's words are unknown to this model.", unknown)
    return ids


def heal(cache: PromptCache, history: list[int], prompt: str) -> Healing | None:
    """Return the ways for a prompt after `history` to go on, or None if it cannot be healed."""
    cuts = find_cuts(cache.model, prompt)
    if not cuts:
        return None
    columns = zip(*(cut.kept_ids for cut in cuts), strict=False)
    shared = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]
    after_shared, parts = cache.after(history + shared), []
    for cut in cuts:
        rest, kept_log_prob = cut.kept_ids[len(shared) :], 0.0
        branch = after_shared.select([0]) if rest else after_shared
        for token in rest:
            kept_log_prob += float(branch.log_probs[0, token])
            branch.feed([[token]])
        parts.append(kept_log_prob + branch.log_probs[0, cut.candidates].astype(np.float64))
    log_probs = np.concatenate(parts)
    total = np.logaddexp.reduce(log_probs)
    if not np.isfinite(total):  # a maximum-likelihood n-gram that never saw the prompt
        return None
    return Healing(shared, [(cut, e) for cut in cuts for e in cut.candidates], log_probs - total)


def sample_indices(
    log_probs: LogProbs, settings: SamplingSettings, randoms: Sequence[np.random.Generator]
) -> list[int]:
    """Sample from each row [rows, vocabulary], after applying the temperature, top-k and top-p."""
    highest = log_probs.max(1, keepdims=True)
    if not np.isfinite(highest).all():
        is_possible = require_no_nan(highest) > -np.inf
        drawn = sample_indices(np.where(is_possible, log_probs, 0), settings, randoms)
        return list(np.where(is_possible[:, 0], drawn, _NO_TOKEN).tolist())
    if settings.temperature == 0:
        return list(log_probs.argmax(1).tolist())
    is_cut = settings.top_k or settings.top_p < 1
    # Sorting the values is many times faster than a stable sort of their indices.
    ordered = np.sort(log_probs)[:, ::-1][:, : settings.top_k] if is_cut else log_probs
    if settings.temperature == 1:
        weights = np.exp(ordered, dtype=np.float32)
    else:
        temperature = min(max(settings.temperature, 1e-30), 1e30)  # which float32 can hold
        weights = np.exp(np.subtract(ordered, highest, dtype=np.float32) / temperature)
    if settings.top_p < 1:
        weights *= np.arange(weights.shape[1]) <= _quantiles(weights, settings.top_p)[:, None]
    indices: list[int] = _quantiles(weights, np.array([[e.random()] for e in randoms])).tolist()
    if not is_cut:
        return indices
    # Equally likely tokens are in the order of their ids.
    return [
        int(np.flatnonzero(own == values[index])[np.count_nonzero(values[:index] == values[index])])
        for own, values, index in zip(log_probs, ordered, indices, strict=True)
    ]


def _quantiles(weights: Floats, shares: Floats | float) -> Ids:
    """Return the index at which each row's running sum [rows, n] reaches its share [rows, 1]."""
    if weights.shape[1] <= _BLOCK:
        sums = weights.cumsum(1, float)
        return np.asarray((sums >= shares * sums[:, -1:]).argmax(1))
    # A running sum is ten times slower than a plain one, so it is taken within one block only.
    rows, size = np.arange(len(weights))[:, None], weights.shape[1]
    totals = np.add.reduceat(weights, np.arange(0, size, _BLOCK), 1)  # [rows, blocks]
    sums = totals.cumsum(1, float)
    block = (sums >= (targets := shares * sums[:, -1:])).argmax(1, keepdims=True)
    columns = block * _BLOCK + np.arange(_BLOCK)
    within = weights[rows, np.minimum(columns, size - 1)] * (columns < size)
    shares_within = 1 - (sums[rows, block] - targets) / totals[rows, block]
    return np.asarray(columns[:, 0] + _quantiles(within, np.maximum(shares_within, _TINY)))


def decoding_context(tokenizer: Tokenizer, prompt: str, ids: list[int]) -> list[int]:
    """Return the tokens after which a prompt's continuation decodes with the right first space."""
    has_space = tokenizer.kind == "word" and prompt[-1:].isspace()  # which no token stands for
    return [] if has_space or REPLACEMENT_CHARACTER in tokenizer.decode(ids[-1:]) else ids[-1:]


def decode_stream(tokenizer: Tokenizer, context: list[int], ids: Iterable[int]) -> Iterator[str]:
    """Yield the text of `ids` as they come. A token that splits a character waits for the rest."""
    pending: list[int] = []
    text = ""
    for token in ids:
        pending.append(token)
        text = tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :]
        if not text.endswith(REPLACEMENT_CHARACTER):
            yield text
            context, pending = pending, []
    if pending:  # the text ends before its last character does
        yield text.rstrip(REPLACEMENT_CHARACTER)


def until_stop(stop_texts: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """Yield the text before the first stop text. Text that might begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stop_texts if stop in held]:
            held = held[: min(found)]
            break
        starts = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stop_texts))
        safe_length = next(starts, len(held))
        if safe_length:
            yield held[:safe_length]
        held = held[safe_length:]
    if held:
        yield held


def _skip(characters: int, pieces: Iterable[str]) -> Iterator[str]:
    for piece in pieces:
        yield piece[characters:]
        characters = max(0, characters - len(piece))


def find_cuts(model: LanguageModel, prompt: str) -> list[Cut]:
    """Return every cut of a prompt for token healing, or none if it must be left as it is.

    A prompt that stops inside a word, such as "this Licen", is tokenized in a way that the model
    never saw before the rest of that word. So its end is cut off, and the model chooses a token
    that begins with the text that was cut, such as " License".
    """
    tokenizer = model.tokenizer
    # A prompt cannot end inside a character or word, and a template ends it as training did.
    if not prompt or tokenizer.kind in ("char", "word") or isinstance(prompt, RenderedChat):
        return []
    ids = tokenizer.encode(prompt).tolist()
    # A special token is never cut, and plain text is never completed to one.
    reserved = tokenizer.special_ids | {tokenizer.unknown_id}
    fixed = max((index + 1 for index, token in enumerate(ids) if token in reserved), default=0)
    ends = range(max(0, len(prompt) - _MAX_CUT_CHARACTERS), len(prompt))
    shorter = [each.tolist() for each in tokenizer.encode_each([prompt[:end] for end in ends])]
    beginnings = list(dict.fromkeys(map(tuple, [ids[:-1], *shorter])))
    # Decoded texts are compared, since a tokenizer may add a space or change the case.
    whole, *kept_texts = decode_mid_text(tokenizer, [ids, *beginnings])
    texts = vocabulary_texts(model)
    tokens = [i for i, text in enumerate(texts) if whole[-1:] in text and i not in reserved]
    cuts = []
    for kept_ids, kept_text in zip(beginnings, kept_texts, strict=True):
        removed = whole[len(kept_text) :]
        # Every token that holds part of a character decodes to U+FFFD, and so would match it.
        is_text = removed and REPLACEMENT_CHARACTER not in removed
        if is_text and whole.startswith(kept_text) and kept_ids[:fixed] == tuple(ids[:fixed]):
            cuts.append(Cut(kept_ids, removed, [i for i in tokens if texts[i].startswith(removed)]))
    # The prompt's own tokens must remain a choice. They are not if the last is part of a character.
    has_own = ids and any(c.kept_ids == tuple(ids[:-1]) and ids[-1] in c.candidates for c in cuts)
    return [cut for cut in cuts if cut.candidates] if has_own else []
