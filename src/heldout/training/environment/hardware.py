"""Chooses a job's accelerator and ranks, its precision, and whether it repays `torch.compile`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.callbacks import Timer

from heldout.config import AUTO, Config, TrainerSettings
from heldout.data.corpus import Corpus
from heldout.models.devices import has_bfloat16, use_cuda
from heldout.nets.lstm import has_bfloat16_rnn
from heldout.nets.network import Network
from heldout.plan import Plan, step_limit, tokens_per_step
from heldout.support.errors import require
from heldout.support.machine import require_memory
from heldout.training.environment.launchers import Topology, plan_topology
from heldout.training.optimizers import parameter_groups

# These are assumed, and not measured: what compiling takes, and the share of a step that it saves.
COMPILE_SECONDS, _SAVING = 60, 0.2
_LEAST_STEP_SECONDS, _FLOPS = 0.005, 1e14  # a fast GPU, so that a slower one gains all the more
# Weights, gradients, optimizer moments, the best weights, and a checkpoint of them all.
_BYTES_PER_PARAMETER = 32


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    topology: Topology
    first_gpu: int  # the index of the first GPU that the job uses, if it uses any

    @staticmethod
    def choose(section: TrainerSettings, embedded: bool) -> "Hardware":
        accelerator = _choose_accelerator(section.accelerator)
        gpus = torch.cuda.device_count() if accelerator == "cuda" else int(accelerator == "mps")
        devices: Any = section.devices
        topology = plan_topology(devices, section.num_nodes, gpus)
        require(
            not (embedded and topology.launcher == "local" and topology.world_size > 1),
            "heldout.train cannot start other ranks, which would run your whole program again. "
            "Use the command `heldout train`, or start your script with torchrun.",
        )
        return Hardware(accelerator, topology, devices[0] if isinstance(devices, list) else 0)

    @property
    def ranks(self) -> int:
        return self.topology.world_size

    @property
    def has_cpu_bfloat16(self) -> bool:
        is_one_machine = self.topology.nodes == 1  # the CPUs of several may differ
        return self.accelerator == "cpu" and is_one_machine and has_bfloat16("cpu")

    def precision(self, plan: Plan) -> Any:
        """Return the precision of training, as Lightning's Trainer takes it."""
        # One that a time budget chose for a CPU does not follow the run to other hardware.
        has_moved = "trainer.precision" in plan.chosen and not self.has_cpu_bfloat16
        if plan.config.trainer.precision != AUTO and not has_moved:
            return plan.config.trainer.precision
        # Half precision ruins the gradients of some pretrained models.
        if self.accelerator != "cuda" or plan.config.net_class().gives_logits:
            return "32-true"
        # Unlike heldout's LSTM, torch's own recurrent layers would lose cuDNN in bfloat16.
        layers = () if has_bfloat16_rnn() else plan.config.meta_network().modules()
        loses_cudnn = any(isinstance(each, torch.nn.RNNBase) for each in layers)
        return "bf16-mixed" if has_bfloat16("cuda") and not loses_cudnn else "16-mixed"

    def compile_setting(self, config: Config, corpus: Corpus, nets: int = 1) -> bool | str:
        """Return `config.compile`, or False for an `auto` that would not pay.

        So many `nets` share the time budget. No timing enters this, so that all ranks and all
        seeds of a run decide alike.
        """
        if config.compile != AUTO or self.accelerator != "cuda":
            return config.compile != AUTO and config.compile
        network = config.meta_network(corpus.tokenizer.size)
        weights = sum(each.numel() for each in parameter_groups(network)["matrices"])
        weights += network.net.width * network.head.sizes[0] * (not network.net.gives_logits)
        flops = 6 * weights * tokens_per_step(config) / self.ranks
        steps = step_limit(config, len(corpus.train)) or math.inf
        seconds = steps * max(_LEAST_STEP_SECONDS, flops / _FLOPS)
        budget = 60 * (config.budget.minutes or 0) / nets
        allowed = budget or Timer(config.trainer.max_time).time_remaining() or math.inf
        return _SAVING * min(seconds, allowed) >= COMPILE_SECONDS and AUTO

    def new_network(self, config: Config, vocab_size: int) -> Network:
        """Build a network unless it cannot fit. The estimate of its memory is a lower bound."""
        meta_network = config.meta_network(vocab_size)
        sequences = math.ceil(int(config.batch_size) / self.ranks)
        net, parameters = meta_network.net, sum(each.numel() for each in meta_network.parameters())
        activations = meta_network.activations(sequences, net.context, self.accelerator == "cpu")
        smaller = "Lower model.width, model.layers or model.context"
        if net.gives_logits:
            smaller = "Start from a smaller model, lower model.context"
        what = f"Training {parameters:,} parameters on {sequences} sequences at once"
        fix = f"{smaller}, or halve batch_size and double trainer.accumulate_grad_batches."
        on_host = parameters * _BYTES_PER_PARAMETER + activations * 8
        if self.accelerator == "cuda":
            gpu_bytes = torch.cuda.get_device_properties(self.first_gpu).total_memory
            require_memory(parameters * 12 + activations * 2, what, fix, gpu_bytes)
            on_host = parameters * 8  # the first weights, and the best ones
        require_memory(on_host * self.topology.ranks_per_node, what, fix)
        torch.default_generator.manual_seed(config.seed)
        return config.network(vocab_size)


def _choose_accelerator(requested: str) -> str:
    if requested == "cpu":
        return "cpu"
    if requested != "mps" and use_cuda(required=requested != "auto"):
        return "cuda"
    if requested in ("gpu", "mps") and torch.backends.mps.is_available():
        return "mps"
    require(
        requested == "auto",
        f"A GPU was asked for, and torch {torch.__version__} finds none. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or use trainer=cpu.",
    )
    return "cpu"
