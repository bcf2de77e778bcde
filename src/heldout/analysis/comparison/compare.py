"""Ranks saved runs, and says which differences the evidence supports.

`compare_runs` has the steps. equal_terms.py decides which rows get a verdict, notes.py says what
else a reader should know, and tables.py writes it all out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from heldout.analysis.comparison.equal_terms import (
    BITS_PER_BYTE,
    NATS_PER_TOKEN,
    common_unit,
    obstacle,
    on_equal_terms,
)
from heldout.analysis.comparison.grouping import (
    Part,
    SeedGroup,
    group_by_seed,
    partition,
    settings_to_show,
    shares_seeds,
    without_hashes,
)
from heldout.analysis.comparison.pieces import Pieces
from heldout.analysis.comparison.scored_runs import Job, ScoredRun, load_scored_runs, why_unscored
from heldout.analysis.comparison.selection import Baseline, keep_best, options_for
from heldout.analysis.formatting import settings_text
from heldout.options import CompareOptions
from heldout.runs.record import Cost
from heldout.scoring import statistics
from heldout.scoring.scores import Scores, exp, is_enough
from heldout.scoring.statistics import SeedLosses
from heldout.support.errors import HeldoutError

NO_CLEAR_DIFFERENCE, NOT_COMPARABLE = "no clear difference", "not comparable"
_ROUNDING = 1e-5  # the batch size of scoring alone moves a loss by up to this


@dataclass(frozen=True)
class Difference:
    """A row's loss minus that of the row it is compared with."""

    value: float
    interval: tuple[float, float] | None
    verdict: str  # it may end in "(one seed)"
    counts_seeds: bool
    paired_seeds: bool
    seeds_needed: float | None  # to settle it; infinite if the text is too short for that
    obstacle: str | None  # why the two are not comparable, and what would make them so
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
        return fmean(each.scores.loss for each in self.runs)

    @property
    def perplexity(self) -> float:
        return exp(self.loss)

    @property
    def bits_per_byte(self) -> float | None:
        nats, scores = fmean(each.scores.nats for each in self.runs), self.first.scores
        return nats / scores.counted_bytes / math.log(2) if scores.lossless else None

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
    unscored: list[tuple[Job, dict[str, Any]]]  # the jobs without a result, and their settings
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
    def scale(self) -> tuple[str, ...]:
        """A value that two comparisons share if their losses can be set side by side."""
        protocol = self.reference.first.protocol
        tokenizer = protocol.tokenizer_sha256 if self.unit == NATS_PER_TOKEN else ""
        return protocol.text_sha256, self.unit, tokenizer

    def telling_settings(self, row: Row, with_hashes: bool = False) -> dict[str, Any]:
        """Return a row's settings for a reader, without those that nobody set in any row.

        Nobody can look a hash up, so `with_hashes` adds one only where it is the only difference.
        """
        asked = {key for each in self.rows for key in each.settings.keys() - each.first.auto}
        own, *shown = (
            {k: v for k, v in each.settings.items() if v is not None and (k in asked or not asked)}
            for each in [row, *self.rows]
        )
        plain = without_hashes(own)
        twins = [each for each in shown if with_hashes and without_hashes(each) == plain]
        own = {k: v for k, v in own.items() if k in plain or any(e.get(k) != v for e in twins)}
        names_a_file = any(key.startswith("code.") for key in own)  # `code` sums up all files
        return {k: v for k, v in own.items() if k != "code" or not names_a_file}

    @property
    def text_name(self) -> str:
        """The scored text, as in "the test split of ptb"."""
        kind = "the text" if self.split == "text" else f"the {self.split} split of"
        return f"{kind} {self.data}"


def compare_folders(
    paths: Sequence[str | Path], split: str | None, options: CompareOptions
) -> list[Comparison]:
    runs = load_scored_runs(paths, split, options.baseline)
    if len(runs) == 1 and not any(job.has_failed for job in runs[0].unscored):
        reasons = " ".join(map(why_unscored, runs[0].unscored))
        raise HeldoutError(reasons or "There is only one run here. Name two or more, or a folder.")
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
    rows = sorted(
        (row_of(group, unit) for group in group_by_seed(runs)), key=lambda r: r.losses.mean
    )
    kept, tuning_notes = keep_best([row.runs for row in rows], options.best_of)
    rows = [row for row in rows if any(row.runs is group for group in kept)]
    jobs = runs[0].unscored
    for key, value in part.by.items():
        jobs = [job for job in jobs if job.setting(key) in (value, None)]
    shown = settings_to_show([*(row.first for row in rows), *jobs], always=options.best_of)
    unscored = list(zip(jobs, shown[len(rows) :], strict=True))
    arms = [row.first.arm for row in rows if row.first.arm]
    for index, row in enumerate(rows):
        name = f"{row.name} ({row.first.name})" if arms.count(row.name) > 1 else row.name
        rows[index] = replace(row, name=name, settings=shown[index])
    # One folder may know by name the split that another was given with --text.
    named = next((e for row in rows for e in row.runs if e.split != "text"), rows[0].first)
    data, split = named.record.data, named.split
    return Comparison(part.by, data, split, options, unit, rows, unscored, tuning_notes)


def row_of(group: SeedGroup, unit: str) -> Row:
    whole = [each.scores for each in group]
    parts = [scores.by_source() for scores in whole]
    sources = {
        name: seed_losses(group, [each[name] for each in parts], unit)
        for name, scores in parts[0].items()
        if is_enough(scores.left_out)
    }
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
        train_tokens=group[0].record.cost.train_tokens or 0,
    )


def _with_differences(comparison: Comparison, baseline: Baseline | None) -> Comparison:
    """Subtract the baseline, or else the best row, from the others."""
    rows = comparison.rows
    reference = rows[baseline.index_in([r.runs for r in rows], comparison.by) if baseline else 0]
    rows = [
        row if row is reference else replace(row, difference=_subtract(row, reference, comparison))
        for row in rows
    ]
    return replace(comparison, rows=rows)


def _subtract(row: Row, reference: Row, comparison: Comparison) -> Difference:
    """Return the difference on the whole text, which holds that on each source."""
    paired = comparison.has_baseline and shares_seeds(row.runs, reference.runs)
    min_effect, scores = comparison.options.min_effect, row.first.scores
    why_not, pieces = obstacle(row.runs, reference.runs, comparison.runs), None
    if not why_not and statistics.needs_allowance(row.losses, reference.losses):
        pieces = Pieces([scores], [reference.first.scores], comparison.unit == BITS_PER_BYTE)

    def judge(a: SeedLosses, b: SeedLosses, intervals: int, start: int, end: int) -> Difference:
        """Return a minus b on these bytes, with one of so many intervals that hold together."""
        value, counts_seeds = a.mean - b.mean, not (a.has_one_seed or b.has_one_seed)
        if why_not:
            return Difference(value, None, NOT_COMPARABLE, counts_seeds, paired, None, why_not)
        allowance = 0.0
        if pieces:
            allowance = pieces.allowance(a, b, (start < pieces.ends) & (pieces.ends <= end))
        interval = statistics.difference_interval(a, b, intervals, paired, allowance)
        if interval and max(map(abs, interval)) < _ROUNDING:
            value, interval = 0.0, (0.0, 0.0)
        verdict, seeds_needed = _verdict(value, interval, min_effect), None
        if verdict == NO_CLEAR_DIFFERENCE:
            if interval != (0, 0):
                seeds_needed = statistics.seeds_needed(a, b, intervals, paired, min_effect)
        elif interval and not counts_seeds:
            verdict += " (one seed)"
        return Difference(value, interval, verdict, counts_seeds, paired, seeds_needed, None)

    intervals = comparison.intervals
    spans = {each.name: (each.byte_start, each.byte_end) for each in scores.sources}
    sources = {
        name: judge(own, reference.source_losses[name], intervals * len(spans), *spans[name])
        for name, own in row.source_losses.items()
    }
    whole = judge(row.losses, reference.losses, intervals, 0, len(scores.text))
    return replace(whole, sources=sources)


def _verdict(value: float, interval: tuple[float, float] | None, min_effect: float | None) -> str:
    if interval is None:
        return "too little text to say" if math.isfinite(value) else "infinite loss"
    low, high = interval
    if min_effect is not None and -min_effect <= low and high <= min_effect:
        return "equivalent"
    return "worse" if low > 0 else "better" if high < 0 else NO_CLEAR_DIFFERENCE
