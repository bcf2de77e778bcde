"""Says in one plain sentence what each change did."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from heldout.analysis.comparison.differences import is_exactly_zero
from heldout.studies.jobs import DIVERGED

Result = Mapping[str, Any]  # one entry of "results" in `study --json`

_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")


def finding(results: Sequence[Result], min_effect: float | None) -> str:
    """Describe one change, given its result under each condition."""
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for each in results:
        # A loss that the change lowers and one that it raises are never averaged.
        key = each["verdict"], each["unit"], is_exactly_zero(each), *each["diverged"].values()
        groups.setdefault(key, []).append(each)
    clauses = []
    for same in groups.values():
        place = _all_conditions(same) if len(groups) == 1 else _listed_conditions(same)
        costs = {each["cost"] for each in same}
        cost = costs.pop() if len(costs) == 1 else "at unequal cost"
        clauses.append(" ".join(filter(None, [_effect(same, min_effect), cost])) + place)
    caveats = dict.fromkeys(caveat for each in results for caveat in each["caveats"])
    return " ".join([f"{results[0]['name']} {'; it '.join(clauses)}.", *caveats])


def _effect(results: Sequence[Result], min_effect: float | None) -> str:
    first = results[0]
    if any(first["diverged"].values()):
        return _divergence(first["diverged"])
    verdict, unit = first["verdict"], first["unit"].removesuffix(" per token")
    if first["ci95"] is None:
        return f"cannot be judged ({verdict})"
    if is_exactly_zero(first):
        return "has no effect, and gives exactly the baseline's loss"
    # The intervals hold together, so the mean of their ends bounds the mean difference.
    difference = fmean(each["difference"] for each in results)
    low, high = (fmean(each["ci95"][end] for each in results) for end in (0, 1))
    digits = min(6, max(3, 1 - math.floor(math.log10(high - low or 1))))
    average = " on average" if len(results) > 1 else ""
    level = "95%, one seed" if verdict.endswith("(one seed)") else "95%"
    if verdict.startswith(("better", "worse")):
        verb = "lowers" if verdict.startswith("better") else "raises"
        low, high = sorted([abs(low), abs(high)])
        return (
            f"{verb} the loss by {abs(difference):.{digits}f} {unit}{average} "
            f"({level}: {low:.{digits}f} to {high:.{digits}f})"
        )
    claim = "makes no clear difference to the loss"
    if verdict.startswith("equivalent"):
        claim = f"changes the loss by less than {min_effect:g} {unit}"
    return (
        f"{claim} ({difference:+.{digits}f} {unit}{average}; "
        f"{level}: {low:+.{digits}f} to {high:+.{digits}f})"
    )


def _divergence(diverged: Mapping[str, str | None]) -> str:
    change, baseline = diverged["change"], diverged["baseline"]
    if not change:
        return f"cannot be judged, because the baseline {DIVERGED} in {baseline}"
    return f"{DIVERGED} in {change}" + (f", and the baseline in {baseline}" if baseline else "")


def _all_conditions(results: Sequence[Result]) -> str:
    keys, count = list(results[0]["condition"]), len(results)
    if count == 1:
        return _listed_conditions(results)
    every = "both" if count == 2 else f"all {_NUMBERS[count - 2] if count < 10 else count}"
    if len(keys) > 1:
        return f", in {every} conditions"
    nouns = {"model.width": "widths", "model.layers": "depths", "data": "texts"}
    nouns |= {"data.path": "texts", "model": "models", "tokenizer": "tokenizers"}
    noun = nouns.get(keys[0], f"values of {keys[0]}")
    return f", {'on' if noun == 'texts' else 'at' if '.' in keys[0] else 'with'} {every} {noun}"


def _listed_conditions(results: Sequence[Result]) -> str:
    names = [" ".join(f"{k}={v}" for k, v in each["condition"].items()) for each in results]
    return f", at {' and '.join(names)}" if all(names) else ""
