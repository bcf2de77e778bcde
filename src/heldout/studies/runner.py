"""Makes the runs of a study: the tuning trials, and then fresh seeds at each best value."""

import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from heldout.analysis.comparison.grouping import grouped
from heldout.config import Values
from heldout.runs.folder import Run
from heldout.runs.study_folder import FinalRun, StudyFolder
from heldout.studies import tuning
from heldout.studies.design import DIVERGED, Cell, Launcher, Setup, Study, StudyJob, key_of, merged
from heldout.studies.tuning import LEAST_TRIALS, MOST_TRIALS, NARROW, WIDE
from heldout.support.errors import HeldoutError, log
from heldout.support.schema import flatten
from heldout.training.jobs import train

_OWN_VALUE_FOLDER = "default"  # it holds the runs in which the tuned settings have the arm's values


@dataclass
class Search:
    """The trials of one setting, for one arm under one condition."""

    key: str
    start: float
    held: Values  # what tuning had chosen before, which holds for the other settings
    trials: dict[int, StudyJob]  # by their point on the grid

    @property
    def losses(self) -> tuning.Losses:
        return {point: job.loss for point, job in self.trials.items()}

    @property
    def chosen(self) -> float:
        """The value to go on with. A whole number, such as a width, keeps a tried value."""
        choose = tuning.best_point if isinstance(self.start, int) else tuning.optimum
        return self.value_at(choose(self.losses))

    def value_at(self, point: float) -> float:
        return tuning.value_at(point, self.start)


@dataclass
class CellRuns:
    """The runs of one arm under one condition."""

    cell: Cell
    setup: Setup
    inherited: Values = field(default_factory=dict)  # what tuning chose at the size before
    searches: list[Search] = field(default_factory=list)
    finals: list[StudyJob] = field(default_factory=list)

    @property
    def stride(self) -> int:
        return NARROW if self.cell.condition.rung else WIDE

    @property
    def chosen(self) -> Values:
        return self.inherited | {each.key: each.chosen for each in self.searches}

    @property
    def hopeless_trials(self) -> list[StudyJob]:
        """The last search's trials, if none of them gave a loss. The arm then has no final runs."""
        trials = [*self.searches[-1].trials.values()] if self.searches else []
        return trials if all(math.isinf(job.loss) for job in trials) else []

    @property
    def first_run(self) -> Run | None:
        """The run whose automatic choices all others repeat."""
        runs = Run.all_in(self._folder_for(self.inherited))
        return next((run for run in runs if run.finished or run.record.failure), None)

    @property
    def own_settings(self) -> Values:
        """Those of the first run, since heldout may have chosen a tuned setting's value for it."""
        return flatten(run.config()) if (run := self.first_run) else {}

    def in_effect(self, key: str, value: float, tuned: Values) -> float:
        """Return a setting's value beside the `tuned` ones. lr_scale multiplies a learning rate."""
        if "lr_scale" not in self.chosen or not re.fullmatch(r"optimizer\b.*[._]lr", key):
            return value
        return float(f"{value * (self.own_settings | tuned)['lr_scale']:.3g}")

    def begin_search(self, key: str) -> Search:
        key, start = tuning.starting_point(self.own_settings | self.chosen, key)
        self.searches.append(Search(key, start, self.chosen, {0: self.job(self.chosen)}))
        return self.searches[-1]

    def job(self, tuned: Values, seed_offset: int = 0) -> StudyJob:
        """Describe a run. Trials have the arm's own seed, and final runs the seeds after it."""
        seed, is_trial = self.setup.settings["seed"] + seed_offset, seed_offset == 0
        own = self.own_settings if tuned else {}
        tuned = {k: v for k, v in tuned.items() if k in self.inherited or v != own[k]}
        values = [f"{key}={value}" for key, value in tuned.items()]
        added = [f"seed={seed}", *(f"++{each}" for each in values)]
        if first_run := self.first_run:
            added.append(f"choices_from={first_run.folder}")
        if is_trial and "sample_tokens" not in map(key_of, self.cell.overrides):
            added.append("sample_tokens=0")
        return StudyJob(
            name=", ".join([self.cell.name, *values, "tuning" if is_trial else f"seed {seed}"]),
            overrides=merged(self.cell.overrides, self.setup.grown, added),
            run=Run(self._folder_for(tuned) / f"seed-{seed}"),
            inputs=self.setup.inputs,
            tries_new_value=is_trial and tuned != self.inherited,
            work=self.setup.work,
        )

    def _folder_for(self, tuned: Values) -> Path:
        name = "+".join(f"{key}-{value}" for key, value in tuned.items())
        return self.cell.folder / (name or _OWN_VALUE_FOLDER)


class _Unfinished(Exception):
    """A runner without a launcher has come to a job that is not done."""


class Runner:
    """Launches jobs in waves. The jobs of a wave are independent, so a cluster runs them at once.

    Every decision follows from the saved losses, so a study that is started again takes the same
    path, and passes over the runs that are done.
    """

    def __init__(self, study: Study, cells: Sequence[Cell], folder: StudyFolder) -> None:
        self._study, self._cells, self._folder = study, cells, folder
        self._launcher: Launcher | None = None

    def finished_runs(self) -> list[CellRuns]:
        """Return the runs of a stored study if none is left to train, and otherwise [].

        This reads nothing but the folder, so the text and the code may be gone or have changed.
        """
        study, folder = self._study, self._folder
        saved = Study.read(folder.study_file) if folder.exists else None
        setups = [
            setup
            for cell in self._cells
            if (setup := cell.read_setup()) and setup.overrides in (None, cell.overrides)
        ]
        is_same = saved and replace(saved, test=study.test, min_effect=study.min_effect) == study
        if is_same and len(setups) == len(self._cells) and (finals := folder.final_runs()):
            with suppress(_Unfinished):
                own = [e.run.folder for c in self._run(setups) for e in c.finals if not e.failure]
                stored = [each.run.folder for each in finals if not each.has_diverged]
                return self._runs if own == stored else []
        return []

    def make_runs(self, setups: Sequence[Setup], launcher: Launcher) -> list[CellRuns]:
        """Train whatever the folder still lacks, and return the runs of each arm and condition."""
        self._launcher = launcher
        self._folder.write_final_runs([])
        self._folder.write_study(self._study.to_yaml())
        self._folder.write_places(launcher.places())
        for cell, setup in zip(self._cells, setups, strict=True):
            if not cell.runs:
                cell.write_setup(setup)
        return self._run(setups)

    def _run(self, setups: Sequence[Setup]) -> list[CellRuns]:
        self._runs, keys = list(map(CellRuns, self._cells, setups)), self._study.tuned_keys(setups)
        self._progress, self._seen, most = _Progress(), set[Path](), 0
        for each in self._runs:
            seeds, searches = self._seeds_of(each), sum(map(each.setup.can_tune, keys))
            self._progress.left[each.setup.work] += seeds + searches * LEAST_TRIALS[each.stride]
            searches += bool(keys and self._study.changes and "lr_scale" not in keys)
            most += seeds + searches * MOST_TRIALS[each.stride]
        if self._launcher:
            least = self._progress.left.total()
            runs = f"at least {least} runs, and at most {most}" if least < most else f"{most} runs"
            log.info("This study makes %s.", runs)

        before: list[CellRuns] = []  # the same arms and conditions, at the size before
        for cells in grouped(self._runs, lambda each: each.cell.condition.rung).values():
            for each, smaller in zip(cells, before, strict=False):
                each.inherited = smaller.chosen
            before = cells
            for key in keys:
                if tuned := [each for each in cells if each.setup.can_tune(key)]:
                    self._tune(tuned, key)
            # An arm that lacks a key has tuned lr_scale instead, and would win by that alone.
            nets = [each for each in cells if each.setup.can_tune("lr_scale")]
            if len({any(e.key == "lr_scale" for e in each.searches) for each in nets}) > 1:
                self._progress.left.update(
                    [e.setup.work for e in nets] * LEAST_TRIALS[nets[0].stride]
                )
                self._tune(nets, "lr_scale")
        # The first run of each cell makes its automatic choices, so the others have to wait for it.
        self._add_finals([each for each in self._runs if not each.searches], seeds=[1])
        self._add_finals(self._runs, seeds=range(1, self._study.seeds + 1))
        return self._runs

    def _seeds_of(self, cell: CellRuns) -> int:
        return 1 if cell.setup.is_ngram else self._study.seeds

    def _tune(self, cells: Sequence[CellRuns], key: str) -> None:
        """Search along one key, in cells of one size."""
        self._launch([each.job(each.chosen) for each in cells])
        stride = cells[0].stride
        if stride == WIDE:  # a key that was `auto` has its value only now
            tuning.require_tunable(key, [each.own_settings for each in self._runs])
        searches = [(each, each.begin_search(key)) for each in cells]
        conditions = grouped(searches, lambda pair: pair[0].cell.condition.name).values()
        while trials := [
            (each, search, point)
            for arms in conditions  # the arms of one condition widen their grid together
            for point in tuning.wider_points([search.losses for _, search in arms], stride)
            for each, search in arms
        ]:
            for each, _, point in trials:
                self._progress.left[each.setup.work] += abs(point) > stride  # beyond the least
            self._try(trials)
        if stride == WIDE:
            self._try([(each, s, p) for each, s in searches for p in tuning.finer_points(s.losses)])

    def _try(self, trials: Sequence[tuple[CellRuns, Search, int]]) -> None:
        jobs = []
        for each, search, point in trials:
            job = each.job(search.held | {search.key: search.value_at(point)})
            search.trials[point] = job
            if search.key == "lr_scale" or self._is_valid(job):
                jobs.append(job)
            else:
                self._progress.left[job.work] -= 1
        self._launch(jobs)

    def _is_valid(self, job: StudyJob) -> bool:
        """A value such as a dropout of 3 cannot be tried."""
        if job.is_done or not self._launcher:  # a finished study has made every trial that it could
            return job.is_done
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
                if each.hopeless_trials:
                    self._progress.left[each.setup.work] -= 1
                    continue
                each.finals.append(each.job(each.chosen, seed))
                jobs.append(each.finals[-1])
        if jobs and self._launcher:
            self._folder.write_final_runs(
                FinalRun(job.run, each.cell.arm.name, dict(each.cell.condition.values))
                for each in self._runs
                # Without a trial in their place, the tables would pass over an arm that diverged.
                for job in each.finals or [e for e in each.hopeless_trials if e.failure][:1]
            )
        self._launch(jobs)

    def _launch(self, jobs: Sequence[StudyJob]) -> None:
        new = {job.run.folder: job for job in jobs if job.run.folder not in self._seen}
        self._seen.update(new)  # two points can round to one value
        pending = [job for job in new.values() if not job.is_done]
        self._progress.done += len(new) - len(pending)
        self._progress.left -= Counter(job.work for job in jobs) - Counter(e.work for e in pending)
        if pending:
            if not self._launcher:
                raise _Unfinished
            self._launcher.launch(pending, self._progress.report)


class _Progress:
    """Reports each finished job on standard error, with the time that is left."""

    def __init__(self) -> None:
        self.left = Counter[float]()  # the number of jobs to come, by their work
        self.done, self._work_made = 0, 0.0  # an earlier command's runs are done, and not made
        self._started = time.monotonic()

    def report(self, job: StudyJob) -> None:
        self.left[job.work] -= 1
        self.done, self._work_made = self.done + 1, self._work_made + job.work
        outcome = f"loss {job.loss:.4f}"
        if job.failure:
            outcome = DIVERGED if job.failure == DIVERGED else f"failed with {job.failure}"
        seconds = (time.monotonic() - self._started) / self._work_made * sum(self.left.elements())
        left = f" (about {_duration(seconds)} left)" if seconds else ""
        log.info(
            "[%d/%d] %s: %s%s", self.done, self.done + self.left.total(), job.name, outcome, left
        )


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{round(seconds / 60)} min" if seconds < 2 * 3600 else f"{seconds / 3600:.1f} h"
