"""The scorer that validation, `eval` and `score` share.

It plans sliding windows ("spans") that together score each token of a text once, runs the model on
batches of them, and returns the log-probabilities with the protocol that they were made under.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import starmap
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from heldout.data.documents import DocumentText
from heldout.data.tokenizers.base import Packed
from heldout.scoring.model import CompositeModel, Ids, LanguageModel, LogProbs, Mask, SpanModel
from heldout.scoring.protocol import ScoringProtocol
from heldout.scoring.scores import Scores, find_source_ranges
from heldout.support.errors import HeldoutError, require
from heldout.support.files import sha256
from heldout.support.terminal import ProgressMeter

Window = int | Literal["all"] | None
_MAX_PACKED_TOKENS = 1 << 21

# [spans, 3]: a span reads the positions start <= i < end and scores first <= i < end.
Spans = NDArray[np.int64]
START, FIRST, END = range(3)


def plan_spans(lengths: Sequence[int] | Ids, window: int, stride: int) -> Spans:
    """Return the spans for texts of these lengths, packed end to end. No span covers two texts.

    With window 4 and stride 2, seven tokens give (0, 0, 4), (2, 4, 6) and (4, 6, 7).
    """
    sizes = np.asarray(lengths, np.int64)
    counts = np.where(sizes > 0, 1 + -(-np.maximum(0, sizes - window) // stride), 0)
    text = np.repeat(np.arange(len(sizes)), counts)
    start = (np.arange(len(text)) - (np.cumsum(counts) - counts)[text]) * stride
    first = np.where(start == 0, 0, start + max(0, window - stride))
    end = np.minimum(start + window, sizes[text])
    spans = np.stack([start, first, end], axis=1) + (np.cumsum(sizes) - sizes)[text, None]
    return np.asarray(spans[first < end])


def batch_spans(spans: Spans, batch_tokens: int, batch_size: int | None = None) -> list[Spans]:
    """Group spans of similar length into batches, so that little of a batch is padding."""
    spans = spans[np.argsort(spans[:, START] - spans[:, END], kind="stable")]
    batches, done = [], 0
    while done < len(spans):
        longest = int(spans[done, END] - spans[done, START])
        rows = batch_size or max(1, batch_tokens // longest)
        batches.append(spans[done : done + rows])
        done += rows
    return batches


def scored_count(spans: Spans) -> int:
    """Return the number of tokens that the spans score."""
    return int((spans[:, END] - spans[:, FIRST]).sum())


def thin_spans(spans: Spans, max_tokens: int | None) -> Spans:
    """Return an evenly spaced subset of the spans that scores about `max_tokens` tokens."""
    total = scored_count(spans)
    if max_tokens is None or total <= max_tokens:
        return spans
    keep = max(1, len(spans) * max_tokens // total)
    return spans[np.arange(keep) * len(spans) // keep]


def choose_window(
    model: LanguageModel, window: Window = None, stride: int | None = None, tokens: int = 1
) -> tuple[int, int]:
    """Return the window and stride to use, by default the model's own.

    `tokens` is the length of the longest text, which is the window for `window="all"`.
    """
    if window == "all":
        window, stride = tokens, tokens
    require(stride is None or stride > 0, f"The stride must be above 0, not {stride}.")
    if model.ignores_window:
        return model.window, model.stride
    if window is None or window == model.window:
        window, stride = model.window, stride or model.stride
    stride = stride or max(1, window // 2)
    require(
        model.max_window is None or window <= model.max_window,
        f"This model sees at most {model.max_window} tokens, so the window cannot be {window}.",
    )
    require(
        stride <= window,
        f"A stride of {stride} would skip tokens. It can be at most the window, {window}.",
    )
    return window, stride


def span_arrays(
    tokens: Ids, spans: Spans, start_id: int, text_starts: Ids | None = None
) -> tuple[Ids, Ids, Ids, Mask]:
    """Return the positions that a batch of spans scores, and the arguments of `log_probs`.

    Each token is predicted from the one before it, but from `start_id` where a text starts.
    """
    longest = (spans[:, END] - spans[:, START]).max()
    positions = spans[:, START, None] + np.arange(longest)  # [batch, time]
    scored = (positions >= spans[:, FIRST, None]) & (positions < spans[:, END, None])
    positions = np.minimum(positions, spans[:, END, None] - 1)
    targets = tokens[positions].astype(np.int64)
    inputs = tokens[positions - 1].astype(np.int64)
    inputs[np.isin(spans[:, START], 0 if text_starts is None else text_starts), 0] = start_id
    return positions[scored], inputs, targets, scored


def score_spans(model: SpanModel, tokens: Ids, spans: Spans, start_id: int) -> tuple[Ids, LogProbs]:
    """Return the positions that one batch of spans scores, and their log-probabilities."""
    positions, inputs, targets, scored = span_arrays(tokens, spans, start_id)
    return positions, model.log_probs(inputs, targets, scored)


def score_sequences(
    model: LanguageModel,
    sequences: Sequence[Ids],
    window: int,
    stride: int,
    batch_size: int | None = None,
) -> Packed:
    """Return the log-probability of every token, with each sequence scored alone."""
    if isinstance(model, CompositeModel):
        return Packed.of(model.score_sequences(sequences, window, stride, batch_size))
    packed = Packed.of(sequences)
    # An n-gram model scores texts end to end, which needs no padding.
    if hasattr(model, "log_probs_of_texts") and 0 < len(packed.values) <= _MAX_PACKED_TOKENS:
        return Packed(model.log_probs_of_texts(packed).astype(np.float32), packed.bounds)
    return score_by_spans(model, packed, window, stride, batch_size)


def score_by_spans(
    model: SpanModel,
    sequences: Sequence[Ids],
    window: int,
    stride: int,
    batch_size: int | None = None,
    start_id: int | None = None,
    with_features: bool = False,
) -> Packed:
    """Score each sequence alone, in batches of sliding windows.

    Each result is [tokens], or with the gate features [tokens, 1 + features].
    """
    packed = Packed.of(sequences)
    tokens, starts, lengths = packed.values, packed.bounds[:-1], np.diff(packed.bounds)
    start_id = model.tokenizer.start_id if start_id is None else start_id
    score_batch = model.log_probs_and_features if with_features else model.log_probs
    result = np.zeros((0, 1) if with_features else 0, np.float32)
    batches = batch_spans(plan_spans(lengths, window, stride), model.batch_tokens, batch_size)
    with ProgressMeter("Scoring", len(tokens)) as meter:
        for spans in batches:
            positions, inputs, targets, scored = span_arrays(tokens, spans, start_id, starts)
            values = require_no_nan(score_batch(inputs, targets, scored))
            if not len(result):
                result = np.full((len(tokens), *values.shape[1:]), np.nan, np.float32)
            result[positions] = values
            meter.advance(scored_count(spans))
    return Packed(result, packed.bounds)


def require_no_nan(log_probs: LogProbs) -> LogProbs:
    """Return the log-probabilities unchanged, or raise if any is NaN."""
    require(
        not np.isnan(log_probs).any(),
        "The model gives NaN: its weights are broken. Train again with a lower learning rate.",
    )
    return log_probs


def score_text(
    model: LanguageModel,
    text: str,
    window: Window = None,
    stride: int | None = None,
    batch_size: int | None = None,
) -> Scores:
    """Score a text as one sequence."""
    tokens = model.tokenizer.encode(text)
    require(len(tokens), "The text is empty, so there is nothing to score.")
    window, stride = choose_window(model, window, stride, len(tokens))
    [log_probs] = score_sequences(model, [tokens], window, stride, batch_size)
    return make_scores(model, DocumentText.of(text), tokens, log_probs, window, stride)


def make_scores(
    model: LanguageModel,
    text: DocumentText,
    tokens: Ids,
    log_probs: LogProbs,
    window: int,
    stride: int,
    items: Sequence[tuple[str, Ids]] = (),
    scored: Mask | None = None,
) -> Scores:
    """Combine the log-probabilities of a text's tokens with the text and the protocol.

    `items` are the parts of the text with their tokens, if each part was tokenized alone.
    `scored` marks the tokens that have a result, if some have none.
    """
    tokenizer, content, every = model.tokenizer, text.encode(), model.starts_every_window
    ends, items = text.ends if tokenizer.closes_documents else (), items or [(text, tokens)]
    if (penalties := tokenizer.unknown_penalties(text, tokens)) is not None:
        log_probs = log_probs + penalties
    protocol = ScoringProtocol(
        text_sha256=sha256(content),
        tokenizer_sha256=tokenizer.sha256,
        tokenizer_rules_sha256=tokenizer.rules_sha256,
        tokenizer=tokenizer.kind,
        window=None if model.ignores_window else window,
        stride=None if model.ignores_window else stride,
        precision="float32",
        start_token=None if every is None else "every window" if every else "first window",
        start_token_text=tokenizer.start_token_text,
        start_token_overridden=tokenizer.start_token_overridden,
        special_tokens=tokenizer.special_tokens or tokenizer.is_chat(content),
        end_token=bool(ends),
        revision=tokenizer.revision,
        **(model.protocol_fields(tokens) if isinstance(model, CompositeModel) else {}),
    )
    byte_lengths = np.concatenate([*starmap(tokenizer.byte_lengths, items)])
    if scored is not None:  # a token's bytes go to the next scored one, so that offsets stay true
        tokens, log_probs = tokens[scored], log_probs[scored]
        byte_lengths = np.diff(np.cumsum(byte_lengths, dtype=np.int64)[scored], prepend=0)
    return Scores(
        text=content,
        log_probs=log_probs,
        byte_lengths=byte_lengths,
        lossless=scored is None and all(starmap(tokenizer.is_lossless, items)),
        protocol=protocol,
        document_ends=ends,
        sources=find_source_ranges(text.sources, tokens, byte_lengths, tokenizer),
        unit_ends=text.unit_ends,
        is_unknown=None if tokenizer.unknown_id is None else tokens == tokenizer.unknown_id,
    )


def score_as_hf(
    model: LanguageModel,
    text: DocumentText,
    window: Window,
    stride: int | None,
    batch_size: int | None,
) -> Scores:
    """Score a text by the Hugging Face recipe, to check a model against published perplexities.

    It has no start token. So a window of W tokens makes W - 1 predictions, and the first token
    goes unscored: that of every window, if they are disjoint, as they are by default.
    """
    if isinstance(model, CompositeModel) or model.ignores_window:
        raise HeldoutError(
            "--protocol hf works only for one net, and not for an n-gram model, a mixture or with "
            "--adapt. Leave it out."
        )
    text = DocumentText(text, sources=text.sources)  # the recipe adds no end tokens
    tokens = model.tokenizer.encode(text)
    window, checked_stride = choose_window(model, window, stride, len(tokens))
    stride = checked_stride if stride else window
    require(
        min(len(tokens), window) > 1, "--protocol hf needs a text and window of 2 tokens or more."
    )
    [rest] = score_by_spans(model, [tokens[1:]], window - 1, stride, batch_size, int(tokens[0]))
    log_probs = np.insert(rest, 0, np.nan)
    scores = make_scores(model, text, tokens, log_probs, window, stride, (), ~np.isnan(log_probs))
    protocol = replace(scores.protocol, name="hf", start_token=None, start_token_text=None)
    return replace(scores, protocol=protocol)
