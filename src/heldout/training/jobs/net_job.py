"""Trains one net, after choosing what the user left open: by the text, and by `budget.minutes`."""

from contextlib import AbstractContextManager

from heldout.data.corpus import Corpus
from heldout.models.neural import NeuralModel
from heldout.runs.folder import Run
from heldout.scoring.model import LogProbs
from heldout.training.budget import automatic
from heldout.training.budget.planner import Planner
from heldout.training.config.saved import resumed_run
from heldout.training.config.settings import Settings
from heldout.training.jobs.neural import NeuralJob

_CLOSING_SECONDS = 1.5  # to start Python, to write the run and to leave


class NetJob:
    def __init__(self, settings: Settings) -> None:
        self.settings, self._job = settings, NeuralJob(settings)
        self.ranks = self._job.ranks

    def prepare(self, corpus: Corpus) -> None:
        settings, self._corpus = self.settings, corpus
        is_new = not (resumed_run(settings.out, settings.resume) or settings.budget.minutes)
        if is_new and (choices := automatic.for_short_text(settings, automatic.Text.of(corpus))):
            automatic.announce("this short text", choices)
            self.settings = settings.with_choices(choices)
            self._job = NeuralJob(self.settings)
        self._job.prepare(corpus)

    def together(self) -> AbstractContextManager[None]:
        return self._job.meeting.held(early=self.settings.budget.follows_clock)

    def fit(self, run: Run | None) -> tuple[NeuralModel, LogProbs | None]:
        settings, checked = self.settings, self._job
        if not settings.budget.follows_clock:
            return checked.fit(run)
        planner = Planner(self._corpus, checked, run)
        if not settings.budget.ends:
            choices = planner.plan(settings, planner.seconds_left() - _CLOSING_SECONDS)
            automatic.announce(f"{settings.budget.minutes:g} minutes", choices)
            settings = settings.with_choices(choices)
        if run:
            settings = settings.with_choices({"out": str(run.folder)})
            run.write_config(settings.to_config())
        result = planner.paced_job(settings, _CLOSING_SECONDS).fit(run)
        checked.meeting.part()
        planner.clock.save()
        return result
