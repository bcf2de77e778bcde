"""What follows a prompt: samples for `generate` and `chat`, and the tokens or words of `next`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from heldout.data.reading import chats
from heldout.data.reading.chats import Chat
from heldout.data.reading.text import normalise
from heldout.models.predictor import PromptCache
from heldout.models.sampling import Sampler, decoding_context, encode_prompt, heal
from heldout.models.words import likeliest_words
from heldout.options import NextOptions, SamplingSettings
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import require_no_nan
from heldout.scoring.token_text import decode_mid_text
from heldout.support.errors import require


def as_typed(text: str) -> str:
    """Return a prompt as a file with that text would be read, but with no newline added."""
    return normalise(text, final_newline=False)


def text_of(model: LanguageModel, given: str | Chat, as_prompt: bool = True) -> str:
    """Return a string or a chat's messages as the model reads them, as a prompt or a whole text."""
    if not isinstance(given, str):
        require(given and chats.is_chat(given), "Give a string, or a list of a chat's messages.")
        if template := model.tokenizer.chat_template:
            return chats.rendered(given, template, Counter(), as_prompt)
        given = chats.plain_text(given, Counter()) + "\n"
    return normalise(given, final_newline=not as_prompt)


def answer(sampler: Sampler, messages: Chat, line: str) -> Iterator[str]:
    """Yield a chat model's answer to a line, and add both to `messages`."""
    messages.append({"role": "user", "content": line})
    sampler.reset()  # a template may rewrite earlier turns
    pieces = []
    for piece in sampler.generate(text_of(sampler.model, messages)):
        pieces.append(piece)
        yield piece
    messages.append({"role": "assistant", "content": "".join(pieces)})


def make_sampler(model: LanguageModel, settings: SamplingSettings) -> Sampler:
    return Sampler(model, replace(settings, stop=[as_typed(each) for each in settings.stop]))


def continuations(
    model: LanguageModel, prompt: str | Chat, settings: SamplingSettings, number: int = 1
) -> Iterator[Iterator[str]]:
    """Yield that many samples. Each is a stream of pieces of text."""
    return make_sampler(model, settings).samples(text_of(model, prompt), number)


def predict_next(cache: PromptCache, prompt: str | Chat, options: NextOptions) -> dict[str, Any]:
    """Return the likeliest words, or the likeliest tokens and the entropy of their distribution.

    With token healing the distribution is that of the token across the prompt's end, and a
    token's `text` is what it adds to the prompt.
    """
    prompt, tokenizer = text_of(cache.model, prompt), cache.model.tokenizer
    heals, start = options.token_healing is not False, [tokenizer.start_id]
    if options.words:
        return likeliest_words(cache, prompt, options.top, heals)
    healing, ids = heal(cache, start, prompt) if heals else None, encode_prompt(tokenizer, prompt)
    if healing and options.token_healing is None:
        cut, token = healing.choices[int(healing.log_probs.argmax())]
        # A model that would keep the prompt's last token is asked for the one after it.
        healing = None if [*cut.kept_ids, token] == ids else healing
    log_probs = healing.log_probs if healing else cache.after(start + ids).log_probs[0]
    log_probs = require_no_nan(log_probs).astype(np.float64)
    probs = np.exp(log_probs)
    possible = np.flatnonzero(probs)
    require(len(possible), "This unsmoothed n-gram model never saw that prompt. Try another.")
    likeliest = possible[np.argsort(-log_probs[possible], kind="stable")[: options.top]].tolist()
    context = decoding_context(tokenizer, prompt, start + ids)

    def describe(index: int) -> dict[str, Any]:
        if healing:
            cut, token = healing.choices[index]
            text = decode_mid_text(tokenizer, [[token]])[0][len(cut.removed_text) :]
        else:
            token = index
            text = tokenizer.decode([*context, token])[len(tokenizer.decode(context)) :]
        return {"text": text, "id": token, "probability": float(probs[index])}

    return {
        "entropy_bits": 0.0 - float(probs[possible] @ log_probs[possible] / np.log(2)),
        "tokens": [describe(index) for index in likeliest],
    }
