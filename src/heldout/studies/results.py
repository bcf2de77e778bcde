"""Compares the final runs of a study, says what each change did, and writes the study's files."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from heldout.analysis.comparison import notes, paper, tables
from heldout.analysis.comparison.compare import Comparison, Row, compare_runs
from heldout.analysis.comparison.grouping import grouped
from heldout.analysis.comparison.scored_runs import Job, load_scored_runs
from heldout.analysis.evaluation import EvalRequest, evaluate_together, runs_in, share_window
from heldout.analysis.formatting import settings_text
from heldout.options import CompareOptions, EvalOptions, ModelOptions, Split
from heldout.runs.evaluation_log import JointEvaluation
from heldout.runs.study_folder import StudyFolder
from heldout.studies import tuning
from heldout.studies.design import DIVERGED, Study, key_of
from heldout.studies.ladder import scaling
from heldout.studies.runner import CellRuns, Search
from heldout.support import files
from heldout.support.errors import log, require
from heldout.support.terminal import heldout_command

Result = dict[str, Any]  # one entry of "results" in `study --json`


@dataclass(frozen=True)
class StudyResult:
    comparisons: list[Comparison]  # one for each condition in which anything can be compared
    summary: dict[str, Any]  # what `study --json` prints


def _compared(folder: StudyFolder, split: Split) -> list[Comparison]:
    runs = load_scored_runs([folder.path], split) if folder.comparable_runs() else []
    return compare_runs(runs, CompareOptions()) if runs else []


def score_final_runs(folder: StudyFolder, split: Split) -> None:
    """Save the scores that the verdicts still lack. The caller limits which code is trusted."""
    joint = None  # on the test split, all of this counts as one evaluation
    if split == "test" and folder.comparable_runs() and (runs := runs_in(str(folder.path))):
        joint = JointEvaluation.of(folder.path, runs)
        if not all(run.has_scores(split) for run in runs):
            log.info("Scoring %d runs on the test split.", len(runs))
            options, loading = EvalOptions(split=split), ModelOptions(trust_code=True)
            evaluate_together(EvalRequest(str(folder.path), options, loading), runs)
    for comparison in _compared(folder, split):
        share_window(comparison.runs, trust_code=True, joint=joint)


def conclude(study: Study, cells: Sequence[CellRuns], folder: StudyFolder) -> StudyResult:
    from heldout.analysis.report import charts, drawing
    from heldout.analysis.report.page import write_report

    split: Split = "test" if study.test else "validation"
    comparisons = _compared(folder, split)
    baselines, *changes = grouped(cells, lambda each: each.cell.arm).values()
    judge = partial(_result, comparisons=comparisons)
    by_change = [list(map(judge, change, baselines)) for change in changes]
    findings = [finding(results, study.min_effect) for results in by_change]
    findings = findings or [_baseline_finding(each, split) for each in baselines]
    fits = scaling(comparisons, [key_of(each) for each in study.ladder]) if study.ladder else []
    findings += [each["sentence"] for each in fits]
    typed = {each.cell.arm.name: each.cell.arm.change for each in cells}
    searches = [(each, search) for each in cells for search in each.searches]
    summary = {
        "results": [result for results in by_change for result in results],
        "scaling": [{"change": typed.get(each["name"])} | each for each in fits],
        "findings": findings,
        "notes": list(dict.fromkeys(note for pair in searches for note in _tuning_notes(*pair))),
        "trials": [_trials(*pair) for pair in searches],
        "split": split,
        "folder": str(folder.path),
    }
    folder.write_results(summary)
    if comparisons:
        kinds = {"md": tables.markdown, "csv": tables.csv_text, "tex": paper.latex}
        written = {f"table.{kind}": table(comparisons) for kind, table in kinds.items()}
        figures = drawing.rendered(charts.overview(comparisons), drawing.Palette(), ["pdf"])
        for name, content in (written | figures).items():
            folder.write_result_file(name, partial(files.write, content=content))
        folder.write_result_file("report.html", partial(write_report, [folder.path], split=split))
    return StudyResult(comparisons, summary)


def _result(own: CellRuns, baseline: CellRuns, comparisons: Sequence[Comparison]) -> Result:
    arms = {"baseline": baseline, "change": own}
    diverged = {role: _diverged_in(each) for role, each in arms.items()}
    result: Result = {
        "change": own.cell.arm.change,
        "name": own.cell.arm.name,
        "baseline": _architecture(baseline),
        "condition": dict(own.cell.condition.values),
        "tuned": {role: each.chosen for role, each in arms.items()},
        "diverged": diverged,
    }
    if any(diverged.values()):
        # Leaving out the seeds that diverged would flatter an arm, so there is no difference.
        always = not any(job.run.finished for job in own.finals) and not diverged["baseline"]
        worse = "worse (one seed)" if len(own.finals) == 1 else "worse"
        result |= {"difference": None, "ci95": None, "verdict": worse if always else DIVERGED}
        return result | {"unit": None, "cost": "", "notes": [], "caveats": []}
    comparison, row = _row_of(own, comparisons)
    assert row.difference is not None
    return {
        **result,
        **tables.difference_json(row.difference),
        "caveats": [row.difference.obstacle] if row.difference.obstacle else [],
        "cost": notes.cost_phrase(row, comparison.reference),
        "unit": comparison.unit,
        "notes": notes.all_notes(comparison),
    }


def _row_of(cell: CellRuns, comparisons: Sequence[Comparison]) -> tuple[Comparison, Row]:
    folders = {job.run.folder for job in cell.finals}
    rows = ((comparison, row) for comparison in comparisons for row in comparison.rows)
    found = [pair for pair in rows if pair[1].first.run.folder in folders]
    require(
        len(found) == 1,
        f"The seeds of {cell.cell.name} are not repeats of one experiment, so they cannot be "
        f"pooled. `{heldout_command('compare', cell.finals[0].run.folder.parent)}` shows how they "
        "differ.",
    )
    return found[0]


def _architecture(cell: CellRuns) -> str:
    """Name the model. A reader would take "transformer" alone for a standard one."""
    name: str = Job.of(cell.first_run).settings["model"] if cell.first_run else ""
    return "heldout transformer" if name == "transformer" else name


def _diverged_in(cell: CellRuns) -> str | None:
    if not cell.finals:
        return "every tuning trial"
    count = sum(not job.run.finished for job in cell.finals)
    seeds = len(cell.finals)
    return f"{count} of {seeds} seed{'s' * (seeds > 1)}" if count else None


def _trials(cell: CellRuns, search: Search) -> dict[str, Any]:
    tried = {p: cell.in_effect(search.key, search.value_at(p), search.held) for p in search.trials}
    jobs = {tried[point]: job for point, job in sorted(search.trials.items())}
    return {
        "name": cell.cell.arm.name,
        "condition": dict(cell.cell.condition.values),
        "key": search.key,
        "best": tried[tuning.best_point(search.losses)],
        "chosen": cell.in_effect(search.key, search.chosen, cell.chosen),
        "losses": [
            {"value": value, "loss": job.loss if job.run.finished else None}
            for value, job in jobs.items()
            if job.is_done
        ],
    }


def _tuning_notes(cell: CellRuns, search: Search) -> Iterator[str]:
    name, key, best = cell.cell.name, search.key, tuning.best_point(search.losses)
    finite = [loss for loss in search.losses.values() if math.isfinite(loss)]
    if len(finite) > 1 and len(set(finite)) == 1:
        yield (
            f"{key} has no effect on {name}, so that arm was not really tuned. Give --tune "
            "another key."
        )
    elif finite and abs(best) == tuning.REACH * cell.stride:
        yield (
            f"The best {key} of {name} lay at the limit of the search, so that arm may be badly "
            f"tuned at {cell.in_effect(key, search.chosen, cell.chosen):g}. Run the study again "
            "with a starting value nearer to that one."
        )
    for job in search.trials.values():
        if job.failure not in (None, DIVERGED):
            yield f"{job.name} failed with {job.failure}, so the tuning ruled out that value."


def _baseline_finding(cell: CellRuns, split: Split) -> str:
    """Say what tuning found for a baseline that is compared with nothing."""
    place = f" at {name}" if (name := cell.cell.condition.name) else ""
    subject = f"The {_architecture(cell)} baseline{place}"
    if where := _diverged_in(cell):
        return f"{subject} {DIVERGED} in {where}."
    loss = fmean(job.run.summary()[split]["loss"] for job in cell.finals)
    seeds = f"{len(cell.finals)} fresh seed{'s' * (len(cell.finals) > 1)}"
    outcome = f"has a {split} loss of {loss:.4f} nats on {seeds}"
    if not cell.searches:
        return f"{subject} {outcome}."
    start, best = cell.searches[0].losses[0], min(cell.searches[-1].losses.values())
    trials = f"In the trials, tuning took the loss from {start:.4f} to {best:.4f}."
    return f"{subject} does best with {settings_text(cell.chosen)}, where it {outcome}. {trials}"


def finding(results: Sequence[Result], min_effect: float | None) -> str:
    """Describe one change, given its result under each condition."""
    # A loss that the change lowers and one that it raises are never averaged.
    groups = grouped(
        results,
        lambda e: (e["verdict"], e["unit"], e["ci95"] == [0, 0], *e["diverged"].values()),
    )
    clauses = []
    for same in groups.values():
        costs = {each["cost"] for each in same}
        cost = costs.pop() if len(costs) == 1 else "at unequal cost"
        clauses.append(f"{_effect(same, min_effect)} {cost}".rstrip() + _place(same, results))
    caveats = dict.fromkeys(caveat for each in results for caveat in each["caveats"])
    nets = dict.fromkeys(each["baseline"] for each in results)
    against = f"Against the {' and '.join(nets)} baseline{'s' * (len(nets) > 1)}"
    return " ".join([f"{against}, {results[0]['name']} {'; it '.join(clauses)}.", *caveats])


def _effect(results: Sequence[Result], min_effect: float | None) -> str:
    first = results[0]
    if where := first["diverged"]["baseline"]:
        return f"cannot be judged, because the baseline {DIVERGED} in {where}"
    if where := first["diverged"]["change"]:
        return f"{DIVERGED} in {where}"
    verdict, unit = first["verdict"], first["unit"].removesuffix(" per token")
    if first["ci95"] is None:
        return f"cannot be judged ({verdict})"
    if first["ci95"] == [0, 0]:
        return "has no effect, and gives the baseline's loss up to rounding"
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


def _place(some: Sequence[Result], results: Sequence[Result]) -> str:
    """Say under which of the study's conditions a clause holds."""
    if not results[0]["condition"]:
        return ""
    if len(some) == len(results) > 1:
        return f", at every {' and '.join(results[0]['condition'])}"
    return f", at {' and '.join(settings_text(each['condition']) for each in some)}"
