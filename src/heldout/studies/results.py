"""Compares the final runs of a study, and writes its tables and its report."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from heldout.analysis.comparison import notes, tables
from heldout.analysis.comparison.costs import cost_phrase
from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.ranking import Comparison, compare_all
from heldout.analysis.comparison.scored_runs import load_scored_runs
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.runs.study_folder import StudyFolder
from heldout.studies import tuning
from heldout.studies.design import Study
from heldout.studies.findings import finding
from heldout.studies.jobs import DIVERGED
from heldout.studies.runner import CellRuns
from heldout.support import files
from heldout.support.errors import require


@dataclass(frozen=True)
class StudyResult:
    comparisons: list[Comparison]  # one for each condition in which anything can be compared
    summary: dict[str, Any]  # what `study --json` prints


def conclude(study: Study, cells: Sequence[CellRuns], folder: StudyFolder) -> StudyResult:
    split, comparisons = "test" if study.test else "validation", []
    if folder.comparable_runs():
        comparisons = compare_all(load_scored_runs([str(folder.path)], split), CompareOptions())
    baselines = {each.cell.condition.name: each for each in cells if not each.cell.arm.overrides}
    by_change = [
        [
            _result(each, baselines[each.cell.condition.name], comparisons)
            for each in cells
            if each.cell.arm == arm
        ]
        for arm in study.arms()[1:]
    ]
    summary = {
        "results": [result for results in by_change for result in results],
        "findings": [finding(results, study.min_effect) for results in by_change],
        "notes": [note for each in cells for note in _tuning_notes(each)],
        "trials": [_trials(each) for each in cells if each.trials],
        "split": split,
        "folder": str(folder.path),
    }
    _write(folder, comparisons, summary)
    return StudyResult(comparisons, summary)


def _result(own: CellRuns, baseline: CellRuns, comparisons: Sequence[Comparison]) -> dict[str, Any]:
    arms = {"baseline": baseline, "change": own}
    diverged = {role: _diverged_in(each) for role, each in arms.items()}
    result = {
        "change": own.cell.arm.change,
        "name": own.cell.arm.name,
        "condition": dict(own.cell.condition.values),
        "tuned": {role: _tuned(each) for role, each in arms.items()},
        "diverged": diverged,
    }
    if any(diverged.values()):
        # Leaving out the seeds that diverged would flatter an arm, so there is no difference.
        always = not any(job.run.finished for job in own.finals) and not diverged["baseline"]
        verdict = "worse" + " (one seed)" * (len(own.finals) == 1) if always else DIVERGED
        return result | {
            "difference": None,
            "ci95": None,
            "verdict": verdict,
            "unit": None,
            "cost": "",
            "notes": [],
            "caveats": [],
        }
    comparison, index = _row_of(own, comparisons)
    rows, difference = comparison.result["runs"], comparison.differences[index]
    assert difference is not None
    result |= {key: value for key, value in difference.items() if key not in ("a", "b")}
    cost = cost_phrase(rows[index], rows[comparison.reference])
    result["caveats"] = _caveats([comparison.groups[i] for i in (index, comparison.reference)])
    return result | {"cost": cost} | {key: comparison.result[key] for key in ("unit", "notes")}


def _caveats(groups: Sequence[SeedGroup]) -> list[str]:
    """Return the warnings that must stand beside the verdict, and not only below its table."""
    caveats = []
    if len({group[0].scores.protocol.window for group in groups} - {None}) > 1:
        caveats.append("The arms are scored with different windows, which alone changes a loss.")
    if notes.leakage(groups)[0]:
        caveats.append("Some of the scored text is in the training text, which rewards memorising.")
    return caveats


def _row_of(cell: CellRuns, comparisons: Sequence[Comparison]) -> tuple[Comparison, int]:
    folders = {job.run.folder for job in cell.finals}
    found = [
        (comparison, index)
        for comparison in comparisons
        for index, group in enumerate(comparison.groups)
        if any(each.run.folder in folders for each in group)
    ]
    require(
        len(found) == 1,
        f"The seeds of {cell.cell.name} are not repeats of one experiment, so they cannot be "
        f"pooled. `heldout compare {cell.finals[0].run.folder.parent}` shows how they differ.",
    )
    return found[0]


def _tuned(cell: CellRuns) -> dict[str, float]:
    return {cell.tuned_key: cell.value_at(cell.final_point)} if cell.tuned_key else {}


def _diverged_in(cell: CellRuns) -> str | None:
    if not cell.finals:
        return "every tuning trial"
    count = sum(not job.run.finished for job in cell.finals)
    seeds = len(cell.finals)
    return f"{count} of {seeds} seed{'s' * (seeds > 1)}" if count else None


def _trials(cell: CellRuns) -> dict[str, Any]:
    jobs = {cell.value_at(point): job for point, job in sorted(cell.trials.items())}
    return {
        "name": cell.cell.arm.name,
        "condition": dict(cell.cell.condition.values),
        "key": cell.tuned_key,
        "best": cell.value_at(cell.best_point),
        "chosen": cell.value_at(cell.final_point),
        "losses": [
            {"value": value, "loss": job.loss if job.run.finished else None}
            for value, job in jobs.items()
            if job.is_done
        ],
    }


def _tuning_notes(cell: CellRuns) -> Iterator[str]:
    name, key = cell.cell.name, cell.tuned_key
    finite = [loss for loss in cell.losses.values() if math.isfinite(loss)]
    if len(finite) > 1 and len(set(finite)) == 1:
        yield (
            f"{key} has no effect on {name}, so that arm was not really tuned. Give --tune "
            "another key."
        )
    elif finite and abs(cell.best_point) == tuning.LIMIT:
        yield (
            f"The best {key} of {name}, {cell.value_at(cell.best_point):g}, lies at the limit of "
            "the search, so that arm may be badly tuned. Run the study again with a starting "
            "value nearer to that one."
        )
    elif finite and isinstance(best := cell.value_at(cell.best_point), int) and best == 1:
        yield (
            f"The best {key} of {name} is 1, and no lower value was tried, because it started as "
            "a whole number. If it can be a fraction, start it at a value such as 1.0."
        )
    for job in cell.trials.values():
        if job.failure not in (None, DIVERGED):
            yield f"{job.name} failed with {job.failure}, so the tuning ruled out that value."


def _write(folder: StudyFolder, comparisons: Sequence[Comparison], summary: dict[str, Any]) -> None:
    from heldout.analysis.report.page import write_report

    folder.write_results(summary)
    if not comparisons:
        return
    files.write(folder.path / "table.md", tables.markdown(comparisons))
    files.write(folder.path / "table.csv", tables.csv_text(comparisons))
    files.write(folder.path / "table.tex", tables.latex(comparisons))
    runs = load_scored_runs([str(folder.path)], summary["split"])
    path = folder.path / "report.html"
    write_report(runs, path, findings=summary["findings"], warnings=summary["notes"])
