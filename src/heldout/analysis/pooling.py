"""`eval --per`: one figure for items that are each scored alone."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.scoring.model import Ids, LanguageModel
from heldout.scoring.scorer import Window, choose_window, protocol_of, score_sequences
from heldout.scoring.scores import Scores
from heldout.support.errors import require


def pool(
    model: LanguageModel,
    texts: Sequence[str],
    per: str,
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
    *,
    whole: str,
) -> Scores:
    """`whole` is the text that they were cut from, which may be a mixture's validation text."""
    tokenizer = model.tokenizer
    sequences = tokenizer.encode_each(texts) if texts else []
    require(any(map(len, sequences)), "The text is empty, so there is nothing to score.")
    tokens, lengths = np.concatenate(sequences), np.array([len(each) for each in sequences])
    window, stride = choose_window(model, window, stride, int(lengths.max()))
    content, pairs = "".join(texts).encode(), list(zip(texts, sequences, strict=True))
    byte_lengths = np.concatenate([tokenizer.byte_lengths(*pair) for pair in pairs])
    has_gates = isinstance(getattr(model, "saved", model), MixtureModel)
    uncut = tokenizer.encode(whole) if has_gates else tokens
    protocol = protocol_of(model, content, uncut, window, stride)
    scorers = _halves(model) if protocol.mixing == "cross-fitted" else [model]
    readings = [
        np.concatenate(score_sequences(each, sequences, window, stride, batch_size))
        for each in scorers
    ]
    log_probs = readings[0]
    if len(readings) > 1:
        # Each token takes the gate that was fitted without it. Items may lack the white space
        # between them, so the middle is found by the bytes that are not white space.
        middle = int(tokenizer.byte_lengths(whole, uncut)[: len(uncut) // 2].sum())
        ink = _ink(content)[np.cumsum(byte_lengths, dtype=np.int64)]
        log_probs = np.where(ink <= _ink(whole.encode())[middle], *readings)
    unknown = tokenizer.unknown_id
    return Scores(
        text=content,
        log_probs=log_probs,
        byte_lengths=byte_lengths,
        unknown_tokens=0 if unknown is None else int(np.count_nonzero(tokens == unknown)),
        lossless=all(tokenizer.is_lossless(*pair) for pair in pairs),
        protocol=dataclasses.replace(protocol, per=per),
    )


def _ink(content: bytes) -> Ids:
    """For each offset, how many bytes before it are not white space."""
    return np.append(0, np.cumsum(~np.isin(np.frombuffer(content, np.uint8), list(b" \t\n"))))


def _halves(model: LanguageModel) -> Sequence[LanguageModel]:
    if isinstance(model, AdaptiveModel):
        return [AdaptiveModel(each) for each in _halves(model.saved)]
    assert isinstance(model, MixtureModel)
    return model.for_halves()
