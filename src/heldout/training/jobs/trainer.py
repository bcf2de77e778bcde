"""Chooses a job's accelerator, ranks and precision, and builds Lightning's Trainer for them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.strategies import DDPStrategy

from heldout.config import AUTO, Config, TrainerSettings
from heldout.models.devices import has_bfloat16, use_cuda
from heldout.nets.lstm import has_bfloat16_rnn
from heldout.nets.network import Network
from heldout.plan import Plan, limits
from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.support.importing import instantiate
from heldout.support.machine import require_memory
from heldout.training.environment.launchers import Topology, plan_topology
from heldout.training.environment.ranks import cluster_environment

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

    def require_memory_for(self, meta_network: Network, sequences: int) -> None:
        """Refuse what cannot fit. The estimate is a lower bound, so all that fits is allowed."""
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


def require_known_arguments(section: TrainerSettings) -> None:
    known = inspect.signature(lightning.Trainer).parameters
    for key, value in section.others.items():
        require(key in known, schema.unknown_key(key, known, "trainer."))
        if value is not None:
            schema.check(value, known[key].annotation, f"trainer.{key}")


def make_user_callbacks(config: Config) -> list[lightning.Callback]:
    """Build the callbacks in the `callbacks` section, except those that are set to null."""
    callbacks = [
        instantiate(section, f"callbacks.{name}", lightning.Callback)
        for name, section in (config.callbacks or {}).items()
        if section is not None
    ]
    for each in callbacks:
        require(
            not (isinstance(each, ModelCheckpoint) and each.save_last and each.save_weights_only)
            or getattr(each, "dirpath", None),
            "With save_last and save_weights_only, ModelCheckpoint would replace the last.ckpt "
            "from which this run resumes. Give it a dirpath of its own.",
        )
    return callbacks


def make_trainer(
    plan: Plan,
    hardware: Hardware,
    callbacks: Sequence[lightning.Callback],
    loggers: Sequence[Any] = (),
    plugins: Sequence[Any] = (),
) -> lightning.Trainer:
    config, section, topology = plan.config, plan.config.trainer, hardware.topology
    require_known_arguments(section)
    epochs, steps = limits(config)
    if plan.ends and "_target_" in config.scheduler:  # it cannot follow an end that moves
        steps = min(filter(None, [steps, plan.ends[0][1]]))
    defaults: dict[str, Any] = {
        "default_root_dir": Path(config.out or "").expanduser(),
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(each, ModelCheckpoint) for each in callbacks),
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "check_val_every_n_epoch": 1 if section.val_check_interval is None else None,
    }
    given = {
        key: _instantiated(value, f"trainer.{key}")
        for key, value in section
        if value is not None and key != "strategy"
    }
    own_plugins = given.get("plugins", [])
    own_plugins = own_plugins if isinstance(own_plugins, list) else [own_plugins]
    fixed = {
        "accelerator": hardware.accelerator,
        "devices": section.devices
        if isinstance(section.devices, list)
        else topology.ranks_per_node,
        "num_nodes": topology.nodes,
        "strategy": _strategy(section, topology),
        "plugins": [*own_plugins, *plugins, cluster_environment(topology)],
        "precision": hardware.precision(plan),
        "max_epochs": epochs or -1,
        "max_steps": steps or -1,
        # With 1, Lightning may validate after any batch, and `ValidationSchedule` picks which.
        "val_check_interval": None if section.val_check_interval is None else 1,
        "callbacks": list(callbacks),
        "logger": list(loggers) or False,
        "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
        "use_distributed_sampler": False,
    }
    try:
        return lightning.Trainer(**(defaults | given | fixed))
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise HeldoutError(f"Lightning's Trainer refuses these settings: {error}") from None


def _strategy(section: TrainerSettings, topology: Topology) -> Any:
    if isinstance(section.strategy, dict):
        return instantiate(section.strategy, "trainer.strategy", DDPStrategy)
    if topology.world_size == 1:
        return "auto"
    return "ddp" if section.strategy == "auto" else section.strategy


def _instantiated(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return [_instantiated(item, name) for item in value]
    is_object = isinstance(value, Mapping) and "_target_" in value
    return instantiate(value, name, object) if is_object else value
