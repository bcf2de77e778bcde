"""Ranks saved runs, and says which differences the evidence supports."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from heldout.analysis.comparison import notes as comparison_notes
from heldout.analysis.comparison.baseline import Baseline
from heldout.analysis.comparison.costs import cost_columns, cost_notes, pretraining_notes
from heldout.analysis.comparison.differences import (
    BITS_PER_BYTE,
    NATS_PER_TOKEN,
    Judge,
    seed_losses,
    source_losses,
)
from heldout.analysis.comparison.equal_terms import on_equal_terms
from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.partition import (
    Part,
    partition,
    require_known_key,
    require_same_text,
)
from heldout.analysis.comparison.scored_runs import ScoredRun, load_scored_runs
from heldout.analysis.comparison.seed_groups import SeedGroup, group_by_seed
from heldout.analysis.comparison.settings import settings_to_show
from heldout.analysis.comparison.tuning import keep_best
from heldout.scoring.scores import exp
from heldout.scoring.statistics import SeedLosses
from heldout.support.errors import require


@dataclass(frozen=True)
class Comparison:
    groups: list[SeedGroup]  # one for each row, best first
    leakage_warnings: list[str]  # they are the first of the result's notes too
    result: dict[str, Any]  # what `compare --json` prints
    by: dict[str, Any]  # the values that set this comparison apart from others, if there are any
    baseline: int | None  # the index of the baseline's row
    judge: Judge  # gives further intervals at the level of those in `result`

    @property
    def reference(self) -> int:
        """The index of the row that is subtracted from the others: the baseline, or the best."""
        return self.baseline or 0

    @property
    def differences(self) -> list[dict[str, Any] | None]:
        """Each row's difference from the reference, with None for the reference itself."""
        others = self.result["differences"]
        return [*others[: self.reference], None, *others[self.reference :]]


def load_with_baseline(
    paths: Sequence[str | Path], split: str | None, options: CompareOptions
) -> list[ScoredRun]:
    """Load the named folders, and the baseline's if it is not among them."""
    require(paths, "Name the runs to compare, or a sweep's folder.")
    names = [str(path) for path in paths]
    if options.baseline and (folder := Path(options.baseline).expanduser()).is_dir():
        named = {Path(name).expanduser().resolve() for name in names}
        if not named & {folder.resolve(), folder.resolve().parent}:
            names.append(options.baseline)
    return load_scored_runs(names, split)


def compare_folders(
    paths: Sequence[str | Path], split: str | None, options: CompareOptions
) -> list[Comparison]:
    runs = load_with_baseline(paths, split, options)
    require(len(runs) > 1, "There is only one run here. Name two or more, or a sweep's folder.")
    return compare_all(runs, options)


def as_json(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Return what `heldout compare --json` prints."""
    if not comparisons[0].by:
        return comparisons[0].result
    return {"groups": [{"by": each.by} | each.result for each in comparisons]}


def compare_all(runs: Sequence[ScoredRun], options: CompareOptions) -> list[Comparison]:
    """Return one comparison for each text and each value of `options.by`."""
    if study := next((each.study_options for each in runs if each.study_options), None):
        options = options.with_defaults(study)
    for flag, keys in [("--by", options.by), ("--best-of", options.best_of)]:
        for key in keys:
            require_known_key(runs, key, flag)
    parts = partition(runs, options.by)
    baseline = Baseline(runs, options) if options.baseline else None
    if baseline:
        parts = baseline.with_shared_runs(parts)
    rankings = [_rank(part, options) for part in parts]
    # A best row is picked from the results, so any pair could have been the one reported.
    sizes = [len(each.groups) for each in rankings]
    count = sum(size - 1 if baseline else math.comb(size, 2) for size in sizes)
    judge = Judge(max(1, count), options.min_effect, may_pair_seeds=baseline is not None)
    return [
        _comparison(each, baseline.index_in(each.groups, each.by) if baseline else None, judge)
        for each in rankings
    ]


@dataclass(frozen=True)
class _Ranking:
    by: dict[str, Any]
    unit: str
    groups: list[SeedGroup]  # best first
    tuning_notes: list[str]
    tuned_keys: Sequence[str]


def _rank(part: Part, options: CompareOptions) -> _Ranking:
    require_same_text(part.runs)
    runs = on_equal_terms(part.runs)
    unit = _common_unit(runs)
    ranked = sorted(group_by_seed(runs), key=lambda group: seed_losses(group, unit).losses.mean())
    return _Ranking(part.by, unit, *keep_best(ranked, options.best_of), options.best_of)


def _comparison(ranking: _Ranking, baseline: int | None, judge: Judge) -> Comparison:
    groups, unit, reference = ranking.groups, ranking.unit, baseline or 0
    runs, firsts = [each for group in groups for each in group], [group[0] for group in groups]
    losses, sources = [seed_losses(group, unit) for group in groups], source_losses(groups, unit)
    shown = settings_to_show(firsts, always=ranking.tuned_keys)
    rows = [_row(*e) for e in zip(groups, _names(firsts), shown, losses, sources, strict=True)]
    source_judge = judge.for_parts(len(sources[0]))
    differences = []
    for index in (index for index in range(len(groups)) if index != reference):
        pair = groups[index], groups[reference]
        by_source = {
            name: source_judge.difference(pair, own, sources[reference][name])
            for name, own in sources[index].items()
        }
        differences.append(
            {"a": rows[index]["name"], "b": rows[reference]["name"]}
            | judge.difference(pair, losses[index], losses[reference])
            | {"sources": by_source}
        )
    warnings, unchecked = comparison_notes.leakage(groups)
    notes = [
        *warnings,
        *comparison_notes.running_jobs(rows),
        *comparison_notes.failed_seeds(groups),
        *comparison_notes.untrained_continuations(groups),
        *comparison_notes.opposed_sources(differences),
        *ranking.tuning_notes,
        *comparison_notes.protocols(runs, tokens_differ=unit == BITS_PER_BYTE),
        *comparison_notes.automatic_choices(groups),
        *cost_notes(groups, rows, reference),
        *pretraining_notes(groups, rows),
        *comparison_notes.seeds_and_intervals(groups, losses, judge.comparisons),
        *comparison_notes.unclear_differences(differences),
        *unchecked,
    ]
    # One folder may know by name the split that another was given with --text.
    named = next((each for each in runs if each.split != "text"), runs[0])
    result: dict[str, Any] = {"unit": unit, "split": named.split, "data": named.run.meta()["data"]}
    result["baseline"] = None if baseline is None else rows[baseline]["name"]
    result |= {"runs": rows, "differences": differences, "notes": notes}
    return Comparison(groups, warnings, result, ranking.by, baseline, judge)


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
    fix = "Use one tokenizer, or tokenizers that can represent any text (char, bpe)."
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


def _names(firsts: Sequence[ScoredRun]) -> list[str]:
    """Name each row after its arm if it has one, and after its first folder otherwise."""
    arms = [each.arm for each in firsts]
    return [
        f"{each.arm} ({each.name})" if each.arm and arms.count(each.arm) > 1 else each.label
        for each in firsts
    ]


def _row(
    group: SeedGroup,
    name: str,
    settings: dict[str, Any],
    losses: SeedLosses,
    sources: dict[str, SeedLosses],
) -> dict[str, Any]:
    first, progress = group[0].scores, group[0].progress
    nats = float(np.mean([each.scores.nats for each in group]))
    return {
        "name": name,
        "members": [each.name for each in group],
        "seeds": [each.seed for each in group if each.seed is not None],
        "settings": settings,
        **_mean_and_spread(losses),
        "loss": nats / len(first.log_probs),
        "perplexity": exp(nats / len(first.log_probs)),
        "bits_per_byte": nats / len(first.text) / math.log(2) if first.lossless else None,
        **cost_columns(group),
        "arm": group[0].arm,
        "running": progress and progress._asdict(),
        "sources": {source: _mean_and_spread(each) for source, each in sources.items()},
    }


def _mean_and_spread(losses: SeedLosses) -> dict[str, float | None]:
    value = float(losses.losses.mean())
    has_spread = len(losses.losses) > 1 and math.isfinite(value)
    return {"value": value, "spread": float(losses.losses.std(ddof=1)) if has_spread else None}
