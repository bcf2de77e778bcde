"""`compile=auto`: whether a run repays `torch.compile`, and training on if it cannot be had."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import Timer

from heldout.config import AUTO, Config
from heldout.data.corpus import Corpus
from heldout.nets.network import Network
from heldout.plan import step_limit, tokens_per_step
from heldout.support.errors import log
from heldout.training.environment.ranks import Collectives
from heldout.training.jobs.trainer import Hardware
from heldout.training.loss import LossFunction
from heldout.training.optimizers import parameter_groups

# These are assumed, and not measured: what compiling takes, and the share of a step that it saves.
COMPILE_SECONDS, _SAVING = 60, 0.2
_LEAST_STEP_SECONDS, _FLOPS = 0.005, 1e14  # a fast GPU, so that a slower one gains all the more


def compile_setting(config: Config, corpus: Corpus, hardware: Hardware) -> bool | str:
    """Return `config.compile`, or False for an `auto` that would not pay.

    No timing enters this, so that all ranks and all seeds of a run decide alike.
    """
    if config.compile != AUTO or hardware.accelerator != "cuda":
        return config.compile != AUTO and config.compile
    network = config.meta_network(corpus.tokenizer.size)
    weights = sum(each.numel() for each in parameter_groups(network)["matrices"])
    weights += network.net.width * network.head.sizes[0] * (not network.net.gives_logits)
    tokens = tokens_per_step(config) / hardware.topology.world_size
    steps = step_limit(config, len(corpus.train)) or math.inf
    allowed = 60 * (config.budget.minutes or 0) or Timer(config.trainer.max_time).time_remaining()
    seconds = steps * max(_LEAST_STEP_SECONDS, 6 * weights * tokens / _FLOPS)
    return _SAVING * min(seconds, allowed or math.inf) >= COMPILE_SECONDS and AUTO


class CompiledIfPossible:
    """A loss function that is compiled if its first batch is on a GPU, and every rank can."""

    def __init__(self, build: Callable[[bool], LossFunction]) -> None:
        self._build = build
        self._function: LossFunction | None = None

    def __call__(self, network: Network, settings: Any, tokens: torch.Tensor, *rest: Any) -> Any:
        if self._function is None:
            compiled = tokens.is_cuda and self._tried(network, settings, tokens, *rest)
            self._function = compiled or self._build(False)
        return self._function(network, settings, tokens, *rest)

    def _tried(self, network: Network, *arguments: Any) -> LossFunction | None:
        """Compile both passes, by running them without touching gradients or the random state."""
        function, cause = None, "Another rank has failed."
        try:
            with torch.random.fork_rng([arguments[1].device]):
                loss, penalty, _ = (compiled := self._build(True))(network, *arguments)
                trained = [each for each in network.parameters() if each.requires_grad]
                torch.autograd.grad(loss + penalty, trained, allow_unused=True)
            function = compiled
        except Exception as error:  # a fault of the net itself comes again without the compiler
            cause = " ".join(str(error).partition("\n\n")[0].split())[:200]
        ranks = Collectives(dist.get_world_size() if dist.is_initialized() else 1)
        if ranks.max(int(function is None)) == [0]:
            return function
        log.info("Training without torch.compile, which does not work here: %s", cause)
        return None
