"""What the report says about one model: its result, what that means, and its text."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from heldout.analysis.comparison.differences import NATS_PER_TOKEN, seed_losses
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.analysis.comparison.tables import Table
from heldout.analysis.formatting import number, scored_text_name, source_table
from heldout.analysis.report import passages
from heldout.analysis.report.rows import Row, Section
from heldout.scoring import statistics
from heldout.scoring.scores import Scores, exp

_NETS = {"transformer": "a transformer", "lstm": "an LSTM"}
_TOKEN_NAMES = {"char": "character", "word": "word"}
_TOKEN_MEANINGS = {"char": "one character", "word": "one word, or the end of a line"}


@dataclass(frozen=True)
class Headline:
    row: Row
    token: str  # what to call one, such as "character"
    summary: dict[str, Any]  # of the mean over the seeds
    lead: str  # the words before the row's name
    name: str  # empty if it would only repeat the kind of model, as in the demo
    description: str  # the words after the name
    meaning: str
    better: Row | None  # the best row, if it is another one
    example: passages.WorkedExample | None
    sources: Table | None
    opening: passages.Passage
    surprising: list[passages.Passage]


def headline_of(section: Section, row: Row) -> Headline:
    first = row.group[0].scores
    scores = _mean_scores([each.scores for each in row.group])
    summary = _summary(row.group, [each.scores for each in row.group])
    sources = None
    if first.sources:
        parts = [each.scores.by_source() for each in row.group]
        summary["sources"] = {n: _summary(row.group, [p[n] for p in parts]) for n in parts[0]}
        header, cells = source_table(summary)
        sources = Table(header, cells, range(1, len(header)))
    token = _TOKEN_NAMES.get(first.protocol.tokenizer, "token")
    is_best = row is section.rows[0]
    lead = f"Of the {len(section.rows)} models compared" * bool(is_best and section.others)
    place = f" with {section.condition}" if section.condition else ""
    return Headline(
        row=row,
        token=token,
        summary=summary,
        lead=f"{lead}{place}, the lowest loss is that of "
        if lead
        else f"These results{place} are for ",
        name="" if row.label.lower() == row.group[0].settings.get("model") else row.label,
        description=_description(section, row),
        meaning=_meaning(token, summary["perplexity"]),
        better=None if is_best else section.rows[0],
        example=passages.worked_example(first),
        sources=sources,
        opening=passages.opening(scores),
        surprising=passages.most_surprising(scores),
    )


def _mean_scores(seeds: list[Scores]) -> Scores:
    """Average each token's log-probability over the seeds, which gives their mean loss."""
    first, *others = seeds
    if not others:
        return first
    total = first.log_probs.astype(np.float64)
    for scores in others:
        total += scores.log_probs
    known_nats = [each.known_nats for each in seeds if each.known_nats is not None]
    return dataclasses.replace(
        first,
        log_probs=(total / len(seeds)).astype(np.float32),
        known_nats=sum(known_nats) / len(seeds) if len(known_nats) == len(seeds) else None,
        sources=(),
    )


def _summary(group: SeedGroup, seeds: list[Scores]) -> dict[str, Any]:
    """Return the metrics of the seeds' mean, with an interval that counts their spread."""
    summary = _mean_scores(seeds).summary()
    if len(seeds) > 1:
        interval = statistics.mean_interval(seed_losses(group, NATS_PER_TOKEN, seeds))
        summary["perplexity_ci95"] = interval and [exp(bound) for bound in interval]
    return summary


def _description(section: Section, row: Row) -> str:
    """Say what the row's model is, and on what text it was measured."""
    first, comparison = row.group[0], section.comparison
    is_held_out = not (
        comparison.result["split"] == "text"
        or comparison.leakage_warnings
        or first.family == "pretrained"
    )
    text = scored_text_name(comparison.result) + ", which was held out from training," * is_held_out
    token = _TOKEN_MEANINGS.get(first.scores.protocol.tokenizer, "a word or a piece of a word")
    seeds = f" The results are the mean of {len(row.group)} seeds." * (len(row.group) > 1)
    return (
        f"{_model_text(row)}. It read {text} and predicted each of its "
        f"{len(first.scores.log_probs):,} tokens from those before it. A token here is {token}."
        f"{seeds}"
    )


def _model_text(row: Row) -> str:
    first, parameters, tokens = row.group[0], row.result["parameters"], row.result["train_tokens"]
    if first.family == "ngram":
        return "an n-gram model, which counts short sequences of tokens in its training text"
    if first.family == "mixture":
        return "a mixture, which averages the predictions of several models"
    if first.family == "pretrained":
        return "a pretrained model"
    text = _NETS.get(first.settings["model"], "a neural network")
    text += f" with {_rounded(parameters)} parameters" if parameters else ""
    return text + (f" that was trained on {_rounded(tokens)} tokens" if tokens else "")


def _meaning(token: str, perplexity: float) -> str:
    if math.isfinite(perplexity):
        meaning = (
            f"A perplexity of {number(perplexity, 1)} means that the model was as unsure of each "
            f"next {token} as if it were choosing among that many equally likely ones."
        )
    else:
        meaning = (
            f"Perplexity is the number of equally likely {token}s that a model seems to choose "
            f"among. Here it is infinite, because a {token} that occurred had probability zero."
        )
    return (
        f"{meaning} Lower is better, and a model that foresaw every {token} would score 1. The "
        "loss is the natural logarithm of the perplexity, in units called nats. A loss that is "
        "lower by 0.01 is a perplexity that is lower by about 1%."
    )


def _rounded(count: float) -> str:
    for name, size in (("billion", 1e9), ("million", 1e6)):
        if count >= size:
            return f"{count / size:,.1f} {name}"
    return f"{count:,.0f}"
