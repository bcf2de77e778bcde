"""Checkpoints: reading and writing them safely, and exact resuming from any of them.

Lightning restores the weights, the optimizer and the callbacks. `ExactResume` sets its loops to the
last whole optimizer step, and restores what it forgets. Batches and dropout masks follow from the
seed and the step, so no random state is needed.
"""

import io
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from heldout.data.tokenizers.base import Tokenizer
from heldout.models.neural import build_network
from heldout.nets.network import Network
from heldout.runs.folder import Run
from heldout.runs.migrations.checkpoint import as_lightning_checkpoint
from heldout.support import files, trust
from heldout.support.errors import HeldoutError, require
from heldout.training import lightning_internals as internals
from heldout.training.batches import Batch
from heldout.training.environment.ranks import gather
from heldout.training.optimizers import UNSAVED
from heldout.training.schedules import Schedule

HiddenState = tuple[Tensor, ...]  # each [rows, ...]


class ExactResume(internals.ModuleCallback):
    """Keeps a `LanguageModule`'s place in training: across checkpoints, and from fit to fit."""

    def __init__(self) -> None:
        self._start(accumulation_steps=1)

    def _start(self, accumulation_steps: int) -> None:
        self.recurrent_state = RecurrentState()
        self._accumulation_steps = accumulation_steps  # as the loader counts them
        self._validated_at = -1  # the step of the last validation
        self._plateau_step_pending = False
        self._checkpoint: dict[str, Any] | None = None  # from loading it until training starts
        self._resumed_epoch = 0

    def prepare(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            module.earlier_steps = max(0, module.steps_done - trainer.global_step)
            module.stock_schedule = None
            internals.skip_constant_buffers(module)
            self._start(trainer.accumulate_grad_batches)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        module.finish_step(trainer.global_step)
        metrics = trainer.callback_metrics.items()
        checkpoint.setdefault("heldout", {})["resume"] = {
            "accumulation_steps": self._accumulation_steps,
            "accumulate_grad_batches": trainer.accumulate_grad_batches,  # a callback may change it
            "validated": self._validated_at == trainer.global_step,
            "validate_every": internals.batches_between_validations(trainer),
            "callback_metrics": {k: float(v) for k, v in metrics if k != "step" and v.numel() == 1},
            # Lightning steps ReduceLROnPlateau after the hooks that save an epoch's checkpoint.
            "plateau_step_pending": self._plateau_step_pending
            or internals.is_ending_epoch(checkpoint),
            "schedule": module.stock_schedule and module.stock_schedule.settings,
            "hidden_state": self.recurrent_state.of_all_ranks(trainer.world_size),
        }

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        saved, step = checkpoint["heldout"]["resume"], checkpoint["global_step"]
        module.earlier_steps = module.steps_done - step
        self.recurrent_state = RecurrentState(saved["hidden_state"])
        self._validated_at = step if saved["validated"] else -1
        self._plateau_step_pending = saved["plateau_step_pending"]
        self._resumed_epoch = internals.rewind(checkpoint, trainer, self._accumulation_steps)
        self._checkpoint = checkpoint

    def restore_schedule(self, trainer: Any, schedule: Schedule) -> None:
        """Advance a newly built schedule to the step at which training continues."""
        if (checkpoint := self._checkpoint) is None:
            schedule.fast_forward(trainer.global_step, trainer.current_epoch)
        elif checkpoint["heldout"]["resume"]["schedule"] != schedule.settings:
            schedule.fast_forward(checkpoint["global_step"], self._resumed_epoch)
            _use_new_learning_rates(checkpoint, schedule.scheduler.optimizer)
            checkpoint["lr_schedulers"] = [schedule.scheduler.state_dict()]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        require(
            internals.batches_between_validations(trainer) is not None or trainer.world_size == 1,
            "With val_check_interval as a time, each rank goes by its own clock, and they would "
            "wait for each other forever. Give a number of batches.",
        )
        if module.stock_schedule and module.has_new_learning_rate() and not trainer.global_step:
            trainer.strategy.setup_optimizers(trainer)  # LearningRateFinder has just run
        if self._checkpoint is None:
            return
        saved, self._checkpoint = self._checkpoint["heldout"]["resume"], None
        # A callback may look for the metric that it monitors before anything is logged again.
        for name, value in saved["callback_metrics"].items():
            trainer.callback_metrics[name] = torch.tensor(value)
        # A callback may have set accumulate_grad_batches at the epoch's start, and won't run again.
        if saved["accumulation_steps"] == self._accumulation_steps:
            trainer.accumulate_grad_batches = saved["accumulate_grad_batches"]

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._plateau_step_pending:
            internals.step_plateau_schedulers(trainer)
        self._plateau_step_pending = False

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        module.finish_step(trainer.global_step)  # in case a subclass has its own optimizer_step

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._validated_at = trainer.global_step

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        # Lightning does not step a user's ReduceLROnPlateau after the epoch in which it resumed.
        self._plateau_step_pending = internals.is_restarting(trainer)


def _use_new_learning_rates(checkpoint: Mapping[str, Any], optimizer: Optimizer) -> None:
    """Keep only the optimizer's saved moments. Lightning would restore the old learning rates."""
    settings, name = checkpoint["heldout"]["resume"]["schedule"], type(optimizer).__name__
    saved, groups = checkpoint["optimizer_states"][0], optimizer.state_dict()["param_groups"]
    members = [each["params"] for each in saved.get("param_groups", groups)]
    require(
        (not settings or settings["optimizer_class"] == name)
        and members == [each["params"] for each in groups],
        f"{name} cannot continue from this checkpoint. Keep its kind of optimizer, and leave "
        "embedding_lr, embedding_weight_decay and other_lr set or unset, as they were.",
    )
    saved["param_groups"] = groups


class RecurrentState:
    """Carries a recurrent net's hidden state to the batch that continues its rows (truncated BPTT).

    The states of an unfinished optimizer step are kept apart, because a resumed run and L-BFGS
    both repeat that step's batches.
    """

    def __init__(self, from_checkpoint: Sequence[Tensor] = ()) -> None:
        self._from_checkpoint = list(from_checkpoint)  # each [sequences_per_step, ...]
        self._finished: dict[int, tuple[Batch, HiddenState]] = {}  # by micro-batch
        self._unfinished: dict[tuple[int, int], tuple[Batch, HiddenState]] = {}  # by step too

    def before(self, batch: Batch) -> HiddenState | None:
        """Return the state from which this batch's rows continue, or None to start afresh."""
        if batch.starts_epoch or not batch.is_sequential:
            return None
        previous = self._unfinished.get((batch.step - 1, batch.micro_batch))
        if previous := previous or self._finished.get(batch.micro_batch):
            return previous[1]
        saved = self._from_checkpoint
        if saved and len(saved[0]) == batch.sequences_per_step:
            return tuple(t[batch.rows].to(batch.tokens.device).contiguous() for t in saved)
        return None

    def save(self, batch: Batch, state: HiddenState) -> None:
        if batch.is_sequential:
            copies = tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in state)
            self._unfinished[batch.step, batch.micro_batch] = batch, copies

    def finish_step(self) -> None:
        self._finished |= {index: saved for (_, index), saved in self._unfinished.items()}
        self._unfinished = {}

    def of_all_ranks(self, ranks: int) -> list[Tensor]:
        """Return the rows of all ranks, so that any number of ranks can resume from them."""
        if not self._finished:
            return self._from_checkpoint
        batch, state = next(iter(self._finished.values()))
        whole = [t.new_zeros(batch.sequences_per_step, *t.shape[1:], device="cpu") for t in state]
        own = [(batch.rows, [t.cpu() for t in state]) for batch, state in self._finished.values()]
        for rows, parts in chain(*gather(own, ranks)):
            for target, part in zip(whole, parts, strict=True):
                target[rows] = part
        return whole


# Rebuilding a module from a checkpoint.


def trusting(stored: Mapping[str, Any], given: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Limit a checkpoint to classes that are imported already, or that its reader has `given`."""

    def is_imported(name: str) -> bool:
        module, _, attribute = name.rpartition(".")
        found = getattr(sys.modules.get(module), attribute, None)
        return isinstance(found, type) and issubclass(found, nn.Module | Optimizer | LRScheduler)

    names = trust.names_in(stored.get("hyper_parameters"))
    allowed = {name for name in names if is_imported(name) or name.startswith(UNSAVED)}
    unless = given.get("trust_code", False)
    return trust.only(allowed | {*trust.names_in(given)}, "This checkpoint", unless)


def stored_network(
    description: Mapping[str, Any], sections: list[dict[str, Any]], trust_code: bool
) -> Network:
    with trusting({"hyper_parameters": [description, sections]}, {"trust_code": trust_code}):
        trust.require_trusted(trust.names_in(sections))
        return build_network(description, trust_code=True)


def require_same_tokenizer(saved: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    require(
        saved["tokenizer_sha256"] in (None, tokenizer.sha256)
        and saved["tokenizer_rules_sha256"] in (None, tokenizer.rules_sha256),
        "This checkpoint was trained with another tokenizer, so its ids mean other things. Use "
        "LanguageModule.load_from_checkpoint(path), and give the DataModule module.tokenizer.",
    )


# The checkpoint of a run folder.


def read_checkpoint(run: Run) -> dict[str, Any]:
    """Read a run's last.ckpt without unpickling any object. Do so before the run is rewritten."""
    try:
        checkpoint = dict(torch.load(run.checkpoint, map_location="cpu", weights_only=True))
    except (PermissionError, MemoryError):  # the file may well be whole
        raise
    except Exception as error:  # torch raises a different kind for each way to be damaged
        raise HeldoutError(
            f"{run.checkpoint} is damaged, or a callback put more than tensors and plain values in "
            f"it ({type(error).__name__}). Copy it again, or move it away to train from the start."
        ) from None
    return as_lightning_checkpoint(checkpoint, run)


class CheckpointIO(TorchCheckpointIO):
    """Replaces Lightning's writer, which is not atomic and ignores a missing permission.

    The first checkpoint that the Trainer loads is `resumed`, which `read_checkpoint` has returned.
    """

    def __init__(
        self, resumed: dict[str, Any] | None = None, callbacks: Sequence[lightning.Callback] = ()
    ) -> None:
        self._resumed, states = resumed, resumed["callbacks"] if resumed else {}
        for each in callbacks:
            # EarlyStopping saves its patience, which would undo a new value typed on resuming.
            if isinstance(each, EarlyStopping) and each.state_key in states:
                states[each.state_key]["patience"] = each.patience

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path)
            return
        buffer = io.BytesIO()  # torch.save to a file hides a full disk behind its own error
        torch.save(checkpoint, buffer)
        with files.atomic(Path(path)) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        resumed, self._resumed = self._resumed, None
        return resumed or super().load_checkpoint(path, weights_only=True)
