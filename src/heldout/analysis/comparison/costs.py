"""What each row cost to train, and whether two rows cost the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from heldout.analysis.comparison.notes import listed
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.data.hf_models import PRETRAINED_NET
from heldout.runs.cost import COST_KEYS, training_cost

Row = Mapping[str, Any]

_TOLERANCE = 0.1
# A clock is noisy. Two runs of one job on a shared machine can easily differ by a third.
_MIN_SECONDS_APART, _ONE_SEED_TOLERANCE = 5.0, 0.5
_NOUNS = {
    "train_flops": ("FLOPs", "fewer"),
    "parameters": ("parameters", "fewer"),
    "train_tokens": ("training tokens", "fewer"),
    "train_seconds": ("training time", "less"),
}


def cost_columns(group: SeedGroup) -> dict[str, Any]:
    """Return a row's mean cost over its seeds. A value is None unless every seed knows it."""
    costs = [training_cost(each.run) for each in group]
    columns: dict[str, Any] = {}
    for key in COST_KEYS:
        known = [cost[key] for cost in costs if cost[key] is not None]
        digits = 3 if key == "train_seconds" else None
        columns[key] = round(sum(known) / len(known), digits) if len(known) == len(group) else None
    seconds = [cost["train_seconds"] or 0 for cost in costs]
    is_timed = columns["train_seconds"] is not None
    return columns | {"train_seconds_range": [min(seconds), max(seconds)] if is_timed else None}


def cost_phrase(row: Row, reference: Row) -> str:
    """Return "at equal cost", or a phrase such as "with 23% more FLOPs", or "" if it is unknown."""
    if differences := _differences(row, reference):
        *first, last = differences
        return f"with {', '.join(first)} and {last}" if first else f"with {last}"
    return "at equal cost" if row["train_flops"] and reference["train_flops"] else ""


def cost_notes(groups: Sequence[SeedGroup], rows: Sequence[Row], reference: int) -> list[str]:
    """Return a note on the rows whose cost differs from the reference's by more than 10%."""
    other = groups[reference][0]
    unequal = [
        f"{row['name']} was trained {cost_phrase(row, rows[reference])}"
        for (own, *_), row in zip(groups, rows, strict=True)
        # Nobody takes an n-gram to cost what a net does, or half a run what a whole one does.
        if (own.family == "ngram") == (other.family == "ngram")
        and not (own.is_running or other.is_running)
        and _differences(row, rows[reference])
    ]
    if not unequal:
        return []
    return [
        f"The costs differ by more than 10% from those of {rows[reference]['name']}: "
        f"{listed(unequal, '; ')}. Any difference in loss may be due to that."
    ]


def pretraining_notes(groups: Sequence[SeedGroup], rows: Sequence[Row]) -> list[str]:
    """Return a note if the cost of a fine-tuned model stands beside that of another kind."""
    with_cost = [
        (own, row) for (own, *_), row in zip(groups, rows, strict=True) if row["train_tokens"]
    ]
    tuned = [
        row["name"] for own, row in with_cost if own.setting("model._target_") == PRETRAINED_NET
    ]
    starts = {own.settings.get("start") for own, _ in with_cost}
    if not tuned or len(starts) == 1:
        return []
    return [f"The cost of {listed(tuned, ', ')} leaves out pretraining, whose cost is not known."]


def _differences(row: Row, reference: Row) -> list[str]:
    phrases = [
        _phrase(row[key] / reference[key], *_NOUNS[key])
        for key in _NOUNS
        if _is_unequal(row[key], reference[key])
        and (key != "train_seconds" or _is_beyond_noise(row, reference))
    ]
    # Large embedding tables would hide a difference in the layers, where parameters count most.
    own, other = non_embedding_parameters(row), non_embedding_parameters(reference)
    totals_differ = _is_unequal(row["parameters"], reference["parameters"])
    if own and other and _is_unequal(own, other) and not totals_differ:
        phrases.append(_phrase(own / other, "non-embedding parameters", "fewer"))
    return phrases


def non_embedding_parameters(row: Row) -> int | None:
    total, embedding = row["parameters"], row["embedding_parameters"]
    return None if total is None or embedding is None else int(total - embedding)


def _is_unequal(value: float | None, reference: float | None) -> bool:
    """Tell whether both are known, and more than 10% of the reference apart."""
    return bool(value and reference and abs(value - reference) > _TOLERANCE * reference)


def _is_beyond_noise(a: Row, b: Row) -> bool:
    """Tell whether every seed of one row took clearly longer than every seed of the other."""
    faster, slower = sorted(each["train_seconds_range"] for each in (a, b))
    has_seeds = min(len(a["members"]), len(b["members"])) > 1
    tolerance = _TOLERANCE if has_seeds else _ONE_SEED_TOLERANCE
    return bool(slower[0] > max(faster[1] * (1 + tolerance), faster[1] + _MIN_SECONDS_APART))


def _phrase(ratio: float, noun: str, less: str) -> str:
    if ratio >= 2:
        return f"{ratio:,.{int(ratio < 10)}f} times the {noun}"
    return (
        f"{ratio - 1:.0%} more {noun}" if ratio > 1 else f"{min(1 - ratio, 0.99):.0%} {less} {noun}"
    )
