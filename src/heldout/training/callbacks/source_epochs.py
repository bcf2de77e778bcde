"""Says how many epochs of each source the weights make, and warns of much repetition."""

from typing import Any

import lightning

from heldout.support.errors import log
from heldout.training.optim import schedules
from heldout.training.weighted_order import WeightedBatchOrder

# A source gets a warning beyond this many epochs, if its weight at least doubles their number.
_MANY_EPOCHS = 4


def source_epochs(trainer: Any, steps: int) -> dict[str, dict[str, float]]:
    """Return each source's share, tokens and epochs after `steps` steps, or {} without weights."""
    data, module = trainer.datamodule, trainer.lightning_module
    order = data.batch_order(module.batch_spec(), trainer.accumulate_grad_batches)
    if not isinstance(order, WeightedBatchOrder):
        return {}
    shares, tokens = data.corpus.shares, order.tokens_by_source(steps)
    return {
        name: {
            "share": shares[name],
            "tokens": tokens[name],
            "epochs": tokens[name] / (end - start),
        }
        for name, (start, end) in data.corpus.train_sources.items()
    }


class SourceEpochs(lightning.Callback):
    """Logs the plan for weighted sources, and the outcome if the run had another length."""

    def __init__(self) -> None:
        self._planned_steps: int | None = None
        self._warned_of: set[str] = set()

    def on_fit_start(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        length = schedules.fit_length(trainer)
        self._planned_steps = length.steps
        if length.steps:
            self._log(trainer, length.steps, "With these weights, the run trains on:")
        else:
            self._log(trainer, length.steps_per_epoch, "With these weights, each epoch trains on:")

    def on_fit_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.global_step != self._planned_steps:
            self._log(trainer, trainer.global_step, "With these weights, the run has trained on:")

    def _log(self, trainer: Any, steps: int, heading: str) -> None:
        if not (sources := source_epochs(trainer, steps)):
            return
        width = max(map(len, sources))
        lines = [
            f"    {name:<{width}}  {each['share']:6.1%} of the tokens, "
            f"{_rounded(each['epochs'])} epochs of its text"
            for name, each in sources.items()
        ]
        log.info("%s", "\n".join([heading, *lines]))
        overall = sum(e["tokens"] for e in sources.values()) / len(trainer.datamodule.corpus.train)
        for name, each in sources.items():
            if each["epochs"] > max(_MANY_EPOCHS, 2 * overall) and name not in self._warned_of:
                self._warned_of.add(name)
                log.warning(
                    "The weights repeat the source %s %s times, so the model may memorise it. If "
                    "its validation loss rises, lower its weight or give it more text.",
                    *(name, _rounded(each["epochs"])),
                )


def _rounded(epochs: float) -> str:
    return f"{epochs:,.0f}" if epochs >= 100 else f"{epochs:.3g}"
