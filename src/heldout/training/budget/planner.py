"""Chooses a net's size and length of training for a time budget, from this machine's speed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from heldout.data.corpus import Corpus
from heldout.models.neural import NeuralModel, import_net
from heldout.nets.base import Net
from heldout.nets.network import Network
from heldout.runs.record import flatten
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log
from heldout.training.budget import automatic, sizing, speed
from heldout.training.budget.deadline import Deadline, Overhead
from heldout.training.budget.time_budget import TimeBudget
from heldout.training.config.length import BUDGET_LIMITS
from heldout.training.config.origins import Origin, left_at_default, origin_of
from heldout.training.config.settings import Overrides, Settings
from heldout.training.distributed import launch
from heldout.training.distributed.collectives import Collectives
from heldout.training.hardware import Hardware
from heldout.training.optim.muon import parameter_groups

_MAX_PARAMETERS_PER_TOKEN = 4  # per training token; a larger net learns no more from the text
_SCORING_COST = 0.3  # the least time to score a token, relative to training on it
_VALIDATION_SHARE = 0.03  # the fraction of the time for validations before the last one
# The whole of a long validation text is scored once, at the end. Before that a sample will do.
_LONG_VALIDATION_TOKENS, _VALIDATION_SAMPLE_TOKENS = 500_000, 200_000
_MIN_STEPS = 5
_TIMING_SHARE = 0.008  # the fraction of the time for timing one size in one precision
# bfloat16 is taken if its steps need at most the first fraction of float32's time. Below the
# second, larger nets are not timed in float32 at all, since they gain more from bfloat16.
_BFLOAT16_PAYS, _BFLOAT16_WINS = 0.95, 0.8
_LATE = 1.1  # a run that needs this multiple of its budget says so before it trains
_UNUSABLE_SECONDS = 1e9  # stands for the step of a net that does not fit in memory
_MAX_FINE_TUNING_EPOCHS = 3  # a pretrained model soon memorises a text
_CLOSING_SECONDS_PER_PARAMETER = 3e-7  # to write the last checkpoint and the run, and to sample
_CLOSING_SECONDS_PER_BYTE = 5e-9
_CLOSING_SECONDS = 1.5  # to start Python, write the run and exit
_CLOSING_SECONDS_PER_MEMBER = 0.6  # to fit a mixture's gates, to sample and to write
# For each validation token: to save its score, and for each member of a mixture to weigh it.
_CLOSING_SECONDS_PER_TOKEN, _MIXING_SECONDS_PER_TOKEN = 5e-7, 5e-7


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
    scoring_steps: float  # the time to score the validation text, in optimizer steps

    @property
    def training_tokens(self) -> int:
        return self.steps * self.workload.tokens_per_step


class _Speed(NamedTuple):
    seconds_per_batch: float  # of training
    seconds_per_token_read: float  # of scoring
    precision: Any  # in which it trained, as Lightning's Trainer takes it


class Planner:
    """Times ever larger nets, and picks the size and number of steps that fit a time budget.

    Its methods are collective: all ranks must make the same calls, and get the same answers.
    """

    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        hardware: Hardware,
        device: torch.device,
        parent_tokens: int = 0,
    ) -> None:
        """`parent_tokens` is the length of another validation text that is scored at the end."""
        self._parent_tokens, self._is_mixture = parent_tokens, settings.model_kind == "mixture"
        self.time_budget = TimeBudget(settings)
        self._corpus, self._hardware, self._device = corpus, hardware, device
        self._collectives = Collectives(hardware.topology.world_size)
        self._speeds: dict[str, _Speed] = {}  # by the net and batch size
        self._faster_in_bfloat16: set[type[Net]] = set()

    def seconds_left(self) -> float:
        """Return the time that is left by the first rank's clock."""
        milliseconds = round(1000 * self.time_budget.seconds_left())
        own = milliseconds if launch.global_rank() == 0 else -(1 << 60)
        return self._collectives.max(own)[0] / 1000

    def largest(self, value: int) -> int:
        """Return the largest of the ranks' values."""
        return self._collectives.max(value)[0]

    def closing_seconds(self, members: int, member_bytes: int = 0) -> float:
        """Return the time to reserve after the last net. A single net has no `members`.

        `member_bytes` is the size of the members so far, which the mixture has to write again.
        """
        tokens = len(self._corpus.validation) + self._parent_tokens
        per_member = _CLOSING_SECONDS_PER_MEMBER + tokens * _MIXING_SECONDS_PER_TOKEN
        writing = tokens * _CLOSING_SECONDS_PER_TOKEN + member_bytes * _CLOSING_SECONDS_PER_BYTE
        return _CLOSING_SECONDS + writing + members * per_member

    def seconds_for_parent_text(self, settings: Settings) -> float:
        """Return the time that this net takes to score its parent's validation text."""
        if not self._parent_tokens:
            return 0.0
        cost = self._scoring_steps(settings, self._workload(settings), self._parent_tokens)
        return cost * self._seconds_per_step(settings)

    def warn_if_too_short(self, nets: Sequence[Settings], other_seconds: float) -> None:
        """Say why the budget cannot hold, if even the shortest training of these nets overruns."""
        allowed, scoring = self.time_budget.allowed_seconds, other_seconds
        for settings in nets:
            least = self._largest_affordable(settings, 0, extra_scoring_passes=0)
            step_seconds = self._seconds_per_step(settings.with_values(least.size))
            scoring += (least.scoring_steps + least.steps) * step_seconds
        used = allowed - self.seconds_left()
        if used + scoring > _LATE * allowed and scoring < _UNUSABLE_SECONDS:
            remedy = "Run it again, now that the tokens are cached, or give it more minutes."
            if used < scoring:
                remedy = "Give it more minutes, a smaller net, or less validation text."
            log.warning(
                "budget.minutes=%g cannot hold, and leaves next to no time for training. Starting "
                "and preparing the text took %.0f s, and a few steps, scoring %s validation tokens "
                "and saving will take about %.0f s more. %s",
                *(allowed / 60, used, f"{len(self._corpus.validation):,}", scoring, remedy),
            )

    def plan(self, settings: Settings, seconds: float, extra_scoring_passes: int = 0) -> Overrides:
        """Choose the size, regularisation and number of steps of a net that has this much time.

        `extra_scoring_passes` counts the passes over the validation text that follow its own run.
        """
        best = self._largest_affordable(settings, seconds, extra_scoring_passes)
        net_class, steps_per_epoch = _net_class(settings), self._steps_per_epoch(best.workload)
        choices = best.size | _cleared_limits(settings)
        if settings.trainer.precision == "auto" and self._hardware.accelerator == "cpu":
            choices["trainer.precision"] = self._speed(settings.with_values(best.size)).precision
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
            # This follows from the size alone, and not from a timing, so that seeds can be pooled.
            tokens = self._tokens_per_validation(settings.with_values(best.size))
            interval = _least_scoring_steps(tokens, best.workload) / _VALIDATION_SHARE
            choices["trainer.val_check_interval"] = max(_MIN_STEPS, round(interval))
        return choices | {"budget.ends": [[0, steps]]}

    def epochs_within(self, settings: Settings, seconds: float) -> float:
        """Return the epochs that a mixture's member would get, if it had this much time."""
        best = self._largest_affordable(settings, seconds, extra_scoring_passes=1)
        return best.training_tokens / len(self._corpus.train)

    def tokens_per_second(self, settings: Settings) -> float:
        """Return the speed at which the smallest size of this net trains."""
        least = self._largest_affordable(settings, 0, extra_scoring_passes=0)
        seconds = self._seconds_per_step(settings.with_values(least.size))
        return least.workload.tokens_per_step / seconds

    def is_worth_training(self, settings: Settings, seconds: float, least_epochs: float) -> bool:
        """Tell whether a mixture's member can train for this many epochs, or to the user's limit.

        It must also train for longer than it takes to score.
        """
        best = self._largest_affordable(settings, seconds, extra_scoring_passes=1)
        wanted = max(best.scoring_steps, least_epochs * self._steps_per_epoch(best.workload))
        limit = self._user_step_limit(settings.with_values(best.size), best.workload)
        return best.steps >= min(wanted, max(limit or math.inf, _MIN_STEPS + 1))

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
        sample = {}
        if len(self._corpus.validation) > _LONG_VALIDATION_TOKENS:
            sample = left_at_default(settings, {"validation.max_tokens": _VALIDATION_SAMPLE_TOKENS})
        for needed_tokens, size in automatic.candidate_sizes(settings, net_class, self._corpus):
            size = size | sample
            sized = settings.with_values(size)
            workload = self._workload(sized)
            if limit := self._user_step_limit(sized, workload):
                needed_tokens = limit * workload.tokens_per_step
            too_large = workload.matrix_parameters > _MAX_PARAMETERS_PER_TOKEN * text_tokens
            if best:
                # A larger batch can make a larger net faster per token, but not twice as fast.
                speedup = min(2, workload.tokens_per_step / best.workload.tokens_per_step)
                if too_large or speedup * best.training_tokens < needed_tokens:
                    break
            overhead = self._overhead(sized, workload, extra_scoring_passes)
            if settings.init_from:  # it validates before its first step too
                first = self._scoring_steps(sized, workload, self._tokens_per_validation(sized))
                overhead = replace(overhead, final_scoring=overhead.final_scoring + first)
            steps = overhead.steps_within(seconds, self._seconds_per_step(sized))
            if best and steps * workload.tokens_per_step < needed_tokens:
                break
            best = _Candidate(size, workload, max(_MIN_STEPS, steps), overhead.final_scoring)
        assert best is not None
        return best

    def _steps_per_epoch(self, workload: _Workload) -> int:
        return max(1, len(self._corpus.train) // workload.tokens_per_step)

    def _user_step_limit(self, settings: Settings, workload: _Workload) -> int | None:
        length = settings.with_values(_cleared_limits(settings)).length
        return length.step_limit(self._steps_per_epoch(workload))

    def _overhead(self, settings: Settings, workload: _Workload, extra_passes: int) -> Overhead:
        tokens, interval = len(self._corpus.validation), settings.trainer.val_check_interval
        sample = self._tokens_per_validation(settings)
        validation = self._scoring_steps(settings, workload, sample)
        # The first rank alone scores the whole text after training, if validation was capped.
        later_tokens = tokens * max(extra_passes, sample < tokens) + self._parent_tokens
        later = self._scoring_steps(settings, workload, later_tokens) * self._collectives.world_size
        return Overhead(
            validation_per_step=validation / interval
            if type(interval) is int
            else _VALIDATION_SHARE,
            final_scoring=validation + later,
        )

    def _tokens_per_validation(self, settings: Settings) -> int:
        tokens = len(self._corpus.validation)
        return min(tokens, settings.validation.max_tokens or tokens)

    def _scoring_steps(self, settings: Settings, workload: _Workload, tokens: int) -> float:
        """Return the time in which all ranks together score this many tokens, in training steps."""
        reads = tokens * workload.reads_per_scored_token / self._collectives.world_size
        seconds = reads * self._speed(settings).seconds_per_token_read
        # Scoring is in float32, which can be far slower than training in half precision.
        return max(
            _least_scoring_steps(tokens, workload), seconds / self._seconds_per_step(settings)
        )

    def _network(self, settings: Settings) -> Network:
        vocab_size = self._corpus.tokenizer.size
        return Network(_net_class(settings), vocab_size, **settings.model_arguments)

    def _model(self, settings: Settings, network: Network) -> NeuralModel:
        model, validation = NeuralModel(network, self._corpus.tokenizer), settings.validation
        model.window, model.stride = choose_window(model, validation.window, validation.stride)
        return model

    def _workload(self, settings: Settings) -> _Workload:
        with torch.device("meta"):
            network = self._network(settings)
        model = self._model(settings, network)
        sequences = self._batch_size(settings) * settings.trainer.accumulate_grad_batches
        return _Workload(
            sum(each.numel() for each in parameter_groups(network)["matrices"]),
            min(len(self._corpus.train), sequences * network.net.context),
            model.window / model.stride,
        )

    def _batch_size(self, settings: Settings) -> int:
        return max(settings.sequences_per_batch, self._collectives.world_size)

    def _seconds_per_step(self, settings: Settings) -> float:
        return self._speed(settings).seconds_per_batch * settings.trainer.accumulate_grad_batches

    def _speed(self, settings: Settings) -> _Speed:
        """Return the speed of the slowest rank, in the precision that suits this machine."""
        key, net_class = _speed_key(settings), _net_class(settings)
        if key in self._speeds:
            return self._speeds[key]
        precisions = self._hardware.precisions_to_time(settings, net_class)
        if net_class in self._faster_in_bfloat16:
            precisions = precisions[-1:]
        nanoseconds = [round(1e9 * each) for each in self._measure(settings, precisions)]
        scoring, *training = (each / 1e9 for each in self._collectives.max(*nanoseconds))
        if training[-1] < _BFLOAT16_WINS * training[0]:
            self._faster_in_bfloat16.add(net_class)
        best = -1 if training[-1] <= _BFLOAT16_PAYS * training[0] else 0
        self._speeds[key] = _Speed(training[best], scoring, precisions[best])
        return self._speeds[key]

    def _measure(self, settings: Settings, precisions: Sequence[Any]) -> list[float]:
        """Return the seconds to read a token in scoring, and those of a step in each precision."""
        sequences = math.ceil(self._batch_size(settings) / self._collectives.world_size)
        seconds = _TIMING_SHARE * self.time_budget.allowed_seconds
        try:
            with torch.device("meta"):
                meta_network = self._network(settings)
            sizing.require_training_memory(meta_network, sequences, self._hardware)
            network, text = self._network(settings).to(self._device), self._corpus.train
            uses_muon = settings.optimizer.get("kind") == "muon"
            training = speed.seconds_per_step(
                network, text, sequences, precisions, uses_muon, seconds
            )
            model = self._model(settings, network)
            scoring = speed.seconds_per_token_read(model, text, sequences, self._is_mixture)
            return [scoring, *training]
        except (HeldoutError, RuntimeError) as error:
            if not (isinstance(error, HeldoutError) or is_out_of_gpu_memory(error)):
                raise
            # It is then not chosen. If it is the smallest size, the job reports the error.
            return [0.0, *(_UNUSABLE_SECONDS for _ in precisions)]


def _speed_key(settings: Settings) -> str:
    """Identify a net and its batch. Dropout is left out, or the final plan would be timed anew."""
    model = flatten(settings.model)
    sizes = {key: value for key, value in model.items() if not key.endswith("dropout")}
    return repr((sizes, settings.sequences_per_batch))


def _net_class(settings: Settings) -> type[Net]:
    return import_net(settings.model["_target_"], trust_code=True)  # the job has checked it


def _cleared_limits(settings: Settings) -> Overrides:
    """Return overrides that clear budget.epochs and budget.steps, unless on the command line."""
    return {key: None for key in BUDGET_LIMITS if origin_of(settings, key) is not Origin.TYPED}


def _least_scoring_steps(tokens: float, workload: _Workload) -> float:
    """Return the least time to score this many tokens, measured in training steps."""
    return tokens * workload.reads_per_scored_token * _SCORING_COST / workload.tokens_per_step
