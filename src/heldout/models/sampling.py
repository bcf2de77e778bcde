"""Draws text from any `LanguageModel`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from heldout.scoring.model import Composite, LanguageModel, LogProbs, TextCodec
from heldout.scoring.scorer import require_numbers
from heldout.support.errors import log, require, require_not_negative, require_positive


@dataclass(frozen=True)
class Sampling:
    tokens: int = 200
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] = ()

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop)

    def __post_init__(self) -> None:
        require(all(self.stops), "An empty stop text would end every sample before it began.")
        require_not_negative("", tokens=self.tokens, temperature=self.temperature)
        require_not_negative("", seed=self.seed or 0)
        require_positive("", top_k=self.top_k)
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, not {self.top_p}.")


class IncrementalReader:
    """Gives the next distribution as a text grows, past the end of the model's window too."""

    def __init__(self, model: LanguageModel) -> None:
        self.tokens: list[int] = []
        self.state: Any = None
        self._model, self._window_start = model, 0
        # A composite's members each have a reader of their own.
        self._limit = None if isinstance(model, Composite) else model.max_window

    def after(self, more: Sequence[int]) -> LogProbs:
        self.tokens += more
        if self._limit and len(self.tokens) - self._window_start > self._limit:
            # Start again from half a window, as the scorer does: two tokens read for each drawn.
            self._window_start = len(self.tokens) - max(1, self._limit // 2)
            more, self.state = self.tokens[self._window_start :], None
        log_probs, self.state = self._model.next_log_probs(more, self.state)
        return log_probs


class Sampler:
    """A text that grows by reading and by drawing. The model's state is kept between calls."""

    def __init__(self, model: LanguageModel, settings: Sampling) -> None:
        self.model, self.settings = model, settings
        self.random = np.random.default_rng(settings.seed)
        self.history = [model.tokenizer.start_id]
        self._reader = IncrementalReader(model)

    def read(self, text: str) -> None:
        ids = self.model.tokenizer.encode(text).tolist()
        if unknown := ids.count(self.model.tokenizer.unknown_id):
            log.info("%d of the prompt's words are unknown to this model.", unknown)
        self.history += ids

    def write(self) -> Iterator[str]:
        before, draws = self.history[-1:], islice(self._draws(), self.settings.tokens)
        return until(self.settings.stops, decode_stream(self.model.tokenizer, before, draws))

    def forget(self) -> None:
        """Starts a new text. The draws go on, so it is another one."""
        self.history, self._reader = [self.model.tokenizer.start_id], IncrementalReader(self.model)

    def _draws(self) -> Iterator[int]:
        while True:
            log_probs = self._reader.after(self.history[len(self._reader.tokens) :])
            if np.isneginf(log_probs).all():
                log.warning("Stopped: this maximum-likelihood model never saw that context.")
                return
            self.history.append(draw(log_probs, self.settings, self.random))
            yield self.history[-1]


def until(stops: Sequence[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first stop. What might begin one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        sure = next(
            (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in stops)), len(held)
        )
        if sure:
            yield held[:sure]
        held = held[sure:]
    if held:
        yield held


def next_tokens(model: LanguageModel, prompt: str, top: int) -> dict[str, Any]:
    """The likeliest tokens after the prompt, and the entropy of the whole distribution."""
    require_positive("", top=top)
    tokenizer, sampler = model.tokenizer, Sampler(model, Sampling())
    sampler.read(prompt)
    if prompt.endswith(" ") and tokenizer.kind not in ("char", "word"):
        log.info("The prompt ends in a space, which this model expects with the next word.")
    log_probs = require_numbers(IncrementalReader(model).after(sampler.history)).astype(np.float64)
    possible = np.flatnonzero(np.exp(log_probs))
    require(len(possible), "This maximum-likelihood model never saw that context. Try another.")
    likeliest = possible[np.argsort(-log_probs[possible], kind="stable")[:top]]
    before = [] if "\ufffd" in tokenizer.decode(sampler.history[-1:]) else sampler.history[-1:]
    start = len(tokenizer.decode(before))
    return {
        "entropy_bits": 0.0 - float(np.exp(log_probs[possible]) @ log_probs[possible] / np.log(2)),
        "tokens": [
            {"text": tokenizer.decode([*before, token])[start:], "id": token}
            | {"probability": float(np.exp(log_probs[token]))}
            for token in likeliest.tolist()
        ],
    }


def draw(log_probs: LogProbs, settings: Sampling, random: np.random.Generator) -> int:
    if settings.temperature == 0:
        return int(log_probs.argmax())
    candidates = np.arange(len(log_probs))
    if settings.top_k or settings.top_p < 1:
        candidates = np.argsort(-log_probs, kind="stable")[: settings.top_k]
    gaps = log_probs[candidates].astype(np.float64) - log_probs.max()
    mass = np.cumsum(np.exp(gaps / settings.temperature))
    mass = mass[: np.searchsorted(mass, settings.top_p * mass[-1]) + 1]
    return int(candidates[np.searchsorted(mass, random.random() * mass[-1], side="right")])


def decode_stream(tokenizer: TextCodec, before: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
    """Text for `ids` as they come. A token that ends inside a character waits for the rest."""
    # Decoding after the tokens `before` puts the right space between words.
    context = [] if "\ufffd" in tokenizer.decode(before) else list(before)
    pending: list[int] = []
    for token in ids:
        pending.append(token)
        text = tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :]
        if not text.endswith("\ufffd"):
            yield text
            context, pending = pending, []
    if pending:  # the text ends before its last character does
        yield tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :].rstrip("\ufffd")
