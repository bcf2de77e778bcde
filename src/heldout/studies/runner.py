"""Makes the runs of a study: the tuning trials, and then fresh seeds at each best value."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from heldout.runs.folder import Run
from heldout.runs.study_folder import FinalRun, StudyFolder
from heldout.studies import tuning
from heldout.studies.design import (
    DIVERGED,
    Cell,
    Launcher,
    Setup,
    Study,
    StudyJob,
    key_of,
    merged,
)
from heldout.studies.tuning import LEAST_TRIALS, MOST_TRIALS
from heldout.support.errors import HeldoutError, log
from heldout.training import train

_OWN_VALUE_FOLDER = "default"  # it holds the runs in which the tuned setting has the arm's value


@dataclass
class CellRuns:
    """The runs of one arm under one condition."""

    cell: Cell
    setup: Setup
    tuned_key: str | None
    trials: dict[int, StudyJob] = field(default_factory=dict)  # by their point on the grid
    finals: list[StudyJob] = field(default_factory=list)

    @property
    def losses(self) -> tuning.Losses:
        return {point: job.loss for point, job in self.trials.items()}

    @property
    def best_point(self) -> int:
        return tuning.best_point(self.losses) if self.trials else 0

    @property
    def final_point(self) -> float:
        """The point of the final runs. A whole number, such as a width, keeps a tried value."""
        if not self.trials or isinstance(self._own_value, int):
            return self.best_point
        return tuning.optimum(self.losses)

    @property
    def first_run(self) -> Run | None:
        """The run whose automatic choices all others repeat."""
        runs = Run.all_in(self.cell.folder / _OWN_VALUE_FOLDER)
        return next((run for run in runs if run.finished or run.record.failure), None)

    @cached_property
    def _own_value(self) -> float:
        """The tuned setting's value in the first run, which may have been chosen for it."""
        assert self.tuned_key
        assert self.first_run
        return tuning.starting_value(self.first_run.config(), self.tuned_key)

    def value_at(self, point: float) -> float:
        return tuning.value_at(point, self._own_value)

    def job(self, point: float, seed_offset: int) -> StudyJob:
        """Describe a run. Trials have the arm's own seed, and final runs the seeds after it."""
        seed, is_trial = self.setup.settings["seed"] + seed_offset, seed_offset == 0
        name, folder, added = self.cell.name, _OWN_VALUE_FOLDER, [f"seed={seed}"]
        if point and self.value_at(point) != self._own_value:
            override = f"{self.tuned_key}={self.value_at(point)}"
            name, folder = f"{name}, {override}", override.replace("=", "-")
            added.append(f"++{override}")
        if self.first_run:
            added.append(f"choices_from={self.first_run.folder}")
        if is_trial and "sample_tokens" not in map(key_of, self.cell.overrides):
            added.append("sample_tokens=0")
        return StudyJob(
            name=f"{name}, {'tuning' if is_trial else f'seed {seed}'}",
            overrides=merged(self.cell.overrides, added),
            run=Run(self.cell.folder / folder / f"seed-{seed}"),
            inputs=self.setup.inputs,
            tries_new_value=is_trial and point != 0,
        )


def make_runs(
    study: Study,
    cells: Sequence[Cell],
    setups: Sequence[Setup],
    folder: StudyFolder,
    launcher: Launcher,
) -> list[CellRuns]:
    """Train whatever the folder still lacks, and return the runs of each arm and condition."""
    folder.write_final_runs([])
    folder.write_study(study.to_yaml())
    folder.write_places(launcher.places())
    for cell, setup in zip(cells, setups, strict=True):
        if not cell.runs:
            cell.write_setup(setup)
    return _Runner(study, cells, setups, folder, launcher).run()


def finished_runs(study: Study, cells: Sequence[Cell], folder: StudyFolder) -> list[CellRuns]:
    """Return the runs of a stored study if none is left to train, and otherwise [].

    This reads nothing but the folder, so the text and the code may be gone or have changed.
    """
    saved = Study.read(folder.study_file) if folder.exists else None
    setups = [
        setup
        for cell in cells
        if (setup := cell.read_setup()) and setup.overrides in (None, cell.overrides)
    ]
    is_same = saved and replace(saved, test=study.test, min_effect=study.min_effect) == study
    if not is_same or len(setups) < len(cells) or not (finals := folder.final_runs()):
        return []
    with suppress(_Unfinished):
        found = _Runner(study, cells, setups, folder, launcher=None).run()
        if [job.run.folder for e in found for job in e.finals] == [e.run.folder for e in finals]:
            return found
    return []


class _Unfinished(Exception):
    """A runner without a launcher has come to a job that is not done."""


class _Runner:
    """Launches jobs in waves. The jobs of a wave are independent, so a cluster runs them at once.

    Every decision follows from the saved losses, so a study that is started again takes the same
    path, and passes over the runs that are done.
    """

    def __init__(
        self,
        study: Study,
        cells: Sequence[Cell],
        setups: Sequence[Setup],
        folder: StudyFolder,
        launcher: Launcher | None,
    ) -> None:
        self._study, self._folder, self._launcher = study, folder, launcher
        self._cells = list(map(CellRuns, cells, setups, map(study.key_to_tune, setups)))
        self._tuned = [each for each in self._cells if each.tuned_key]
        finals = sum(map(self._seeds_of, self._cells))
        least, most = (finals + n * len(self._tuned) for n in (LEAST_TRIALS, MOST_TRIALS))
        self._progress = _Progress(least)
        if launcher:
            runs = f"at least {least} runs, and at most {most}" if least < most else f"{most} runs"
            log.info("This study makes %s.", runs)

    def run(self) -> list[CellRuns]:
        # The first run of each cell makes its automatic choices, so the others have to wait for it.
        self._try((each, 0) for each in self._tuned)
        while trials := self._wider_trials():
            self._try(trials)
        self._try((each, p) for each in self._tuned for p in tuning.finer_points(each.losses))

        self._add_finals([each for each in self._cells if not each.tuned_key], seeds=[1])
        self._add_finals(self._cells, seeds=range(1, self._study.seeds + 1))
        return self._cells

    def _seeds_of(self, cell: CellRuns) -> int:
        return 1 if cell.setup.is_ngram else self._study.seeds

    def _wider_trials(self) -> list[tuple[CellRuns, int]]:
        """Return the next trials. The arms of one condition widen their grid together."""
        trials = []
        for condition in dict.fromkeys(each.cell.condition.name for each in self._tuned):
            arms = [each for each in self._tuned if each.cell.condition.name == condition]
            points = tuning.wider_points([each.losses for each in arms])
            trials += [(each, point) for point in points for each in arms]
            if points and len(arms[0].trials) > 1:
                self._progress.planned += len(points) * len(arms)
        return trials

    def _try(self, trials: Iterable[tuple[CellRuns, int]]) -> None:
        jobs: dict[str, StudyJob] = {}
        for each, point in trials:
            job = each.trials[point] = each.job(point, seed_offset=0)
            # Two points can round to one value, and a value such as a dropout of 3 cannot be tried.
            if str(job.run.folder) in jobs or (point and not self._is_valid(job)):
                self._progress.planned -= 1
            else:
                jobs[str(job.run.folder)] = job
        self._launch([*jobs.values()])

    def _is_valid(self, job: StudyJob) -> bool:
        if self._study.tune == "lr_scale" or job.is_done:
            return True
        if not self._launcher:  # a finished study has made every trial that it could
            return False
        try:
            composed = self._launcher.job(job.overrides)
            if self._launcher.is_local:
                train.check(composed)
        except HeldoutError as error:
            log.info("%s: left out. %s", job.name, error)
            return False
        return True

    def _add_finals(self, cells: Sequence[CellRuns], seeds: Iterable[int]) -> None:
        jobs = []
        for seed in seeds:  # arms take turns, so that a busy hour slows them all alike
            for each in cells:
                if not len(each.finals) < seed <= self._seeds_of(each):
                    continue
                if each.trials and math.isinf(each.losses[each.best_point]):
                    self._progress.planned -= 1
                    continue
                each.finals.append(each.job(each.final_point, seed))
                jobs.append(each.finals[-1])
        if jobs and self._launcher:
            self._folder.write_final_runs(
                FinalRun(job.run, each.cell.arm.name, dict(each.cell.condition.values))
                for each in self._cells
                for job in each.finals
            )
        self._launch(jobs)

    def _launch(self, jobs: Sequence[StudyJob]) -> None:
        self._progress.done += sum(job.is_done for job in jobs)
        if pending := [job for job in jobs if not job.is_done]:
            if not self._launcher:
                raise _Unfinished
            self._launcher.launch(pending, self._progress.report)


class _Progress:
    """Reports each finished job on standard error, with the time that is left."""

    def __init__(self, planned: int) -> None:
        self.planned = planned  # it grows when the grid is widened
        self.done = self._made = 0  # the runs that an earlier command left are done, and not made
        self._started = time.monotonic()

    def report(self, job: StudyJob) -> None:
        self.done, self._made = self.done + 1, self._made + 1
        outcome = f"loss {job.loss:.4f}"
        if job.failure:
            outcome = DIVERGED if job.failure == DIVERGED else f"failed with {job.failure}"
        seconds = (time.monotonic() - self._started) / self._made * (self.planned - self.done)
        left = f" (about {_duration(seconds)} left)" if self.done < self.planned else ""
        log.info("[%d/%d] %s: %s%s", self.done, self.planned, job.name, outcome, left)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{round(seconds / 60)} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"
