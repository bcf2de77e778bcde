"""Sets torch's and Lightning's global state for one job, and puts it back afterwards."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from heldout.support.terminal import kept_as_it_is

# What Lightning says on every run. The rest, such as a profiler's report, is shown.
_ROUTINE = re.compile(
    r"[GTH]PU available|.{,3}Tip: |`Trainer\.fit` stopped|`Trainer\(.*\)` was configured|Loading "
    r"`train_dataloader`|Restor(ing|ed all) states|Initializing distributed|-+\ndistributed_backend"
    r"|LOCAL_RANK: |Using .*Automatic Mixed Precision|\nDetected KeyboardInterrupt"
)
_NEEDLESS_WARNINGS = (
    ".*smaller than the logging interval",  # the curves get a point at each validation too
    ".*`srun` command is available",
    ".*isinstance.treespec, LeafSpec",
    "GPU available but not used",
    "The AccumulateGrad node's stream does not match",  # Lightning builds DDP on a side stream
)


@contextmanager
def training_scope() -> Iterator[None]:
    with ExitStack() as stack:
        _quiet_lightning(stack)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        yield


def _quiet_lightning(stack: ExitStack) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.addFilter(lambda record: not _ROUTINE.match(record.getMessage()))
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logger = stack.enter_context(kept_as_it_is(logging.getLogger(name)))
        logger.handlers, logger.propagate = [handler], False
    stack.enter_context(warnings.catch_warnings())
    for message in _NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
