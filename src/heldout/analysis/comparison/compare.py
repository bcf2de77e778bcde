"""Ranks saved runs, and says which differences the evidence supports.

`compare_runs` has the steps. notes.py says what may make a comparison unfair, and tables.py writes
it out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from heldout.analysis.comparison.equal_terms import NATS_PER_TOKEN, common_unit, on_equal_terms
from heldout.analysis.comparison.grouping import (
    Part,
    SeedGroup,
    group_by_seed,
    partition,
    settings_to_show,
    shares_seeds,
)
from heldout.analysis.comparison.scored_runs import ScoredRun, load_scored_runs
from heldout.analysis.comparison.selection import Baseline, keep_best, options_for
from heldout.analysis.formatting import settings_text
from heldout.options import CompareOptions
from heldout.runs.record import Cost
from heldout.scoring import statistics
from heldout.scoring.scores import Scores, exp
from heldout.scoring.statistics import SeedLosses
from heldout.support.errors import require

NO_CLEAR_DIFFERENCE = "no clear difference"


@dataclass(frozen=True)
class Difference:
    """A row's loss minus that of the row it is compared with."""

    value: float
    interval: tuple[float, float] | None
    verdict: str  # it may end in "(one seed)" or "(so far)"
    counts_seeds: bool
    paired_seeds: bool
    seeds_needed: float | None  # to settle it; infinite if the text is too short for that
    sources: dict[str, "Difference"] = field(default_factory=dict)

    @property
    def is_significant(self) -> bool:
        return self.interval is not None and not self.interval[0] <= 0 <= self.interval[1]


@dataclass(frozen=True)
class Row:
    """One model of a comparison, with all of its seeds."""

    name: str
    runs: SeedGroup
    settings: dict[str, Any]  # those in which the rows differ
    losses: SeedLosses  # in the comparison's unit
    source_losses: dict[str, SeedLosses]
    difference: Difference | None = None  # None for the row that the others are compared with

    @property
    def first(self) -> ScoredRun:
        """The run that stands for all seeds in what they share."""
        return self.runs[0]

    @property
    def loss(self) -> float:
        return fmean(each.scores.nats for each in self.runs) / len(self.first.scores.log_probs)

    @property
    def perplexity(self) -> float:
        return exp(self.loss)

    @property
    def bits_per_byte(self) -> float | None:
        nats, scores = fmean(each.scores.nats for each in self.runs), self.first.scores
        return nats / len(scores.text) / math.log(2) if scores.lossless else None

    @property
    def cost(self) -> Cost:
        """The mean cost of the seeds. A value is None unless every seed knows it."""
        costs = [each.record.cost for each in self.runs]
        means: dict[str, Any] = {}
        for key in Cost.model_fields:
            values = [getattr(each, key) for each in costs]
            digits = 3 if key == "train_seconds" else None
            means[key] = None if None in values else round(sum(values) / len(values), digits)
        return Cost(**means)

    @property
    def seconds_range(self) -> tuple[float, float]:
        """The training time of the fastest seed, and of the slowest."""
        seconds = [each.record.cost.train_seconds or 0 for each in self.runs]
        return min(seconds), max(seconds)


@dataclass(frozen=True)
class Comparison:
    """The rows that were scored on one text, and share their values of the `--by` keys."""

    by: dict[str, Any]  # the values that set it apart from the command's other comparisons
    data: str
    split: str
    options: CompareOptions
    unit: str
    rows: list[Row]  # best first
    tuning_notes: list[str]
    intervals: int = 1  # how many hold together at 95%, with those of the other comparisons

    @property
    def condition(self) -> str:
        return settings_text(self.by)

    @property
    def has_baseline(self) -> bool:
        return self.options.baseline is not None

    @property
    def reference(self) -> Row:
        """The row that is subtracted from the others: the baseline, or else the best."""
        return next(row for row in self.rows if row.difference is None)

    @property
    def differences(self) -> list[tuple[Row, Difference]]:
        return [(row, row.difference) for row in self.rows if row.difference]

    @property
    def runs(self) -> list[ScoredRun]:
        return [each for row in self.rows for each in row.runs]

    @property
    def text_name(self) -> str:
        """The scored text, as in "the test split of ptb"."""
        kind = "the text" if self.split == "text" else f"the {self.split} split of"
        return f"{kind} {self.data}"


def compare_folders(
    paths: Sequence[str | Path], split: str | None, options: CompareOptions
) -> list[Comparison]:
    runs = load_scored_runs(paths, split, options.baseline)
    require(len(runs) > 1, "There is only one run here. Name two or more, or a sweep's folder.")
    return compare_runs(runs, options)


def compare_runs(runs: Sequence[ScoredRun], options: CompareOptions) -> list[Comparison]:
    """Return one comparison for each text and each value of `options.by`."""
    options = options_for(runs, options)
    parts = partition(runs, options.by)
    baseline = Baseline(options.baseline, runs, options) if options.baseline else None
    if baseline:
        parts = baseline.with_shared_runs(parts)
    rankings = [_ranked(part, options) for part in parts]
    # A best row is picked from the results, so any pair could have been the one reported.
    sizes = [len(each.rows) for each in rankings]
    intervals = max(1, sum(size - 1 if baseline else math.comb(size, 2) for size in sizes))
    return [_with_differences(replace(each, intervals=intervals), baseline) for each in rankings]


def _ranked(part: Part, options: CompareOptions) -> Comparison:
    """Return the rows of one comparison, without their differences."""
    runs = on_equal_terms(part.runs)
    unit = common_unit(runs)
    rows = sorted((_row(group, unit) for group in group_by_seed(runs)), key=lambda r: r.losses.mean)
    kept, tuning_notes = keep_best([row.runs for row in rows], options.best_of)
    rows = [row for row in rows if any(row.runs is group for group in kept)]
    shown = settings_to_show([row.first for row in rows], always=options.best_of)
    arms = [row.first.arm for row in rows if row.first.arm]
    for index, row in enumerate(rows):
        name = f"{row.name} ({row.first.name})" if arms.count(row.name) > 1 else row.name
        rows[index] = replace(row, name=name, settings=shown[index])
    # One folder may know by name the split that another was given with --text.
    named = next((e for row in rows for e in row.runs if e.split != "text"), rows[0].first)
    return Comparison(part.by, named.record.data, named.split, options, unit, rows, tuning_notes)


def _row(group: SeedGroup, unit: str) -> Row:
    whole = [each.scores for each in group]
    parts = [scores.by_source() for scores in whole]
    sources = {name: seed_losses(group, [each[name] for each in parts], unit) for name in parts[0]}
    return Row(group[0].label, group, {}, seed_losses(group, whole, unit), sources)


def seed_losses(group: SeedGroup, scores: Sequence[Scores], unit: str) -> SeedLosses:
    """Return the losses of a row's seeds, given each one's scores of the text or a part of it."""
    return SeedLosses.of(
        [
            (nats, tokens) if unit == NATS_PER_TOKEN else (nats / math.log(2), sizes)
            for nats, tokens, sizes in map(Scores.blocks, scores)
        ],
        seed_matters=group[0].seed is not None,
        seeds=[each.seed for each in group],
    )


def _with_differences(comparison: Comparison, baseline: Baseline | None) -> Comparison:
    """Subtract the baseline, or else the best row, from the others, as a whole and by source."""
    rows, intervals = comparison.rows, comparison.intervals
    reference = rows[baseline.index_in([r.runs for r in rows], comparison.by) if baseline else 0]

    def subtracted(row: Row) -> Row:
        judge = partial(
            _difference,
            paired=baseline is not None and shares_seeds(row.runs, reference.runs),
            is_running=bool(row.first.progress or reference.first.progress),
            min_effect=comparison.options.min_effect,
        )
        sources = {
            name: judge(own, reference.source_losses[name], intervals * len(row.source_losses))
            for name, own in row.source_losses.items()
        }
        whole = judge(row.losses, reference.losses, intervals)
        return replace(row, difference=replace(whole, sources=sources))

    return replace(comparison, rows=[row if row is reference else subtracted(row) for row in rows])


def _difference(
    a: SeedLosses,
    b: SeedLosses,
    intervals: int,
    paired: bool,
    is_running: bool,
    min_effect: float | None,
) -> Difference:
    """Return a minus b, with an interval that is one of so many that must hold together."""
    value, counts_seeds = a.mean - b.mean, not (a.has_one_seed or b.has_one_seed)
    interval = statistics.difference_interval(a, b, intervals, paired)
    verdict, seeds_needed = _verdict(value, interval, min_effect), None
    if is_running:
        verdict += " (so far)"
    elif verdict == NO_CLEAR_DIFFERENCE:
        if interval != (0, 0):
            seeds_needed = statistics.seeds_needed(a, b, intervals, paired, min_effect)
    elif interval and not counts_seeds:
        verdict += " (one seed)"
    return Difference(value, interval, verdict, counts_seeds, paired, seeds_needed)


def _verdict(value: float, interval: tuple[float, float] | None, min_effect: float | None) -> str:
    if interval is None:
        return "too little text to say" if math.isfinite(value) else "infinite loss"
    low, high = interval
    if min_effect is not None and -min_effect <= low and high <= min_effect:
        return "equivalent"
    return "worse" if low > 0 else "better" if high < 0 else NO_CLEAR_DIFFERENCE
