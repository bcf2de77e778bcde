"""What fits into `budget.minutes`: the largest net, and its number of steps.

This is arithmetic on the speeds that it is given. training/jobs/time_budget.py measures them.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from heldout.config import AUTO, Config
from heldout.data.corpus import Corpus
from heldout.plan import step_limit, steps_per_epoch, tokens_per_step

_MAX_PARAMETERS_PER_TOKEN = 4  # per training token; a larger net learns no more from the text
_SCORING_COST = 0.3  # the least time to score a token, relative to training on it
_VALIDATION_SHARE = 0.03  # the fraction of the time for validations before the last one
_MIN_STEPS = 5
# On a GPU, scoring in float32 and saving a large net take as long as many steps. Validations are
# then at least so many steps apart, or an epoch.
_GPU_VALIDATION_STEPS = 500
_CLOSING_SECONDS = 1.5  # to start Python, write the run and exit
_CLOSING_SECONDS_PER_PARAMETER = 3e-7  # to write the last checkpoint and the run, and to sample
_CLOSING_SECONDS_PER_MEMBER = 0.6  # to fit a mixture's gates, to sample and to write
_CLOSING_SECONDS_PER_BYTE = 5e-9  # of the members, which a mixture writes again
_CLOSING_SECONDS_PER_TOKEN = 5e-7  # to save a validation token's score, or a member's weight on it


class Shape(NamedTuple):
    parameters: int
    matrix_parameters: int  # these account for most of the work
    reads_per_scored_token: float  # above 1, because validation windows overlap


class Speed(NamedTuple):
    seconds_per_batch: float  # of training
    seconds_per_token_read: float  # of scoring
    precision: Any  # the one to record in the plan, or `auto`
    seconds_to_compile: float = 0.0


@dataclass(frozen=True)
class Overhead:
    """The time that a run needs apart from its training steps."""

    reserved_seconds: float = 0.0  # to be left over when training ends
    # The cost of scoring, measured in training steps: for each step taken, and once at the end.
    validation_per_step: float = 0.0
    final_scoring: float = 0.0

    def steps_within(self, seconds: float, seconds_per_step: float) -> int:
        steps = (seconds - self.reserved_seconds) / seconds_per_step - self.final_scoring
        return int(steps / (1 + self.validation_per_step))


class Estimate(NamedTuple):
    """How a net would fare in some time."""

    config: Config
    steps: int  # that the time allows, whatever the limits on the length
    limit: float  # the steps that the user's limits allow
    tokens_per_step: int
    seconds_per_step: float
    scoring_steps: float  # the time to score the validation text, in training steps

    def reaches(self, steps: float) -> bool:
        """Tell whether there is time for so many steps, or for all that the limits allow."""
        return self.steps >= min(steps, max(self.limit, _MIN_STEPS + 1))


@dataclass(frozen=True)
class Budget:
    corpus: Corpus
    ranks: int
    shape: Callable[[Config], Shape]
    speed: Callable[[Config], Speed]
    parent_tokens: int = 0  # the length of a parent's validation text, which is scored at the end
    is_mixture: bool = False  # it scores the validation text once more with each net
    on_gpu: bool = False

    def with_timed_values(self, config: Config) -> Config:
        """Fill in the precision, and the steps between validations."""
        # These follow from the size alone, and not from a timing, so that seeds can be pooled.
        steps = round(self._least_scoring_steps(config, self._sample(config)) / _VALIDATION_SHARE)
        epoch = steps_per_epoch(len(self.corpus.train), tokens_per_step(config))
        steps = max(steps, min(_GPU_VALIDATION_STEPS, epoch) if self.on_gpu else 0, _MIN_STEPS)
        precision = self.speed(config).precision
        return config.filled({"trainer.precision": precision, "trainer.val_check_interval": steps})

    def largest(self, seconds: float, sizes: Iterable[tuple[float, Config]]) -> Estimate:
        """Try ever larger sizes, until the time or the text is too short for one."""
        best, text_tokens = None, len(self.corpus.train)
        for needed_tokens, config in sizes:
            batch, limit = (
                self._tokens_per_step(config),
                step_limit(config, text_tokens) or math.inf,
            )
            needed_tokens = min(needed_tokens, limit * batch)
            if best:
                # A larger batch can make a larger net faster per token: on one CPU, not twice.
                gain = math.inf if self.on_gpu or self.ranks > 1 else 2
                at_best = best.steps * min(gain * best.tokens_per_step, batch)
                weights = self.shape(config).matrix_parameters
                if weights > _MAX_PARAMETERS_PER_TOKEN * text_tokens or at_best < needed_tokens:
                    break
            # A trained net is validated before its first step too.
            first = self._scoring_steps(config, self._sample(config)) if config.init_from else 0
            overhead, step_seconds = self.overhead(config), self._seconds_per_step(config)
            left = seconds - self.speed(config).seconds_to_compile
            steps = overhead.steps_within(left, step_seconds) - round(first)
            if best and steps * batch < needed_tokens:
                break
            scoring = overhead.final_scoring + first
            best = Estimate(config, max(_MIN_STEPS, steps), limit, batch, step_seconds, scoring)
        assert best is not None
        return best

    def overhead(self, config: Config, reserved_seconds: float = 0.0) -> Overhead:
        tokens, sample = len(self.corpus.validation), self._sample(config)
        validation = self._scoring_steps(config, sample)
        interval = config.trainer.val_check_interval
        # The first rank alone scores the whole text after training, if validation was capped.
        later_tokens = tokens * (self.is_mixture or sample < tokens) + self.parent_tokens
        return Overhead(
            reserved_seconds
            + self.shape(config).matrix_parameters * _CLOSING_SECONDS_PER_PARAMETER,
            validation / interval if isinstance(interval, int) else _VALIDATION_SHARE,
            validation + self._scoring_steps(config, later_tokens) * self.ranks,
        )

    def closing_seconds(self, members: int = 0, member_bytes: int = 0) -> float:
        """Return the time to reserve after the last net. A single net has no `members`."""
        scores = (len(self.corpus.validation) + self.parent_tokens) * _CLOSING_SECONDS_PER_TOKEN
        mixing = members * (_CLOSING_SECONDS_PER_MEMBER + scores)
        return _CLOSING_SECONDS + scores + mixing + member_bytes * _CLOSING_SECONDS_PER_BYTE

    def seconds_for_parent_text(self, config: Config) -> float:
        return self._scoring_steps(config, self.parent_tokens) * self._seconds_per_step(config)

    def _sample(self, config: Config) -> int:
        """Return the number of tokens that a validation during training scores."""
        tokens, most = len(self.corpus.validation), config.validation.max_tokens
        return tokens if most in (None, AUTO) else min(tokens, int(most))

    def _tokens_per_step(self, config: Config) -> int:
        return min(len(self.corpus.train), tokens_per_step(config))

    def _seconds_per_step(self, config: Config) -> float:
        return self.speed(config).seconds_per_batch * config.trainer.accumulate_grad_batches

    def _scoring_steps(self, config: Config, tokens: int) -> float:
        """Return the time in which all ranks together score this many tokens, in training steps."""
        reads = tokens * self.shape(config).reads_per_scored_token / self.ranks
        # Scoring is in float32, which can be far slower than training in half precision.
        timed = reads * self.speed(config).seconds_per_token_read / self._seconds_per_step(config)
        # On a GPU, a small batch takes as long as a large one, and so sets no lower bound.
        return timed if self.on_gpu else max(timed, self._least_scoring_steps(config, tokens))

    def _least_scoring_steps(self, config: Config, tokens: int) -> float:
        reads = tokens * self.shape(config).reads_per_scored_token
        return reads * _SCORING_COST / self._tokens_per_step(config)
