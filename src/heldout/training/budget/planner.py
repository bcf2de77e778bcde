"""Chooses a net's settings for the time that is left, from this machine's measured speed."""

import math
from dataclasses import dataclass, replace

import torch

from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_NET
from heldout.models.neural import NeuralModel, import_net
from heldout.nets.network import Network
from heldout.runs.folder import Run
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError
from heldout.training.budget import automatic, sizing, speed
from heldout.training.budget.automatic import Choices
from heldout.training.budget.clock import Clock
from heldout.training.budget.deadline import Allowance
from heldout.training.config.settings import Settings
from heldout.training.distributed import launch
from heldout.training.distributed.collectives import Ranks
from heldout.training.jobs.neural import NeuralJob
from heldout.training.optim.muon import parameter_groups
from heldout.training.trainer import choose_precision

_PARAMETERS_PER_TOKEN = 4  # of the training text, beyond which a larger net learns no more
_SCORING_COST = 0.3  # of reading a token, beside that of training on it
_VALIDATION_SHARE = 0.03  # of the time, for the validations before the last
_FEWEST_STEPS = 5
_MOST_EPOCHS_OF_FINE_TUNING = 3  # a pretrained model soon learns a text by heart
_SECONDS_PER_PARAMETER = 3e-7  # to write the last checkpoint and the run, and to draw a sample
_LENGTHS = ("budget.epochs", "budget.steps")


@dataclass(frozen=True)
class _Size:
    parameters: int  # of the matrices, which make up most of the work
    tokens_per_step: int
    passes: float  # over a text that is scored, since windows overlap


class Planner:
    """All ranks must make the same calls. They get the same answers."""

    def __init__(self, corpus: Corpus, checked: NeuralJob, run: Run | None) -> None:
        """`checked` is a job whose ranks have met."""
        settings, self._checked = checked.settings, checked
        self.corpus, self.text = corpus, automatic.Text.of(corpus)
        self.clock = Clock(60 * (settings.budget.minutes or 0), settings.invocation.started)
        if run:
            self.clock.keep_in(run)
        self._ranks, self._speeds = Ranks(checked.ranks), dict[str, float]()

    def seconds_left(self) -> float:
        own = round(1000 * self.clock.left()) if launch.global_rank() == 0 else -(1 << 60)
        return self._ranks.highest(own)[0] / 1000

    def plan(self, settings: Settings, seconds: float, rereads: int = 0) -> Choices:
        """`rereads` counts the passes over the validation text that follow the net's own run."""
        choices, size, affordable = self._largest(settings, seconds, rereads)
        per_epoch = max(1, self.text.tokens // size.tokens_per_step)
        limit = self._users_limit(settings, size)
        choices |= {key: None for key in _LENGTHS if key not in settings.invocation.kept}
        if limit is None:
            is_tuned = settings.model["_target_"] == PRETRAINED_NET
            epochs = _MOST_EPOCHS_OF_FINE_TUNING if is_tuned else automatic.MOST_EPOCHS
            limit = choices["budget.steps"] = epochs * per_epoch
        steps = min(affordable, limit)
        if "_target_" in settings.scheduler and steps < limit:  # it learns of the end only once
            choices["trainer.max_steps"] = steps
        choices |= automatic.regularised(settings, self.text, steps / per_epoch, per_epoch)
        if settings.trainer.val_check_interval is None:
            apart = self._validation_steps(settings, size) / _VALIDATION_SHARE
            choices["trainer.val_check_interval"] = max(_FEWEST_STEPS, round(apart))
        return choices | {"budget.ends": [[0, steps]]}

    def epochs_in(self, settings: Settings, seconds: float) -> float:
        """Of the net that would be chosen for that time."""
        _, size, steps = self._largest(settings, seconds, rereads=1)
        return steps * size.tokens_per_step / self.text.tokens

    def paced_job(self, settings: Settings, spare_seconds: float, rereads: int = 0) -> NeuralJob:
        """It ends with `spare_seconds` left on the clock."""
        job = NeuralJob(settings, self._checked.meeting)
        job.prepare(self.corpus)
        if job.pace and settings.budget.follows_clock:
            size = self._size(settings)
            job.pace.allowance = self._allowance(settings, size, spare_seconds, rereads)
        return job

    def _largest(
        self, settings: Settings, seconds: float, rereads: int
    ) -> tuple[Choices, _Size, int]:
        """The largest size that the time and the text can feed, and the steps that it can take."""
        best: tuple[Choices, _Size, int] | None = None
        for wanted, rung in automatic.rungs(settings, self.text):
            sized = settings.with_choices(rung)
            size = self._size(sized)
            if limit := self._users_limit(sized, size):
                wanted = limit * size.tokens_per_step
            too_large = size.parameters > _PARAMETERS_PER_TOKEN * self.text.tokens
            # A larger batch can make up for a larger net, but not twice over.
            if best and (too_large or 2 * best[2] * best[1].tokens_per_step < wanted):
                break
            pace = self._seconds_per_step(sized)
            steps = self._allowance(sized, size, 0, rereads).steps(seconds, pace)
            if best and steps * size.tokens_per_step < wanted:
                break
            best = dict(rung), size, max(_FEWEST_STEPS, steps)
        assert best is not None
        return best

    def _users_limit(self, settings: Settings, size: _Size) -> int | None:
        """In steps. Minutes take the place of the default's or an experiment's budget."""
        (epochs, steps), trainer = settings.limits(), settings.trainer
        if not (trainer.max_epochs or trainer.max_steps):
            epochs = epochs if "budget.epochs" in settings.invocation.kept else None
            steps = steps if "budget.steps" in settings.invocation.kept else None
        per_epoch = max(1, self.text.tokens // size.tokens_per_step)
        return min(filter(None, [steps, epochs and epochs * per_epoch]), default=None)

    def _allowance(
        self, settings: Settings, size: _Size, spare_seconds: float, rereads: int
    ) -> Allowance:
        tokens, interval = len(self.corpus.validation), settings.trainer.val_check_interval
        each = self._validation_steps(settings, size)
        whole = tokens * size.passes * _SCORING_COST / size.tokens_per_step * self._ranks.count
        rereads += tokens > (settings.validation.max_tokens or tokens)
        share = each / interval if type(interval) is int else _VALIDATION_SHARE
        spare_seconds += size.parameters * _SECONDS_PER_PARAMETER
        return Allowance(self.clock, spare_seconds, share, each + rereads * whole)

    def _validation_steps(self, settings: Settings, size: _Size) -> float:
        tokens = min(len(self.corpus.validation), settings.validation.max_tokens or math.inf)
        return tokens * size.passes * _SCORING_COST / size.tokens_per_step

    def _network(self, settings: Settings) -> Network:
        net = import_net(settings.model["_target_"], trust_code=True)  # the job has checked it
        return Network(net, self.text.vocabulary, **settings.model_arguments)

    def _size(self, settings: Settings) -> _Size:
        with torch.device("meta"):
            outline = self._network(settings)
        model, asked = NeuralModel(outline, self.corpus.tokenizer), settings.validation
        window, stride = choose_window(model, asked.window, asked.stride)
        sequences = settings.batch_size * settings.trainer.accumulate_grad_batches
        return _Size(
            sum(each.numel() for each in parameter_groups(outline)["matrices"]),
            min(self.text.tokens, sequences * outline.net.context),
            window / stride,
        )

    def _seconds_per_step(self, settings: Settings) -> float:
        key = repr((settings.model, settings.batch_size))
        if key not in self._speeds:
            sequences = math.ceil(settings.batch_size / self._ranks.count)
            hardware = self._checked.hardware  # of the first net, which may be of another kind
            precision = choose_precision(settings, hardware.accelerator, hardware.layout)
            hardware = replace(hardware, precision=precision)
            try:
                with torch.device("meta"):
                    outline = self._network(settings)
                sizing.require_room(outline, sequences, hardware)
                network = self._network(settings)
                seconds = speed.seconds_per_step(
                    *(network, self.corpus.train, sequences, hardware, self._checked.device),
                    uses_muon=settings.optimizer.get("kind") == "muon",
                )
            except (HeldoutError, torch.OutOfMemoryError):  # on the lowest rung, the job says so
                seconds = 1e9
            self._speeds[key] = self._ranks.highest(round(seconds * 1e6))[0] / 1e6
        return self._speeds[key] * settings.trainer.accumulate_grad_batches
