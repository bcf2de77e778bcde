"""Chooses the accelerator, the number of ranks and the precision of a job."""

from dataclasses import dataclass
from typing import Any

import torch

from heldout.models.devices import use_cuda
from heldout.models.precision import has_bfloat16
from heldout.nets.base import Net
from heldout.support.errors import require
from heldout.training.config.settings import Settings
from heldout.training.distributed.launch import Topology, plan_topology


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    precision: Any  # as Lightning's Trainer takes it
    topology: Topology
    first_gpu: int  # the index of the first GPU that the job uses, if it uses any


def choose_hardware(settings: Settings, net_class: type[Net]) -> Hardware:
    accelerator = _choose_accelerator(settings.trainer.accelerator)
    gpus = torch.cuda.device_count() if accelerator == "cuda" else int(accelerator == "mps")
    topology = plan_topology(settings.trainer, gpus)
    starts_ranks = topology.launcher == "local" and topology.world_size > 1
    require(
        not (settings.invocation.embedded and starts_ranks),
        "heldout.train cannot start other ranks, which would run your whole program again. "
        "Use the command `heldout train`, or start your script with torchrun.",
    )
    precision = choose_precision(settings, net_class, accelerator, topology)
    devices = settings.trainer.devices
    return Hardware(
        accelerator, precision, topology, devices[0] if isinstance(devices, list) else 0
    )


def choose_precision(
    settings: Settings, net_class: type[Net], accelerator: str, topology: Topology
) -> Any:
    if settings.trainer.precision != "auto":
        return settings.trainer.precision
    if net_class.gives_logits:  # half precision ruins some models; see training/precision.py
        return "32-true"
    if accelerator == "cuda":
        return "bf16-mixed" if has_bfloat16("cuda") else "16-mixed"
    # Only a run with a time budget may depend on the kind of CPU, and nodes may differ in theirs.
    may_depend_on_cpu = settings.length.minutes and topology.nodes == 1
    gains = net_class.presets and net_class.presets.gains_from_cpu_bfloat16
    return "bf16-mixed" if may_depend_on_cpu and gains and has_bfloat16(accelerator) else "32-true"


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
