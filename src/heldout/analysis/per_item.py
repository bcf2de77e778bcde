"""`eval --per`: one perplexity for many lines or documents that are each scored alone."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.scoring.model import Ids, LanguageModel
from heldout.scoring.scorer import Window, choose_window, protocol_of, score_sequences
from heldout.scoring.scores import Scores, unknown_token_totals, with_sources
from heldout.support.errors import require


def score_pooled(
    model: LanguageModel,
    texts: Sequence[str],
    per: str,
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
    *,
    whole: str,
    source_ends: Mapping[str, int] | None = None,
) -> Scores:
    """Score each of `texts` alone, and join the results into one `Scores`.

    `whole` is the text that they were cut from. If it is a mixture's validation text, the result
    is cross-fitted. `source_ends` holds the byte at which each source ends in the joined texts.
    """
    tokenizer = model.tokenizer
    sequences = tokenizer.encode_each(texts) if texts else []
    require(any(map(len, sequences)), "The text is empty, so there is nothing to score.")
    tokens, lengths = np.concatenate(sequences), np.array([len(each) for each in sequences])
    window, stride = choose_window(model, window, stride, int(lengths.max()))
    content, pairs = "".join(texts).encode(), list(zip(texts, sequences, strict=True))
    byte_lengths = np.concatenate([tokenizer.byte_lengths(*pair) for pair in pairs])
    static_model = model.saved if isinstance(model, AdaptiveModel) else model
    whole_tokens = tokenizer.encode(whole) if isinstance(static_model, MixtureModel) else tokens
    protocol = protocol_of(model, content, whole_tokens, window, stride)
    models = _models_for_halves(model) if protocol.mixing == "cross-fitted" else [model]
    results = [
        np.concatenate(score_sequences(each, sequences, window, stride, batch_size))
        for each in models
    ]
    log_probs = results[0]
    if len(results) > 1:
        # Each token takes the gate that was fitted without it. Items may lack the white space
        # between them, so the halves are found by the bytes that are not white space.
        assert isinstance(static_model, MixtureModel)
        starts = [each.start for each in static_model.gates.half_spans(len(whole_tokens))[1:]]
        offsets = np.append(0, np.cumsum(tokenizer.byte_lengths(whole, whole_tokens), dtype=int))
        cuts = _non_space_offsets(whole.encode())[offsets[starts]]
        positions = _non_space_offsets(content)[np.cumsum(byte_lengths, dtype=np.int64)]
        log_probs = np.where(np.searchsorted(cuts, positions) % 2 == 0, *results)
    scores = Scores(
        text=content,
        log_probs=log_probs,
        byte_lengths=byte_lengths,
        lossless=all(tokenizer.is_lossless(*pair) for pair in pairs),
        protocol=dataclasses.replace(protocol, per=per),
        **unknown_token_totals(tokens, log_probs, tokenizer.unknown_id),
    )
    return with_sources(scores, source_ends or {}, tokens, tokenizer)


def _non_space_offsets(content: bytes) -> Ids:
    """Return, for each offset, how many bytes before it are not white space."""
    return np.append(0, np.cumsum(~np.isin(np.frombuffer(content, np.uint8), list(b" \t\n"))))


def _models_for_halves(model: LanguageModel) -> Sequence[LanguageModel]:
    """Return a mixture for each half of the validation text, with the other half's gate."""
    if isinstance(model, AdaptiveModel):
        return [AdaptiveModel(e, model.context_model) for e in _models_for_halves(model.saved)]
    assert isinstance(model, MixtureModel)
    return model.cross_fitted_halves()
