"""The Hugging Face perplexity recipe, for checking a model against published perplexities.

It differs from heldout's own protocol in having no start token. So a window of W tokens makes
W - 1 predictions, and the first token goes unscored: that of every window, if they are disjoint.
"""

import dataclasses
import math

import numpy as np

from heldout.data.documents import sources_of
from heldout.scoring.model import CompositeModel, LanguageModel
from heldout.scoring.scorer import Window, choose_window, make_scores, score_by_spans
from heldout.scoring.scores import Scores, unknown_token_totals, with_sources
from heldout.support.errors import HeldoutError, require, require_positive


def score_as_hf(
    model: LanguageModel,
    text: str,
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
) -> Scores:
    """Score a text by the Hugging Face recipe. The stride defaults to the window."""
    if isinstance(model, CompositeModel):
        raise HeldoutError(
            "--protocol hf works only for one net, and not for a mixture or with --adapt. Leave "
            "it out."
        )
    require_positive("The ", batch_size=batch_size)
    require(
        not model.ignores_window,
        "--protocol hf scores in windows, and an n-gram model has none. Leave it out.",
    )
    source_ends = sources_of(text)
    text = str(text)  # without the ends of a DocumentText, since the recipe adds no end tokens
    tokens = model.tokenizer.encode(text)
    window, checked_stride = choose_window(model, window, stride, len(tokens))
    stride = checked_stride if stride else window
    require(
        min(len(tokens), window) > 1, "--protocol hf needs a text and window of 2 tokens or more."
    )
    [rest] = score_by_spans(model, [tokens[1:]], window - 1, stride, batch_size, int(tokens[0]))
    scores = make_scores(model, text, tokens, np.insert(rest, 0, np.nan), window, stride)
    scored = ~np.isnan(scores.log_probs)
    scores = dataclasses.replace(
        scores,
        log_probs=scores.log_probs[scored],
        # An unscored token's bytes go to the next scored one, so that offsets stay true.
        byte_lengths=np.diff(scores.byte_ends()[scored], prepend=0),
        lossless=False,
        protocol=dataclasses.replace(
            scores.protocol, name="hf", start_token=None, start_token_text=None
        ),
        **unknown_token_totals(
            tokens[scored], scores.log_probs[scored], model.tokenizer.unknown_id
        ),
    )
    return with_sources(scores, source_ends, tokens[scored], model.tokenizer)


def possible_token_counts(scores: Scores) -> set[int]:
    """Return how many tokens the text of these scores can have had, the unscored ones included.

    There are two answers if the last window may have held only its unscored first token.
    """
    scored, window = len(scores.log_probs), scores.protocol.window
    if window is None or scores.protocol.stride != window:
        return {scored + 1}
    total = scored + math.ceil(scored / (window - 1))
    return {total} if total % window else {total, total + 1}
