"""Builds Lightning's Trainer for this machine and launcher."""

import importlib
import logging
import os
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.fabric.plugins import environments

from heldout.support.errors import HeldoutError, require
from heldout.training import launch
from heldout.training.config import Settings, TrainerSettings


def choose_accelerator(trainer: TrainerSettings) -> str:
    if trainer.accelerator == "cpu":
        return "cpu"
    if trainer.accelerator != "mps" and torch.cuda.is_available():
        return "cuda"
    if trainer.accelerator in ("gpu", "mps") and torch.backends.mps.is_available():
        return "mps"
    require(
        trainer.accelerator == "auto",
        f"A GPU was asked for, and torch {torch.__version__} finds none. Check the driver and "
        "CUDA_VISIBLE_DEVICES, or use trainer=cpu.",
    )
    return "cpu"


def plan_layout(trainer: TrainerSettings) -> launch.Layout:
    gpus = {"cpu": 0, "mps": 1, "cuda": torch.cuda.device_count()}[choose_accelerator(trainer)]
    return launch.plan_layout(trainer, gpus)


def choose_precision(trainer: TrainerSettings) -> Any:
    if trainer.precision != "auto":
        return trainer.precision
    if choose_accelerator(trainer) != "cuda":
        return "32-true"
    return "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"


def logger_class(settings: Settings) -> Any:
    if not settings.logger:
        return None
    module, _, name = str(settings.logger.get("_target_")).rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise HeldoutError(f"Cannot import logger._target_: {error}") from None


def make_logger(settings: Settings, folder: Path) -> Any:
    if not settings.logger:
        return False
    arguments = {key: value for key, value in settings.logger.items() if key != "_target_"}
    if arguments.get("save_dir", "") is None:
        arguments["save_dir"] = str(folder)
    try:
        return logger_class(settings)(**arguments)
    except (ImportError, TypeError) as error:
        raise HeldoutError(
            f"Cannot start the logger: {error}\nInstall heldout's tensorboard or wandb extra, and "
            "check the logger's keys."
        ) from None


def make_trainer(
    settings: Settings, callbacks: list[lightning.Callback], logger: Any, folder: Path
) -> lightning.Trainer:
    _quiet_lightning()
    chosen, layout = settings.trainer, plan_layout(settings.trainer)
    accelerator = choose_accelerator(chosen)
    if accelerator == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32; scoring turns it off again
    if launch.is_child():
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    strategy = "ddp" if chosen.strategy == "auto" else chosen.strategy
    trainer = lightning.Trainer(
        accelerator=accelerator,
        devices=chosen.devices if isinstance(chosen.devices, list) else layout.ranks_per_node,
        num_nodes=layout.nodes,
        strategy=strategy if layout.ranks > 1 else "auto",
        plugins=[_environment(layout)],
        precision=choose_precision(chosen),
        accumulate_grad_batches=chosen.accumulate_grad_batches,
        gradient_clip_val=chosen.gradient_clip_val,
        detect_anomaly=chosen.detect_anomaly,
        profiler=chosen.profiler,
        callbacks=callbacks,
        logger=logger,
        default_root_dir=folder,
        max_epochs=-1,
        # A Lightning epoch runs from one validation to the next, so their lengths differ.
        reload_dataloaders_every_n_epochs=1,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,  # it would repeat validation spans to even out the ranks
        inference_mode=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Under DDP Lightning reads a SIGTERM flag back from the GPU before every step, which stalls
    # it. `Checkpoints` handles signals on the host instead.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer


def wait_for_children(trainer: lightning.Trainer) -> None:
    """End the ranks that Lightning started from this one, if they do not end by themselves."""
    children = getattr(trainer.strategy.launcher, "procs", [])
    deadline = time.monotonic() + 10
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(0.05)
    for child in children:
        child.kill()


def _environment(layout: launch.Layout) -> Any:
    if layout.ranks == 1 or layout.launcher == "local":
        return environments.LightningEnvironment()
    if layout.launcher == "torchrun":
        return environments.TorchElasticEnvironment()
    return environments.SLURMEnvironment(auto_requeue=False)  # its handler saves in mid-step


def _exit_with_parent(parent: int) -> None:
    """If rank 0 is killed before the rendezvous, nothing else would end this process."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _quiet_lightning() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in (
        ".*sync_dist=True",  # the logged figures are already summed over ranks
        ".*smaller than the logging interval",
        ".*`srun` command is available",
        ".*but have no logger configured",
        ".*isinstance.treespec, LeafSpec",
        "GPU available but not used",
    ):
        warnings.filterwarnings("ignore", message)
