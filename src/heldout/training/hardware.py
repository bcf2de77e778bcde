"""Chooses the accelerator, the number of ranks and the precision of a job."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from heldout.models.devices import use_cuda
from heldout.models.precision import has_bfloat16
from heldout.nets.base import Net
from heldout.nets.lstm import LSTM
from heldout.support.errors import require
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Settings
from heldout.training.distributed.launch import Topology, plan_topology


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    precision: Any  # as Lightning's Trainer takes it
    topology: Topology
    first_gpu: int  # the index of the first GPU that the job uses, if it uses any

    def with_precision_for(self, settings: Settings, net_class: type[Net]) -> "Hardware":
        precision = _choose_precision(settings, net_class, self.accelerator, self.topology)
        return replace(self, precision=precision)

    def precisions_to_time(self, settings: Settings, net_class: type[Net]) -> list[Any]:
        """Return the precisions that a time budget chooses among, the most exact one first."""
        is_open = settings.trainer.precision == "auto" and not net_class.gives_logits
        if is_open and _has_cpu_bfloat16(self.accelerator, self.topology):
            return ["32-true", "bf16-mixed"]
        return [self.with_precision_for(settings, net_class).precision]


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
    precision = _choose_precision(settings, net_class, accelerator, topology)
    devices = settings.trainer.devices
    return Hardware(
        accelerator, precision, topology, devices[0] if isinstance(devices, list) else 0
    )


def _choose_precision(
    settings: Settings, net_class: type[Net], accelerator: str, topology: Topology
) -> Any:
    has_cpu_bfloat16 = _has_cpu_bfloat16(accelerator, topology)
    # A precision that a time budget chose for one CPU does not follow the run to other hardware.
    has_moved = origin_of(settings, "trainer.precision") is Origin.CHOSEN and not has_cpu_bfloat16
    if settings.trainer.precision != "auto" and not has_moved:
        return settings.trainer.precision
    if net_class.gives_logits:  # half precision ruins some models; see training/precision.py
        return "32-true"
    if accelerator == "cuda":
        return "bf16-mixed" if has_bfloat16("cuda") else "16-mixed"
    # A plan now names its precision. One from an older release meant bfloat16 for an LSTM.
    is_older_plan = settings.length.minutes and settings.length.planned_ends
    is_lstm = issubclass(net_class, LSTM)
    return "bf16-mixed" if is_older_plan and is_lstm and has_cpu_bfloat16 else "32-true"


def _has_cpu_bfloat16(accelerator: str, topology: Topology) -> bool:
    return accelerator == "cpu" and topology.nodes == 1 and has_bfloat16("cpu")  # nodes may differ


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
