"""Evaluates all final runs of a study or a sweep together, as one planned evaluation."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from heldout.analysis.evaluation import EvalRequest, evaluate
from heldout.data.files.options import ReadOptions
from heldout.runs.evaluation_log import JointEvaluation
from heldout.runs.folder import Run
from heldout.runs.study_folder import StudyFolder
from heldout.support.errors import log, require


def runs_in(path: str) -> list[Run] | None:
    """Return the finished final runs of a study or a sweep, or None if `path` is neither."""
    folder = Path(path).expanduser()
    if (study := StudyFolder(folder)).exists:
        study.require_final_runs()
        runs = [each.run for each in study.final_runs() if not each.has_diverged]
    elif Run(folder).exists or not (runs := Run.all_in(folder)):
        return None
    for run in runs:
        if not run.finished:
            log.warning("Leaving out %s, which is unfinished.", run.folder)
    finished = [run for run in runs if run.finished and not run.is_evaluation]
    require(finished, f"There is no finished run in {path}.")
    return finished


def evaluate_together(
    request: EvalRequest, runs: Sequence[Run], command: str
) -> Iterator[tuple[Run, dict[str, Any]]]:
    """Yield each run with its metrics. With `--out`, each run gets a folder below that one."""
    folder = Path(request.model).expanduser()
    joint = JointEvaluation.of(folder, runs)
    for run in runs:
        name = "-".join(run.folder.relative_to(folder).parts)
        out = request.out and str(Path(request.out, name))
        own = dataclasses.replace(request, model=str(run.folder), out=out)
        yield run, evaluate(own, command, joint)


def score_test_split(study: StudyFolder) -> None:
    """Save the test scores of a study's final runs, unless they all have them already."""
    runs = runs_in(str(study.path)) if study.comparable_runs() else None
    if not runs or all(run.has_scores("test") for run in runs):
        return
    request = EvalRequest(
        model=str(study.path),
        split="test",
        data=None,
        text=None,
        read_options=ReadOptions(),
        window=None,
        stride=None,
        batch_size=None,
        protocol="heldout",
        device="auto",
        trust_code=True,  # the study has just trained with this code
        out=None,
    )
    for done, (run, _) in enumerate(evaluate_together(request, runs, command=""), 1):
        log.info("[%d/%d] Scored %s on the test split.", done, len(runs), run.folder)
