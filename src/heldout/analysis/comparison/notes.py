"""The notes below a comparison, and what `--require` demands of it.

A note says what the losses cover, what else differs between the rows, or what would give a verdict.
"""

import math
from collections.abc import Iterator, Sequence

from heldout.analysis.comparison.compare import NO_CLEAR_DIFFERENCE, Comparison, Difference, Row
from heldout.analysis.comparison.equal_terms import BITS_PER_BYTE
from heldout.analysis.comparison.grouping import clustered, grouped, is_same_experiment
from heldout.analysis.comparison.scored_runs import why_unscored
from heldout.analysis.formatting import MAX_LISTED, listed, override_value
from heldout.data.hf_models import PRETRAINED_NET
from heldout.data.repeats import union
from heldout.runs.identity import chosen_settings
from heldout.runs.record import Cost
from heldout.scoring import statistics
from heldout.support.errors import require

_COST_TOLERANCE = 0.1
# A clock is noisy. Two runs of one job on a shared machine can easily differ by a third.
_MIN_SECONDS_APART, _ONE_SEED_TOLERANCE = 5.0, 0.5


def all_notes(comparison: Comparison) -> list[str]:
    return [*warnings(comparison), *remarks(comparison)]


def warnings(comparison: Comparison) -> list[str]:
    """Return the notes that a report shows at its top."""
    return [*_obstacles(comparison), *_opposed_sources(comparison)]


def remarks(comparison: Comparison) -> list[str]:
    return [
        *(why_unscored(job) for job, _ in comparison.unscored[:MAX_LISTED]),
        *_terms(comparison),
        *comparison.tuning_notes,
        *_automatic_choices(comparison),
        *_unequal_costs(comparison),
        *_pretraining(comparison),
        *_repeated_seeds(comparison),
        *_intervals(comparison),
        *_unclear_differences(comparison),
    ]


def unmet(comparisons: Sequence[Comparison], verdicts: Sequence[str]) -> list[str]:
    """Describe each difference whose verdict is not among `verdicts`."""
    if not verdicts:
        return []
    options = comparisons[0].options  # a study's folder brings its own
    require(
        options.baseline or "better" not in verdicts,
        "--require better needs --baseline. Without one, each row is compared with the best.",
    )
    require(
        options.min_effect or "equivalent" not in verdicts,
        "--require equivalent needs --min-effect X, the largest difference that does not matter.",
    )
    failures = []
    for each in comparisons:
        place = f" with {each.condition}" if each.by else ""
        if not each.differences:
            failures.append(f"{each.reference.name}{place}: nothing to compare it with")
        for row, difference in each.differences:
            if difference.verdict not in verdicts:
                failures.append(f"{row.name}{place}: {difference.verdict}")
    # Where the baseline failed under a condition, no comparison lists its jobs.
    named = [job for job in comparisons[0].reference.first.unscored if job.was_named]
    return [*failures, *(f"{job.name}: {job.outcome}" for job in named)]


def _obstacles(comparison: Comparison) -> Iterator[str]:
    for reason, pairs in grouped(comparison.differences, lambda pair: pair[1].obstacle).items():
        if reason:
            names = listed(row.name for row, _ in pairs)
            yield f"There is no verdict on {names} against {comparison.reference.name}. {reason}"


def _terms(comparison: Comparison) -> Iterator[str]:
    """Say what was done to make the results equal, since a loss may then not be the run's own."""
    results = [each.scores for each in comparison.runs]
    if (left_out := results[0].left_out) is not None:
        repeats = union([each.repeats for each in results])
        repeated = 0 if repeats is None else repeats.mean()
        unknown = left_out.mean() - repeated
        shares = {"repeats a training text": repeated, "is unknown words": unknown}
        parts = " and ".join(f"{share:.1%} {what}" for what, share in shares.items() if share)
        yield f"Of the text's bytes, {parts}. That is left out of every row's loss."
    if comparison.unit == BITS_PER_BYTE:
        yield "The runs cut the text into different tokens, so they are ranked in bits per byte."
    if any(each.protocol.no_end_token for each in results):
        yield "Fine-tuned runs are compared by their scores from --no-end-token."
    if rescored := [row for row in comparison.rows if row.first.has_other_window]:
        window, stride = rescored[0].first.window_and_stride
        names = listed(row.name for row in rescored)
        yield f"For {names}, the scores are those saved for window {window} and stride {stride}."


def _opposed_sources(comparison: Comparison) -> Iterator[str]:
    for row, whole in comparison.differences:
        for outcome in ("worse", "better"):
            sources = [name for name, own in whole.sources.items() if outcome in own.verdict]
            if sources and outcome not in whole.verdict:
                yield (
                    f"{row.name} is {outcome} than {comparison.reference.name} on "
                    f"{listed(sources)}, although the verdict on the whole text is "
                    f'"{whole.verdict}".'
                )


def _automatic_choices(comparison: Comparison) -> Iterator[str]:
    """Name the settings that heldout chose for some run, and that differ between rows.

    Nets are compared with nets, and mixtures with mixtures. An n-gram has no batch size to match.
    """
    differing = []
    for family, rows in grouped(comparison.rows, lambda row: row.first.family).items():
        chosen = (key for row in rows for each in row.runs for key in chosen_settings(each.run))
        settings = [row.first.settings for row in rows]
        if family == "mixture":  # the config of `heldout mix` holds none of its members' settings
            settings = [row.first.settings | chosen_settings(row.first.run) for row in rows]
        for key in dict.fromkeys(chosen):
            values = dict.fromkeys(override_value(each.get(key, "not set")) for each in settings)
            if len(values) > 1:
                differing.append(f"{key} ({', '.join(values)})")
    if differing:
        yield (
            "These settings differ between the runs, and heldout chose them for at least one: "
            f"{', '.join(differing)}. They may explain a difference. To make them equal, train "
            "every run with the same values on its command line."
        )


def _repeated_seeds(comparison: Comparison) -> Iterator[str]:
    """Name the rows that are separate only because their runs are not independent."""
    firsts = [row.first for row in comparison.rows if row.first.seed is not None]
    same = clustered(firsts, lambda each, group: is_same_experiment(each, group[0]))
    pairs = [f"{first.name} and {each.name}" for first, *others in same for each in others]
    if pairs:
        yield (
            "These runs are not pooled as seeds, because they repeat a seed, a model or a "
            f"mixture's member: {listed(pairs, '; ')}."
        )


def _intervals(comparison: Comparison) -> Iterator[str]:
    """Say what the intervals count, or why there are none."""
    if all(difference.obstacle for _, difference in comparison.differences):
        return
    losses = [row.losses for row in comparison.rows]
    if any(each.has_one_seed for each in losses):
        yield (
            "A net here has one seed, so its intervals include a generous allowance for other "
            "seeds. To measure that instead, train with --multirun seed=0,1,2, and under "
            "budget.minutes with choices_from=RUN."
        )
    if any(each.draws is None and math.isfinite(each.mean) for each in losses):
        needed = statistics.MIN_TEXT_BYTES
        yield f"There is too little text for an interval, which needs {needed:,} bytes."
    elif comparison.intervals > 1:
        across = f"{comparison.intervals} comparisons"
        across += "" if comparison.has_baseline else ", one for each pair of rows"
        yield f"The intervals are widened by a Bonferroni correction across {across}."


def _unclear_differences(comparison: Comparison) -> Iterator[str]:
    unclear = [pair for pair in comparison.differences if pair[1].verdict == NO_CLEAR_DIFFERENCE]
    by_advice = grouped(unclear, lambda pair: _how_to_settle(pair[1]))
    for advice, pairs in list(by_advice.items())[:MAX_LISTED]:
        names, reference = listed(row.name for row, _ in pairs), comparison.reference.name
        yield f"There is no clear difference between {names} and {reference}. {advice}"


def _how_to_settle(difference: Difference) -> str:
    if difference.interval == (0, 0):
        return "Their losses are equal up to rounding, so whatever sets them apart has no effect."
    if (seeds := difference.seeds_needed) is None:
        return "One seed cannot show how many seeds would settle it, so begin with 3 of each."
    if seeds == math.inf:
        return (
            "If the difference is as small as it seems, the text is too short for any number of "
            "seeds to settle it. Score a longer text, or give --min-effect the largest difference "
            "that you would ignore."
        )
    count = f"About {seeds}" if seeds <= 100 else "More than 100"
    return f"{count} seeds of each would probably settle it, if the difference stays as it is."


def _unequal_costs(comparison: Comparison) -> Iterator[str]:
    reference = comparison.reference
    unequal = [
        f"{row.name} was trained {phrase}"
        for row in comparison.rows
        # Nobody takes an n-gram to cost what a net does.
        if (row.first.family == "ngram") == (reference.first.family == "ngram")
        and not (row.difference and row.difference.obstacle)
        and (phrase := unequal_cost(row, reference))
    ]
    if unequal:
        yield (
            f"The costs differ by more than 10% from those of {reference.name}: "
            f"{listed(unequal, '; ')}. Any difference in loss may be due to that."
        )


def _pretraining(comparison: Comparison) -> Iterator[str]:
    """Yield a note if the cost of a fine-tuned model stands beside that of another kind."""
    trained = [row for row in comparison.rows if row.cost.train_tokens]
    tuned = [row.name for row in trained if row.first.model_class == PRETRAINED_NET]
    if tuned and len({row.first.settings.get("start") for row in trained}) > 1:
        yield f"The cost of {listed(tuned)} leaves out pretraining, whose cost is not known."


def cost_phrase(row: Row, reference: Row) -> str:
    """Return "at equal cost", or how the costs differ, or "" if they are unknown."""
    is_known = row.cost.train_flops and reference.cost.train_flops
    return unequal_cost(row, reference) or ("at equal cost" if is_known else "")


def non_embedding_parameters(cost: Cost) -> int | None:
    total, embedding = cost.parameters, cost.embedding_parameters
    return None if total is None or embedding is None else total - embedding


def unequal_cost(row: Row, reference: Row, timed: bool = True) -> str:
    """Return a phrase such as "with 23% more FLOPs", or "" if no cost is known to differ."""
    a, b = row.cost, reference.cost
    size = _ratio_phrase(a.parameters, b.parameters, "parameters")
    phrases = [
        _ratio_phrase(a.train_flops, b.train_flops, "FLOPs"),
        size,
        _ratio_phrase(a.train_tokens, b.train_tokens, "training tokens"),
    ]
    if timed and _times_differ(row, reference):
        phrases.append(_ratio_phrase(a.train_seconds, b.train_seconds, "training time", "less"))
    if not size:  # large embedding tables would hide a difference in the layers, which count most
        layers = non_embedding_parameters(a), non_embedding_parameters(b)
        phrases.append(_ratio_phrase(*layers, "non-embedding parameters"))
    *first, last = [each for each in phrases if each] or [""]
    return f"with {', '.join(first)} and {last}" if first else last and f"with {last}"


def _times_differ(a: Row, b: Row) -> bool:
    """Tell whether every seed of one row took clearly longer than every seed of the other."""
    (_, faster), (slower, _) = sorted([a.seconds_range, b.seconds_range])
    tolerance = _COST_TOLERANCE if min(len(a.runs), len(b.runs)) > 1 else _ONE_SEED_TOLERANCE
    return slower > max(faster * (1 + tolerance), faster + _MIN_SECONDS_APART)


def _ratio_phrase(own: float | None, other: float | None, noun: str, less: str = "fewer") -> str:
    """Say how two amounts differ. Return "" if one is unknown, or if they are within 10%."""
    if not (own and other and abs(own - other) > _COST_TOLERANCE * other):
        return ""
    ratio = own / other
    if ratio >= 2:
        return f"{ratio:,.{int(ratio < 10)}f} times the {noun}"
    if ratio > 1:
        return f"{ratio - 1:.0%} more {noun}"
    return f"{min(1 - ratio, 0.99):.0%} {less} {noun}"
