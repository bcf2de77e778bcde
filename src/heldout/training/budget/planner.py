"""Chooses a net's size and length of training for a time budget, from this machine's speed."""

import math
from dataclasses import dataclass, replace

import torch

from heldout.data.corpus import Corpus
from heldout.models.neural import NeuralModel, import_net
from heldout.nets.base import Net
from heldout.nets.network import Network
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory
from heldout.training.budget import automatic, sizing, speed
from heldout.training.budget.deadline import Deadline, Overhead
from heldout.training.budget.time_budget import TimeBudget
from heldout.training.config.length import BUDGET_LIMITS
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Overrides, Settings
from heldout.training.distributed import launch
from heldout.training.distributed.collectives import Collectives
from heldout.training.hardware import Hardware, choose_precision
from heldout.training.optim.muon import parameter_groups

_MAX_PARAMETERS_PER_TOKEN = 4  # per training token; a larger net learns no more from the text
_SCORING_COST = 0.3  # the time to score a token, relative to training on it
_VALIDATION_SHARE = 0.03  # the fraction of the time for validations before the last one
_MIN_STEPS = 5
_MAX_FINE_TUNING_EPOCHS = 3  # a pretrained model soon memorises a text
_CLOSING_SECONDS_PER_PARAMETER = 3e-7  # to write the last checkpoint and the run, and to sample


@dataclass(frozen=True)
class _Workload:
    matrix_parameters: int  # these account for most of the work
    tokens_per_step: int
    reads_per_scored_token: float  # above 1, because validation windows overlap


@dataclass(frozen=True)
class _Candidate:
    size: Overrides
    workload: _Workload
    steps: int  # the optimizer steps that fit in the time budget

    @property
    def training_tokens(self) -> int:
        return self.steps * self.workload.tokens_per_step


class Planner:
    """Times ever larger nets, and picks the size and number of steps that fit a time budget.

    Its methods are collective: all ranks must make the same calls, and get the same answers.
    """

    def __init__(
        self, settings: Settings, corpus: Corpus, hardware: Hardware, device: torch.device
    ) -> None:
        self.time_budget = TimeBudget(settings)
        self._corpus, self._hardware, self._device = corpus, hardware, device
        self._collectives = Collectives(hardware.topology.world_size)
        self._measured_seconds: dict[str, float] = {}  # for one batch, by the net and batch size

    def seconds_left(self) -> float:
        """Return the time that is left by the first rank's clock."""
        milliseconds = round(1000 * self.time_budget.seconds_left())
        own = milliseconds if launch.global_rank() == 0 else -(1 << 60)
        return self._collectives.max(own)[0] / 1000

    def plan(self, settings: Settings, seconds: float, extra_scoring_passes: int = 0) -> Overrides:
        """Choose the size, regularisation and number of steps of a net that has this much time.

        `extra_scoring_passes` counts the passes over the validation text that follow its own run.
        """
        best = self._largest_affordable(settings, seconds, extra_scoring_passes)
        net_class, steps_per_epoch = _net_class(settings), self._steps_per_epoch(best.workload)
        choices = best.size | _cleared_limits(settings)
        limit = self._user_step_limit(settings, best.workload)
        if limit is None:
            epochs = _MAX_FINE_TUNING_EPOCHS if net_class.gives_logits else automatic.MAX_EPOCHS
            limit = choices["budget.steps"] = epochs * steps_per_epoch
        steps = min(best.steps, limit)
        if "_target_" in settings.scheduler and steps < limit:  # it cannot follow a moving end
            choices["trainer.max_steps"] = steps
        choices |= automatic.regularisation(
            settings, net_class, self._corpus, steps / steps_per_epoch, steps_per_epoch
        )
        if settings.trainer.val_check_interval is None:
            interval = self._validation_cost(settings, best.workload) / _VALIDATION_SHARE
            choices["trainer.val_check_interval"] = max(_MIN_STEPS, round(interval))
        return choices | {"budget.ends": [[0, steps]]}

    def epochs_within(self, settings: Settings, seconds: float) -> float:
        """Return the epochs that a mixture's member would get, if it had this much time."""
        best = self._largest_affordable(settings, seconds, extra_scoring_passes=1)
        return best.training_tokens / len(self._corpus.train)

    def deadline(
        self, settings: Settings, reserved_seconds: float, extra_scoring_passes: int = 0
    ) -> Deadline:
        """Return the callback that ends a planned run with `reserved_seconds` to spare."""
        workload = self._workload(settings)
        overhead = self._overhead(settings, workload, extra_scoring_passes)
        reserved_seconds += workload.matrix_parameters * _CLOSING_SECONDS_PER_PARAMETER
        overhead = replace(overhead, reserved_seconds=reserved_seconds)
        return Deadline(settings.length.planned_ends or [], self.time_budget, overhead)

    def _largest_affordable(
        self, settings: Settings, seconds: float, extra_scoring_passes: int
    ) -> _Candidate:
        """Try ever larger sizes, until the time or the text is too short for one."""
        best: _Candidate | None = None
        text_tokens, net_class = len(self._corpus.train), _net_class(settings)
        for needed_tokens, size in automatic.candidate_sizes(settings, net_class, self._corpus):
            sized = settings.with_values(size)
            workload = self._workload(sized)
            if limit := self._user_step_limit(sized, workload):
                needed_tokens = limit * workload.tokens_per_step
            too_large = workload.matrix_parameters > _MAX_PARAMETERS_PER_TOKEN * text_tokens
            # A larger batch can make a larger net faster per token, but not twice as fast.
            if best and (too_large or 2 * best.training_tokens < needed_tokens):
                break
            overhead = self._overhead(sized, workload, extra_scoring_passes)
            steps = overhead.steps_within(seconds, self._seconds_per_step(sized))
            if best and steps * workload.tokens_per_step < needed_tokens:
                break
            best = _Candidate(size, workload, max(_MIN_STEPS, steps))
        assert best is not None
        return best

    def _steps_per_epoch(self, workload: _Workload) -> int:
        return max(1, len(self._corpus.train) // workload.tokens_per_step)

    def _user_step_limit(self, settings: Settings, workload: _Workload) -> int | None:
        length = settings.with_values(_cleared_limits(settings)).length
        return length.step_limit(self._steps_per_epoch(workload))

    def _overhead(self, settings: Settings, workload: _Workload, extra_passes: int) -> Overhead:
        tokens, interval = len(self._corpus.validation), settings.trainer.val_check_interval
        validation = self._validation_cost(settings, workload)
        # The first rank alone scores the whole text after training, if validation was capped.
        whole_text = _scoring_cost(tokens, workload) * self._collectives.world_size
        extra_passes += tokens > (settings.validation.max_tokens or tokens)
        return Overhead(
            validation_per_step=validation / interval
            if type(interval) is int
            else _VALIDATION_SHARE,
            final_scoring=validation + extra_passes * whole_text,
        )

    def _validation_cost(self, settings: Settings, workload: _Workload) -> float:
        tokens = min(len(self._corpus.validation), settings.validation.max_tokens or math.inf)
        return _scoring_cost(tokens, workload)

    def _network(self, settings: Settings) -> Network:
        vocab_size = self._corpus.tokenizer.size
        return Network(_net_class(settings), vocab_size, **settings.model_arguments)

    def _workload(self, settings: Settings) -> _Workload:
        with torch.device("meta"):
            network = self._network(settings)
        model, validation = NeuralModel(network, self._corpus.tokenizer), settings.validation
        window, stride = choose_window(model, validation.window, validation.stride)
        sequences = settings.batch_size * settings.trainer.accumulate_grad_batches
        return _Workload(
            sum(each.numel() for each in parameter_groups(network)["matrices"]),
            min(len(self._corpus.train), sequences * network.net.context),
            window / stride,
        )

    def _seconds_per_step(self, settings: Settings) -> float:
        key = repr((settings.model, settings.batch_size))
        if key not in self._measured_seconds:
            slowest = self._collectives.max(round(1e6 * self._time_one_batch(settings)))[0]
            self._measured_seconds[key] = slowest / 1e6
        return self._measured_seconds[key] * settings.trainer.accumulate_grad_batches

    def _time_one_batch(self, settings: Settings) -> float:
        sequences = math.ceil(settings.batch_size / self._collectives.world_size)
        hardware = self._hardware  # in a mixture, this was chosen for the first net
        precision = choose_precision(
            settings, _net_class(settings), hardware.accelerator, hardware.topology
        )
        try:
            with torch.device("meta"):
                meta_network = self._network(settings)
            sizing.require_training_memory(meta_network, sequences, hardware)
            return speed.seconds_per_step(
                self._network(settings).to(self._device),
                self._corpus.train,
                sequences,
                precision,
                uses_muon=settings.optimizer.get("kind") == "muon",
            )
        except (HeldoutError, RuntimeError) as error:
            if not (isinstance(error, HeldoutError) or is_out_of_gpu_memory(error)):
                raise
            return 1e9  # so it is not chosen. If it is the smallest size, the job reports the error


def _net_class(settings: Settings) -> type[Net]:
    return import_net(settings.model["_target_"], trust_code=True)  # the job has checked it


def _cleared_limits(settings: Settings) -> Overrides:
    """Return overrides that clear budget.epochs and budget.steps, unless on the command line."""
    return {key: None for key in BUDGET_LIMITS if origin_of(settings, key) is not Origin.TYPED}


def _scoring_cost(tokens: float, workload: _Workload) -> float:
    """Return the time to score this many tokens, measured in training steps."""
    return tokens * workload.reads_per_scored_token * _SCORING_COST / workload.tokens_per_step
