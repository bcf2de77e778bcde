"""Sets the global state of the process, torch and Lightning for a job, and restores it after."""

import gc
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from heldout.support import machine
from heldout.support.errors import Stopped
from heldout.support.terminal import logger_restored

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2")
# What Lightning says on every run. The rest, such as a profiler's report, is shown.
_ROUTINE_MESSAGES = re.compile(
    r"[GTH]PU available|.{,3}Tip: |`Trainer\.fit` stopped|`Trainer\(.*\)` was configured|Loading "
    r"`train_dataloader`|Restor(ing|ed all) states|Initializing distributed|-+\ndistributed_backend"
    r"|LOCAL_RANK: |Using .*Automatic Mixed Precision|\nDetected KeyboardInterrupt"
    r"|Ignoring `Trainer\(max_time"  # `SharedClock` sees to it
)
_IGNORED_WARNINGS = (
    ".*smaller than the logging interval",  # metrics are logged at each validation too
    ".*`srun` command is available",
    ".*isinstance.treespec, LeafSpec",
    "GPU available but not used",
    "The AccumulateGrad node's stream does not match",  # Lightning builds DDP on a side stream
)


# Lightning imports torchmetrics, which imports each of these if it is installed. heldout uses
# none of them in training, and together they cost 2 s or more.
_UNUSED_PACKAGES = ("transformers", "matplotlib", "scipy", "torchvision", "torchaudio")


@contextmanager
def quick_imports() -> Iterator[None]:
    """Speeds up the first import of torch and Lightning. Only the command line uses it."""
    from lightning_utilities.core.imports import RequirementCache

    if machine.is_busy():
        # Threads that spin while they wait are 10 to 25% faster on an idle machine, and several
        # times slower on a busy one. OpenMP reads this when torch is imported.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    is_met = RequirementCache.__bool__

    def is_met_and_used(self: RequirementCache) -> bool:
        return not (self.requirement or "").startswith(_UNUSED_PACKAGES) and is_met(self)

    RequirementCache.__bool__ = is_met_and_used  # type: ignore[method-assign]
    gc.disable()  # these imports make a million lasting objects, and scanning them frees nothing
    try:
        yield
    finally:
        RequirementCache.__bool__ = is_met  # type: ignore[method-assign]
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()


@contextmanager
def training_scope(cpu_only: bool = False) -> Iterator[None]:
    """Readies torch and Lightning for one job. With `cpu_only`, CUDA is hidden from it."""
    import torch  # not at the top, since `quick_imports` has to come first

    from heldout.models.devices import cuda_hidden, strict_cuda_check

    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(lambda record: not _ROUTINE_MESSAGES.match(record.getMessage()))
    with ExitStack() as stack:
        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logger = stack.enter_context(logger_restored(logging.getLogger(name)))
            logger.handlers, logger.propagate = [handler], False
        stack.enter_context(warnings.catch_warnings())
        for message in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        stack.enter_context(strict_cuda_check())
        stack.enter_context(cuda_hidden(cpu_only))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        yield


def stop_signals() -> list[signal.Signals]:
    """Return the signals to handle. Only the main thread may handle any."""
    is_main = threading.current_thread() is threading.main_thread()
    return [getattr(signal, name) for name in _STOP_SIGNALS if is_main and hasattr(signal, name)]


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """Raise `Stopped` as soon as a signal arrives. Use it where there is no checkpoint to save."""

    def stop(number: int, frame: Any) -> None:
        raise Stopped(number)

    with ExitStack() as stack:
        for number in stop_signals():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, stop))
        yield
