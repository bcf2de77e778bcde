"""Keeps a job to `budget.minutes`: it times this machine for the plan, and then ends on time."""

import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import lightning
import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Timer

from heldout import sizing
from heldout.budget import Budget, Estimate, Overhead, Shape, Speed
from heldout.config import AUTO, Config, OptimizerSettings
from heldout.data.corpus import Corpus
from heldout.data.tokenizers.base import Ids
from heldout.job import Job
from heldout.models.devices import training_products
from heldout.models.neural import NeuralModel
from heldout.nets.network import Network
from heldout.nets.tensors import to_device
from heldout.plan import Parent, Plan, optimizer_for, plan, sizes_for_budget
from heldout.runs.folder import Run
from heldout.scoring.scorer import choose_window
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory, log
from heldout.support.schema import flatten
from heldout.training import lightning_internals as internals
from heldout.training import schedules
from heldout.training.environment.hardware import COMPILE_SECONDS
from heldout.training.environment.ranks import Machine, gather
from heldout.training.jobs.run_folder import tokens_to_rescore
from heldout.training.loss import AUTOCAST_DTYPES, loss_function, make_loss
from heldout.training.optimizers import MuonAdamW, parameter_groups

_TIMING_SHARE = 0.008  # the fraction of the time for timing one size in one precision
# bfloat16 is taken if its steps need at most the first fraction of float32's time. Below the
# second, larger nets are not timed in float32 at all, since they gain more from bfloat16.
_BFLOAT16_PAYS, _BFLOAT16_WINS = 0.95, 0.8
_UNUSABLE_SECONDS = 1e9  # stands for the step of a net that does not fit in memory
_LATE = 1.1  # a run that needs this multiple of its budget says so before it trains


class Planner:
    """Plans a job's nets, and times them if the clock limits their training.

    Its methods are collective: all ranks must make the same calls, and get the same answers.
    """

    def __init__(self, job: Job, corpus: Corpus, machine: Machine, nets: int = 1) -> None:
        """So many `nets` share the time budget."""
        self.job, self.corpus, self.machine, self._nets = job, corpus, machine, nets
        self._hardware, self._ranks = machine.hardware, machine.ranks
        self._on_gpu = machine.hardware.accelerator == "cuda"
        self._shapes: dict[str, Shape] = {}
        self._speeds: dict[tuple[str, int | str], Speed] = {}
        self._faster_in_bfloat16: set[str] = set()
        rescored = tokens_to_rescore(job.config, corpus)
        is_mixture = job.config.model_kind == "mixture"
        self.budget = Budget(
            corpus, self._ranks, self._shape, self._speed, rescored, is_mixture, self._on_gpu
        )

    def start_ranks(self, config: Config) -> None:
        """Start all ranks, which have to agree on any timing."""
        smallest = plan(config, self.corpus, self._ranks).config  # it refuses too short a text
        if self._ranks > 1:  # a net's fault is reported once, before the other ranks start
            self._hardware.new_network(smallest, self.corpus.tokenizer.size).require_causal()
        self.machine.join(start_local_ranks=True)

    def seconds_left(self) -> float:
        return gather(self.job.seconds_left(), self._ranks)[0]

    def compile_setting(self, config: Config) -> bool | str:
        return self._hardware.compile_setting(config, self.corpus, self._nets)

    def estimate(self, config: Config, parent: Parent | None, seconds: float) -> Estimate:
        sizes = sizes_for_budget(config, self.corpus, self._ranks, parent, self._on_gpu)
        return self.budget.largest(seconds, sizes)

    def plan(self, config: Config, parent: Parent | None, seconds: float) -> Plan:
        best = self.estimate(config, parent, seconds)
        sized = self.budget.with_timed_values(best.config)
        return plan(config, self.corpus, self._ranks, parent, sized, best.steps)

    def plan_without_budget(self, config: Config, parent: Parent | None) -> Plan:
        """Plan a net by its limits. If only trainer.max_time ends it, time a few steps."""
        planned = plan(config, self.corpus, self._ranks, parent)
        if any(config.length) or not (config.trainer.max_time and config.open_keys()):
            return planned
        self.start_ranks(config)
        seconds = Timer(config.trainer.max_time).time_remaining() or 0
        usual = planned.config.with_values({"trainer.precision": self._hardware.precision(planned)})
        steps = self.estimate(usual, parent, seconds).steps
        return plan(config, self.corpus, self._ranks, parent, expected_steps=steps)

    def deadline(self, planned: Plan, reserved_seconds: float) -> "Deadline":
        """Return the callback that ends a planned run with `reserved_seconds` to spare."""
        overhead = self.budget.overhead(planned.config, reserved_seconds)
        return Deadline(planned.ends or [], self.job, overhead)

    def warn_if_too_short(self, smallest: Sequence[Estimate], other_seconds: float) -> None:
        """Say why the budget cannot hold, if even the shortest training of these nets overruns."""
        needed = other_seconds + sum(
            (e.steps + e.scoring_steps) * e.seconds_per_step for e in smallest
        )
        allowed = self.job.allowed_seconds
        used = allowed - self.seconds_left()
        if used + needed > _LATE * allowed and needed < _UNUSABLE_SECONDS:
            remedy = "Run it again, now that the tokens are cached, or give it more minutes."
            if used < needed:
                remedy = "Give it more minutes, a smaller net, or less validation text."
            log.warning(
                "budget.minutes=%g cannot hold, and leaves next to no time for training. Starting "
                "and preparing the text took %.0f s, and a few steps, scoring %s validation tokens "
                "and saving will take about %.0f s more. %s",
                *(allowed / 60, used, f"{len(self.corpus.validation):,}", needed, remedy),
            )

    def _model(self, config: Config, network: Network) -> NeuralModel:
        model, validation = NeuralModel(network, self.corpus.tokenizer), config.validation
        model.window, model.stride = choose_window(model, validation.window, validation.stride)
        return model

    def _shape(self, config: Config) -> Shape:
        if (key := _net_key(config)) not in self._shapes:
            network = config.meta_network(self.corpus.tokenizer.size)
            model, matrices = self._model(config, network), parameter_groups(network)["matrices"]
            whole, inner = (sum(p.numel() for p in e) for e in (network.parameters(), matrices))
            self._shapes[key] = Shape(whole, inner, model.window / model.stride)
        return self._shapes[key]

    def _speed(self, config: Config) -> Speed:
        """Return the speed of the slowest rank, in the precision that suits this machine."""
        key, net = (_net_key(config), config.batch_size), config.model["_target_"]
        if key in self._speeds:
            return self._speeds[key]
        precisions = [self._hardware.precision(Plan(config))]
        is_open = config.trainer.precision == AUTO and not config.net_class().gives_logits
        if is_open and self._hardware.has_cpu_bfloat16:
            precisions = ["32-true"] * (net not in self._faster_in_bfloat16) + ["bf16-mixed"]
        parameters = self._shape(config).parameters
        shared = seconds_to_all_reduce(parameters, self.machine.device) if self._ranks > 1 else 0
        measured = [shared, *self._measure(config, precisions)]
        if self._on_gpu:  # NCCL and the compiler allocate outside of torch's cache
            torch.cuda.empty_cache()
        sharing, scoring, *training = np.max(gather(measured, self._ranks), axis=0).tolist()
        if training[-1] < _BFLOAT16_WINS * training[0]:
            self._faster_in_bfloat16.add(net)
        best = -1 if training[-1] <= _BFLOAT16_PAYS * training[0] else 0
        precision = precisions[best] if self._hardware.accelerator == "cpu" else AUTO
        compiles = self._on_gpu and bool(self.compile_setting(config))
        batch = training[best] + sharing / config.trainer.accumulate_grad_batches
        self._speeds[key] = Speed(batch, scoring, precision, COMPILE_SECONDS * compiles)
        return self._speeds[key]

    def _measure(self, config: Config, precisions: Sequence[Any]) -> list[float]:
        """Return the seconds to read a token in scoring, and those of a step in each precision."""
        sequences, text = math.ceil(int(config.batch_size) / self._ranks), self.corpus.train
        vocab_size, seconds = self.corpus.tokenizer.size, _TIMING_SHARE * self.job.allowed_seconds
        try:
            network = self._hardware.new_network(config, vocab_size).to(self.machine.device)
            # DDP keeps a second copy of the gradients, for which a GPU needs room too.
            _buckets = [torch.empty_like(p) for p in network.parameters() if self._ranks > 1]
            training = seconds_per_step(network, config, text, sequences, precisions, seconds)
            model = self._model(config, network)
            return [
                seconds_per_token_read(model, text, sequences, self.budget.is_mixture),
                *training,
            ]
        except (HeldoutError, RuntimeError) as error:
            if not (isinstance(error, HeldoutError) or is_out_of_gpu_memory(error)):
                raise
            # It is then not chosen. If it is the smallest size, the fit reports the error.
            return [0.0, *(_UNUSABLE_SECONDS for _ in precisions)]


def _net_key(config: Config) -> str:
    """Identify a net by its shape. The finished plan adds dropout, and is not timed anew."""
    settled = ("dropout", "_rows", "pointer")  # these may still be open when a size is timed
    shape = sizing.constructor_defaults(config.net_class()) | flatten(config.model, "model.")
    return repr(sorted(item for item in shape.items() if not item[0].endswith(settled)))


_FEWEST_STEPS, _MOST_STEPS = 5, 40
_SCORED_ROWS, _SCORED_ROW_TOKENS = 64, 256
_SCORED_BATCHES = 4  # at most the tokens of so many training batches
# Lightning's own work in each step: a factor on the measured time, and a fixed time.
_OVERHEAD_FACTOR, _OVERHEAD_SECONDS = 1.05, 0.002


def seconds_per_step(
    network: Network,
    config: Config,
    text: Ids,
    sequences: int,
    precisions: Sequence[str],
    seconds_each: float,
) -> list[float]:
    """Train for about `seconds_each` in each precision, and return the time of a step in each.

    The precisions take turns, so that a machine whose speed drifts treats them alike. The first
    half of the steps do not count: they allocate memory and compile kernels, and so run slowly.
    """
    device = next(network.parameters()).device
    section = {"kind": "muon" if config.optimizer.get("kind") == "muon" else "adamw"}
    settings = OptimizerSettings.of(optimizer_for(section, type(network.net), network.vocab_size))
    own_loss = make_loss(config.loss, network.vocab_size)  # which needs all logits at once
    compute_loss = loss_function(network, False, own_loss and own_loss.to(device))
    optimizers = [MuonAdamW(network, settings, precision) for precision in precisions]
    for optimizer in optimizers[1:]:
        optimizer.state = optimizers[0].state  # so that the moments are in memory only once
    ids = np.resize(text[: 1 << 20], (sequences, network.net.context + 1)).astype(np.int64)
    tokens = to_device(torch.from_numpy(ids), device)

    def time_step(precision: str, optimizer: MuonAdamW) -> float:
        start, dtype = time.perf_counter(), AUTOCAST_DTYPES.get(precision)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            loss, penalty, _ = compute_loss(network, settings, tokens, None)
        (loss + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        network.head.bias[0].item()  # waits for a GPU to finish
        return time.perf_counter() - start

    times: list[list[float]] = []  # [steps, precisions]
    with training_products(device.type):
        while len(times) < _FEWEST_STEPS or (
            len(times) < _MOST_STEPS and np.sum(times[1:]) < seconds_each * len(precisions)
        ):
            times.append([time_step(*pair) for pair in zip(precisions, optimizers, strict=True)])
    medians = np.median(times[len(times) // 2 :], axis=0)
    return [float(each) * _OVERHEAD_FACTOR + _OVERHEAD_SECONDS for each in medians]


def seconds_to_all_reduce(values: int, device: torch.device) -> float:
    """Return the time in which the ranks sum so many gradients, judged by at most 64 MB of them."""
    part = torch.zeros(min(values, 1 << 24), device=device)
    for _ in range(3):  # the first ones connect the ranks, and let the slowest catch up
        start = time.perf_counter()
        dist.all_reduce(part)
        part[0].item()  # waits for a GPU to finish
    return (time.perf_counter() - start) * values / len(part)


def seconds_per_token_read(
    model: NeuralModel, text: Ids, sequences: int, with_features: bool
) -> float:
    """Score a batch, and return the time for each token in its windows.

    `sequences` is the size of a training batch, which bounds the time that a CPU takes. A mixture's
    member also has to compute the gate's features.
    """
    length = min(model.window, _SCORED_ROW_TOKENS)
    most = _SCORED_BATCHES * sequences * model.network.net.context
    tokens = model.batch_tokens if model.device.type == "cuda" else min(model.batch_tokens, most)
    rows = max(1, min(_SCORED_ROWS, tokens // length))
    ids = np.resize(text[: 1 << 20], (rows, length + 1)).astype(np.int64)
    scored, times = np.zeros((rows, length), bool), []
    scored[:, -max(1, length * model.stride // model.window) :] = True
    score = model.log_probs_and_features if with_features else model.log_probs
    for _ in range(2):  # the first pass warms up
        start = time.perf_counter()
        score(ids[:, :-1].copy(), ids[:, 1:].copy(), scored)
        times.append(time.perf_counter() - start)
    return min(times) / scored.size


_SPEED_CHECKS = 40  # over the whole run
_TOLERANCE = 0.02  # the last step moves only if it is off by this fraction


class Deadline(schedules.MovingEnd):
    """Measures the speed of training, and adjusts `max_steps` to end within the time budget.

    With no `job`, it replays the `ends` of an earlier run, however long that takes.
    """

    def __init__(
        self, ends: list[list[int]], job: Job | None = None, overhead: Overhead | None = None
    ) -> None:
        self.ends, self._job, self._overhead = [*ends], job, overhead or Overhead()
        self.run: Run | None = None  # in whose record each checkpoint notes the time used
        # The step and the training time at each of the latest checks.
        self._checks: deque[tuple[int, float]] = deque(maxlen=_SPEED_CHECKS // 4)
        self._next_check, self._seconds_validating = 0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"ends": self.ends}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ends = [*state_dict["ends"]]

    def on_save_checkpoint(self, *_: Any) -> None:
        if self._job and self.run:
            self._job.record_time_in(self.run)

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._step_limit = schedules.fit_length(trainer).steps or sys.maxsize
        internals.set_max_steps(trainer, min(self._step_limit, self.ends[-1][1]))

    def on_train_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        self._next_check = trainer.global_step + 2  # the first steps are slow

    def on_validation_start(self, *_: Any) -> None:
        self._seconds_validating -= time.monotonic()

    def on_validation_end(self, *_: Any) -> None:
        self._seconds_validating += time.monotonic()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any) -> None:
        step, end = trainer.global_step, trainer.max_steps
        if self._job is None or not self._next_check <= step < end:
            return
        now = time.monotonic() - self._seconds_validating
        self._checks.append((step, now))
        self._next_check = step + max(3, min(step, end // _SPEED_CHECKS))
        first_step, first_time = self._checks[0]
        if step == first_step:
            return
        seconds_per_step = (now - first_time) / (step - first_step)
        affordable = self._overhead.steps_within(self._job.seconds_left(), seconds_per_step)
        affordable = gather(affordable, trainer.world_size)[0]  # all follow the first rank's clock
        new_end = min(self._step_limit, step + max(2, affordable))
        if abs(new_end - end) > _TOLERANCE * end or end < new_end == self._step_limit:
            self.ends.append([step + 1, new_end])  # the next step's learning rate is set already
            internals.set_max_steps(trainer, new_end)
