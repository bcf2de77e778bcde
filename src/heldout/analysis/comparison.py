"""Ranks saved runs, and says which differences the evidence supports."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heldout.analysis.scored_runs import ScoredRun, load_scored_runs, window_notes
from heldout.scoring import statistics
from heldout.scoring.scores import exp
from heldout.support.errors import require

NATS_PER_TOKEN, BITS_PER_BYTE = "nats per token", "bits per byte"


def compare_runs(paths: Sequence[str | Path], split: str | None) -> dict[str, Any]:
    require(paths, "Name the runs to compare, or a sweep's folder.")
    entries = load_scored_runs([str(path) for path in paths], split)
    require(len(entries) > 1, "There is only one run here. Name two or more, or a sweep's folder.")
    return compare(entries)


def compare(entries: Sequence[ScoredRun]) -> dict[str, Any]:
    unit = _common_unit(entries)
    groups = _group_by_seed(entries)
    measured = [_measure(group, unit) for group in groups]
    order = sorted(range(len(groups)), key=lambda index: measured[index].losses.mean())
    groups, measured = [groups[i] for i in order], [measured[i] for i in order]
    differing = _differing_keys([group[0].settings for group in groups])
    rows = [_row(*pair, differing) for pair in zip(groups, measured, strict=True)]
    # The best is picked after looking, so any pair of groups could have been the one reported.
    pairs = max(1, math.comb(len(groups), 2))
    differences = [
        _difference(row["name"], rows[0]["name"], group, measured[0], pairs)
        for row, group in zip(rows[1:], measured[1:], strict=True)
    ]
    return {
        "unit": unit,
        "runs": rows,
        "differences": differences,
        "notes": _notes(entries, measured, unit),
    }


def _common_unit(entries: Sequence[ScoredRun]) -> str:
    first = entries[0]
    for other in entries:
        require(
            other.scores.protocol.name == first.scores.protocol.name,
            f"{first.name} and {other.name} used different protocols, which score different "
            "tokens. Evaluate both with the same --protocol.",
        )
        require(
            other.scores.protocol.per == first.scores.protocol.per
            or other.scores.text == first.scores.text,
            f"{first.name} and {other.name} differ in --per, and so in the text that they scored. "
            "Evaluate both with the same --per.",
        )
        require(
            other.scores.protocol.text_sha256 == first.scores.protocol.text_sha256,
            f"{first.name} ({first.split}) and {other.name} ({other.split}) were scored on "
            "different texts, so their figures cannot be compared.\nScore each on one text with "
            "`heldout eval RUN --text FILE --out DIR`, and compare those folders.",
        )
    if len({entry.scores.protocol.tokenizer_sha256 for entry in entries}) == 1:
        return NATS_PER_TOKEN
    for entry in entries:
        unknown = entry.scores.unknown_tokens
        loss = (
            f"turned {unknown:,} tokens into <unk>" if unknown else "does not score all of the text"
        )
        require(
            entry.scores.lossless,
            f"These runs have different vocabularies, and {entry.name} {loss}. A model that "
            "predicts less gets a better figure for it, so they cannot be compared.\nUse one "
            "vocabulary, or tokenizers that lose nothing (char, bpe).",
        )
    return BITS_PER_BYTE


def _group_by_seed(entries: Sequence[ScoredRun]) -> list[list[ScoredRun]]:
    def identity(entry: ScoredRun) -> object:
        return entry.settings, entry.scores.protocol, entry.run.meta()["splits"].get("train")

    groups: list[tuple[object, list[ScoredRun]]] = []
    for entry in entries:
        own = identity(entry)
        # A second run with the same seed is a copy, and says nothing about the spread.
        homes = (g for key, g in groups if key == own and all(e.seed != entry.seed for e in g))
        if home := next(homes, None):
            home.append(entry)
        else:
            groups.append((own, [entry]))
    return [group for _, group in groups]


def _measure(group: Sequence[ScoredRun], unit: str) -> statistics.Group:
    blocks = [entry.scores.blocks() for entry in group]
    return statistics.Group.of(
        [
            (nats, tokens) if unit == NATS_PER_TOKEN else (nats / math.log(2), size)
            for nats, tokens, size in blocks
        ],
        seed_matters=group[0].seed is not None,
    )


def _differing_keys(settings: Sequence[dict[str, Any]]) -> set[str]:
    return {
        key
        for own, other in itertools.permutations(settings, 2)
        for key, value in own.items()
        if (repr(value) != repr(other[key]) if key in other else _is_extra(key, own, other))
    }


def _is_extra(key: str, own: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether it is worth naming that `other` lacks this key. An LSTM's lack of heads is not."""
    section = key.partition(".")[0]
    if key in ("adapt", "per", "start_token"):
        return True
    if own[key] is None or section == "code" or "batch_size" not in other:
        return False
    choice = "model" if section == "model" else f"{section}._target_"
    return key == choice or own.get(choice) == other.get(choice)


def _row(
    group: Sequence[ScoredRun], measured: statistics.Group, differing: set[str]
) -> dict[str, Any]:
    first = group[0].scores
    nats = float(np.mean([entry.scores.nats for entry in group]))
    has_spread = len(group) > 1 and math.isfinite(nats)
    return {
        "name": group[0].name,
        "members": [entry.name for entry in group],
        "seeds": [entry.seed for entry in group if entry.seed is not None],
        "settings": {key: value for key, value in group[0].settings.items() if key in differing},
        "value": float(measured.losses.mean()),
        "spread": float(measured.losses.std(ddof=1)) if has_spread else None,
        "loss": nats / len(first.log_probs),
        "perplexity": exp(nats / len(first.log_probs)),
        "bits_per_byte": nats / len(first.text) / math.log(2) if first.lossless else None,
    }


def _difference(
    name: str, best_name: str, group: statistics.Group, best: statistics.Group, pairs: int
) -> dict[str, Any]:
    interval = statistics.difference_interval(group, best, pairs)
    difference = float(group.losses.mean()) - float(best.losses.mean())
    significant = interval is not None and interval[0] > 0
    counts_seeds = all(len(g.losses) > 1 or not g.seed_matters for g in (group, best))
    if significant:
        verdict = "worse" if counts_seeds else "worse (one seed)"
    elif interval is not None:
        verdict = "no clear difference"
    else:
        verdict = "too little text to say" if math.isfinite(difference) else "infinite loss"
    return {
        "a": name,
        "b": best_name,
        "difference": difference,
        "ci95": interval and list(interval),
        "significant": significant,
        "counts_seeds": counts_seeds,
        "verdict": verdict,
    }


def _notes(
    entries: Sequence[ScoredRun], measured: Sequence[statistics.Group], unit: str
) -> list[str]:
    notes = []
    if unit == BITS_PER_BYTE:
        notes.append("The tokenizers differ, so runs are ranked in bits per byte, not perplexity.")
    protocols = [entry.scores.protocol for entry in entries]
    if len({bool(each.adapt) for each in protocols}) > 1:
        notes.append(
            "The rows with adapt=true learned from this text as they scored it, and the others did "
            "not. That alone lowers a loss, so it is no ranking of the models."
        )
    if len({each.per for each in protocols}) > 1:
        notes.append(
            "The rows with `per` scored each item alone, without the text before it. That alone "
            "raises a loss, so evaluate all with the same --per."
        )
    notes += window_notes(entries)
    if len(measured) > 1 and any(g.seed_matters and len(g.losses) == 1 for g in measured):
        notes.append(
            "With one seed, an interval does not count that run's own variation between seeds. "
            "For a firmer answer, train with --multirun seed=0,1,2."
        )
    if any(g.draws is None and np.isfinite(g.losses).all() for g in measured):
        needed = statistics.MIN_BLOCKS * statistics.MIN_BLOCK_BYTES
        notes.append(f"There is too little text for an interval, which needs {needed:,} bytes.")
    elif len(measured) > 2:
        notes.append(
            f"The intervals are widened so that all hold together across {len(measured)} rows."
        )
    return notes
