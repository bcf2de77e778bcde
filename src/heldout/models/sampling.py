"""Generates text from any `LanguageModel`."""

import copy
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from heldout.data.reading.chats import RenderedChat
from heldout.data.tokenizers.base import Tokenizer
from heldout.options import SamplingSettings
from heldout.scoring.model import CompositeModel, LanguageModel, LogProbs
from heldout.scoring.scorer import choose_window
from heldout.scoring.token_text import (
    REPLACEMENT_CHARACTER,
    decode_mid_text,
    mid_text_context,
    vocabulary_texts,
)
from heldout.support.errors import log

_MAX_CUT_CHARACTERS = 32


class Cut(NamedTuple):
    """One place at which the last token of a prompt could begin."""

    kept_ids: tuple[int, ...]  # the prompt before that place
    removed_text: str  # the prompt after it
    candidates: list[int]  # the tokens whose text begins with `removed_text`


class IncrementalPredictor:
    """Feeds a growing text to a model, and keeps its KV cache or recurrent state between calls.

    It moves the window as the scorer does, so that both give the same probabilities.
    """

    def __init__(
        self, model: LanguageModel, window: int | None = None, stride: int | None = None
    ) -> None:
        self.tokens: list[int] = []
        self.state: Any = None
        self.model, self._window_start = model, 0
        # A pretrained model is scored in short windows for speed, and must not forget a prompt.
        if window is None and model.starts_every_window is not None:
            window = model.max_window or sys.maxsize
        self._window, self._stride = choose_window(model, window, stride)
        if isinstance(model, CompositeModel):  # each member has a predictor of its own
            self._window = sys.maxsize

    def feed(self, more: Sequence[int]) -> LogProbs:
        """Append tokens to the text, and return the log-probabilities of the next token."""
        self.tokens += more
        if (excess := len(self.tokens) - self._window_start - self._window) > 0:
            self._window_start += math.ceil(excess / self._stride) * self._stride
            more, self.state = self.tokens[self._window_start :], None
        log_probs, self.state = self.model.next_log_probs(more, self.state)
        return log_probs

    def __deepcopy__(self, memo: dict[int, Any]) -> "IncrementalPredictor":
        """Copy the text and the state, and share the model."""
        other = copy.copy(self)
        other.tokens, other.state = list(self.tokens), copy.deepcopy(self.state, memo)
        return other


class Sampler:
    """A text that grows by prompts and sampled tokens, with the model's state kept throughout."""

    def __init__(self, model: LanguageModel, settings: SamplingSettings) -> None:
        self.model, self.settings = model, settings
        self.random = np.random.default_rng(settings.seed)
        self.reset()

    def reset(self) -> None:
        """Start a new text. The random generator is not reset, so the next sample differs."""
        self.history = [self.model.tokenizer.start_id]
        self._predictor = IncrementalPredictor(self.model)

    def append(self, text: str) -> None:
        """Add text as context, with no token healing."""
        ids = self.model.tokenizer.encode(text).tolist()
        if unknown := ids.count(self.model.tokenizer.unknown_id):
            log.info("%d of the prompt's words are unknown to this model.", unknown)
        self.history += ids

    def generate(self, prompt: str = "") -> Iterator[str]:
        """Add a prompt, and return its continuation piece by piece."""
        tokenizer, settings = self.model.tokenizer, self.settings
        samples = islice(self._sample_tokens(), settings.tokens)
        if settings.token_healing and settings.tokens:
            choices, log_probs = self.healing_choices(prompt)
            if choices:
                cut, token = choices[sample_index(log_probs, settings, self.random)]
                self.history += [*cut.kept_ids, token]
                # This token replaces the prompt's last, so it does not count as a new one.
                ids = chain([token], samples)
                pieces = decode_stream(tokenizer, mid_text_context(tokenizer), ids)
                return until_stop(settings.stop, _skip(len(cut.removed_text), pieces))
        self.append(prompt)
        return until_stop(settings.stop, decode_stream(tokenizer, self.history[-1:], samples))

    def next_log_probs(self) -> LogProbs:
        """Return the log-probabilities of the token that follows the text so far."""
        return self._predictor.feed(self.history[len(self._predictor.tokens) :])

    def healing_choices(self, prompt: str) -> tuple[list[tuple[Cut, int]], LogProbs]:
        """Return the ways for a prompt's last token to go on, and their log-probabilities.

        A choice is a cut and one of its candidates. Its probability is that of the kept tokens and
        the candidate together, normalised over all choices. There are none if the prompt cannot
        be healed. The caller adds the prompt, or the chosen tokens, to `history`.
        """
        cuts = find_cuts(self.model, prompt)
        if not cuts:
            return [], np.zeros(0)
        # The tokens that all cuts keep go through the model only once.
        columns = zip(*(cut.kept_ids for cut in cuts), strict=False)
        shared = [ids[0] for ids in takewhile(lambda ids: len(set(ids)) == 1, columns)]
        predictor = copy.deepcopy(self._predictor)
        after_shared = predictor.feed([*self.history[len(predictor.tokens) :], *shared])
        parts = []
        for cut in cuts:
            branch, distribution, kept_log_prob = copy.deepcopy(predictor), after_shared, 0.0
            for token in cut.kept_ids[len(shared) :]:
                kept_log_prob += float(distribution[token])
                distribution = branch.feed([token])
            parts.append(kept_log_prob + distribution[cut.candidates].astype(np.float64))
        log_probs = np.concatenate(parts)
        total = np.logaddexp.reduce(log_probs)
        if not np.isfinite(total):  # a maximum-likelihood n-gram that never saw the prompt
            return [], np.zeros(0)
        # Every choice begins with `shared`, as do the prompt's own tokens.
        self._predictor = predictor
        return [(cut, token) for cut in cuts for token in cut.candidates], log_probs - total

    def _sample_tokens(self) -> Iterator[int]:
        while True:
            log_probs = self.next_log_probs()
            if np.isneginf(log_probs).all():
                log.warning("Stopped: this unsmoothed n-gram model never saw that context.")
                return
            token = sample_index(log_probs, self.settings, self.random)
            self.history.append(token)
            if token in self.model.tokenizer.end_ids and not self.settings.ignore_eos:
                return
            yield token


def sample_index(
    log_probs: LogProbs, settings: SamplingSettings, random: np.random.Generator
) -> int:
    """Sample from a distribution, after applying the temperature, top-k and top-p."""
    if settings.temperature == 0:
        return int(log_probs.argmax())
    candidates = np.arange(len(log_probs))
    if settings.top_k or settings.top_p < 1:
        candidates = np.argsort(-log_probs, kind="stable")[: settings.top_k]
    logits = log_probs[candidates].astype(np.float64) - log_probs.max()
    mass = np.cumsum(np.exp(logits / settings.temperature))
    mass = mass[: np.searchsorted(mass, settings.top_p * mass[-1]) + 1]
    return int(candidates[np.searchsorted(mass, random.random() * mass[-1], side="right")])


def decode_stream(tokenizer: Tokenizer, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """Yield the text of `ids` as they come. A token that splits a character waits for the rest."""
    # Decoding after the tokens `before` puts the right space between words.
    context = [] if REPLACEMENT_CHARACTER in tokenizer.decode(before) else list(before)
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
        if removed and whole.startswith(kept_text) and kept_ids[:fixed] == tuple(ids[:fixed]):
            cuts.append(Cut(kept_ids, removed, [i for i in tokens if texts[i].startswith(removed)]))
    # The prompt's own tokens must remain a choice. They are not if the last is part of a character.
    has_own = ids and any(c.kept_ids == tuple(ids[:-1]) and ids[-1] in c.candidates for c in cuts)
    return [cut for cut in cuts if cut.candidates] if has_own else []
