"""Ranks saved runs, and says which differences the evidence supports."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from heldout.analysis.comparison import notes as comparison_notes
from heldout.analysis.comparison.scored_runs import (
    PROTOCOL_SETTINGS,
    ScoredRun,
    load_scored_runs,
    require_same_end_tokens,
)
from heldout.analysis.comparison.seed_groups import SeedGroup, group_by_seed
from heldout.scoring import statistics
from heldout.scoring.scores import exp
from heldout.scoring.statistics import SeedLosses
from heldout.support.errors import require

NATS_PER_TOKEN, BITS_PER_BYTE = "nats per token", "bits per byte"


@dataclass(frozen=True)
class Comparison:
    groups: list[SeedGroup]  # one for each row, best first
    leakage_warnings: list[str]  # they are the first of the result's notes too
    result: dict[str, Any]  # what `compare --json` prints


def compare_runs(paths: Sequence[str | Path], split: str | None) -> dict[str, Any]:
    """Return what `heldout compare --json` prints for these folders."""
    require(paths, "Name the runs to compare, or a sweep's folder.")
    runs = load_scored_runs([str(path) for path in paths], split)
    require(len(runs) > 1, "There is only one run here. Name two or more, or a sweep's folder.")
    return compare(runs).result


def compare(runs: Sequence[ScoredRun]) -> Comparison:
    """Pool the seeds, rank the groups, and test each group against the best."""
    _require_same_text(runs)
    require_same_end_tokens(runs)
    unit = _common_unit(runs)
    ranked = sorted(
        ((group, seed_losses(group, unit)) for group in group_by_seed(runs)),
        key=lambda pair: pair[1].losses.mean(),
    )
    groups, losses = [group for group, _ in ranked], [each for _, each in ranked]
    shown = _settings_to_show([group[0] for group in groups])
    rows = [_row(*each) for each in zip(groups, losses, shown, strict=True)]
    # The best is picked from the results, so any pair of groups could have been the one reported.
    pairs = max(1, math.comb(len(groups), 2))
    differences = [
        _difference(row["name"], rows[0]["name"], own, losses[0], pairs)
        for row, own in zip(rows[1:], losses[1:], strict=True)
    ]
    warnings, unchecked = comparison_notes.leakage(groups)
    notes = [
        *warnings,
        *comparison_notes.protocols(runs, tokens_differ=unit == BITS_PER_BYTE),
        *comparison_notes.automatic_choices(groups),
        *comparison_notes.seeds_and_intervals(groups, losses),
        *unchecked,
    ]
    # One folder may know by name the split that another was given with --text.
    named = next((each for each in runs if each.split != "text"), runs[0])
    result = {"unit": unit, "split": named.split, "data": named.run.meta()["data"]}
    result |= {"runs": rows, "differences": differences, "notes": notes}
    return Comparison(groups, warnings, result)


def seed_losses(group: SeedGroup, unit: str) -> SeedLosses:
    blocks = [each.scores.blocks() for each in group]
    return SeedLosses.of(
        [
            (nats, tokens) if unit == NATS_PER_TOKEN else (nats / math.log(2), sizes)
            for nats, tokens, sizes in blocks
        ],
        seed_matters=group[0].seed is not None,
    )


def _require_same_text(runs: Sequence[ScoredRun]) -> None:
    first = runs[0]
    for other in runs:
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
            "different texts, so their results cannot be compared.\nScore each on one text with "
            "`heldout eval RUN --text FILE --out DIR`, and compare those folders.",
        )


def _common_unit(runs: Sequence[ScoredRun]) -> str:
    if all(a.has_same_tokens(b) for a, b in itertools.combinations(runs, 2)):
        return NATS_PER_TOKEN
    vocabularies = {each.scores.protocol.tokenizer_sha256 for each in runs}
    differing = "vocabularies" if len(vocabularies) > 1 else "tokenizers"
    option = comparison_notes.option_that_changes_tokens(runs)
    cause = f"differ in {option}" if option else f"have different {differing}"
    require(
        runs[0].scores.protocol.name != "hf",
        f"These runs {cause}, so they cut the text into different tokens. --protocol hf leaves "
        "some tokens unscored, so it has no bits per byte to rank them by.\nEvaluate each again "
        "without --protocol hf.",
    )
    fix = "Use one tokenizer, or tokenizers that lose nothing (char, bpe)."
    fix = f"Evaluate all with the same {option}." if option else fix
    for each in runs:
        unknown = each.scores.unknown_tokens
        loss = (
            f"turned {unknown:,} tokens into <unk>" if unknown else "does not score all of the text"
        )
        require(
            each.scores.lossless,
            f"These runs {cause}, and {each.name} {loss}. A model that predicts less gets a "
            f"lower perplexity for it, so they cannot be compared.\n{fix}",
        )
    return BITS_PER_BYTE


def _settings_to_show(runs: Sequence[ScoredRun]) -> list[dict[str, Any]]:
    """Return, for each run, its values of the settings in which any two of the runs differ."""
    differing: set[str] = set()
    shows_text = False
    texts = {each.name: each.run.meta()["splits"].get("train") for each in runs}
    for own, other in itertools.permutations(runs, 2):
        keys = {key for key in own.settings if _differs(key, own.settings, other.settings)}
        differing |= keys
        # A file that was edited between two runs differs in no setting.
        if not any(key.startswith("data.") for key in keys):
            shows_text |= len({texts[own.name], texts[other.name]} - {None}) > 1
    return [
        {key: value for key, value in each.settings.items() if key in differing}
        | ({"text.train": texts[each.name][:8]} if shows_text and texts[each.name] else {})
        for each in runs
    ]


def _differs(key: str, own: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether this key is worth showing. That an LSTM lacks a transformer's heads is not."""
    if key in other:
        return repr(own[key]) != repr(other[key])
    if key in PROTOCOL_SETTINGS:
        return True
    section = key.partition(".")[0]
    if own[key] is None or section == "code" or "batch_size" not in other:
        return False
    class_key = "model" if section == "model" else f"{section}._target_"
    return key == class_key or own.get(class_key) == other.get(class_key)


def _row(group: SeedGroup, losses: SeedLosses, settings: dict[str, Any]) -> dict[str, Any]:
    first = group[0].scores
    nats = float(np.mean([each.scores.nats for each in group]))
    has_spread = len(group) > 1 and math.isfinite(nats)
    return {
        "name": group[0].name,
        "members": [each.name for each in group],
        "seeds": [each.seed for each in group if each.seed is not None],
        "settings": settings,
        "value": float(losses.losses.mean()),
        "spread": float(losses.losses.std(ddof=1)) if has_spread else None,
        "loss": nats / len(first.log_probs),
        "perplexity": exp(nats / len(first.log_probs)),
        "bits_per_byte": nats / len(first.text) / math.log(2) if first.lossless else None,
    }


def _difference(
    name: str, best_name: str, own: SeedLosses, best: SeedLosses, pairs: int
) -> dict[str, Any]:
    interval = statistics.difference_interval(own, best, pairs)
    difference = float(own.losses.mean()) - float(best.losses.mean())
    significant = interval is not None and interval[0] > 0
    counts_seeds = not (own.has_one_seed or best.has_one_seed)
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
