"""`heldout next`: the distribution of the token that follows a prompt."""

from typing import Any

import numpy as np

from heldout.models.sampling import Sampler, SamplingSettings
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import require_no_nan
from heldout.scoring.token_text import REPLACEMENT_CHARACTER, decode_mid_text
from heldout.support.errors import log, require, require_positive


def next_tokens(
    model: LanguageModel, prompt: str, top: int, token_healing: bool = False
) -> dict[str, Any]:
    """Return the likeliest next tokens, and the entropy of the whole distribution.

    With token healing the distribution is that of the token across the prompt's end, and a
    token's `text` is what it adds to the prompt.
    """
    require_positive("", top=top)
    tokenizer, sampler = model.tokenizer, Sampler(model, SamplingSettings())
    choices, log_probs = sampler.healing_choices(prompt if token_healing else "")
    if not choices:
        sampler.append(prompt)
        if prompt.endswith(" ") and tokenizer.kind not in ("char", "word"):
            log.info(
                "The prompt ends in a space, but this model's tokens attach a space to the word "
                "after it. Leave it out, or add --token-healing."
            )
        log_probs = require_no_nan(sampler.next_log_probs()).astype(np.float64)
    probs = np.exp(log_probs)
    possible = np.flatnonzero(probs)
    require(
        len(possible),
        "This n-gram model has no smoothing and never saw that context, so it predicts nothing. "
        "Try another prompt.",
    )
    likeliest = possible[np.argsort(-log_probs[possible], kind="stable")[:top]].tolist()
    last = sampler.history[-1:]
    context = [] if REPLACEMENT_CHARACTER in tokenizer.decode(last) else last

    def describe(index: int) -> dict[str, Any]:
        if choices:
            cut, token = choices[index]
            text = decode_mid_text(tokenizer, [[token]])[0][len(cut.removed_text) :]
        else:
            token = index
            text = tokenizer.decode([*context, token])[len(tokenizer.decode(context)) :]
        return {"text": text, "id": token, "probability": float(probs[index])}

    return {
        "entropy_bits": 0.0 - float(probs[possible] @ log_probs[possible] / np.log(2)),
        "tokens": [describe(index) for index in likeliest],
    }
