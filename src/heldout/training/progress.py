"""One progress bar for the whole run, on standard error."""

from typing import Any

import lightning

from heldout.support.terminal import Meter
from heldout.training.batches import Batch
from heldout.training.module import LanguageModule


class ProgressBar(lightning.Callback):
    def __init__(self, module: LanguageModule) -> None:
        self.module = module
        self.meter = Meter("Training", module.total_steps, module.steps_done)

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: Any, outputs: Any, batch: Batch, batch_idx: int
    ) -> None:
        self.meter.note = f"step {self.module.steps_done}/{self.module.total_steps}"
        if recent := self.module.stretch.losses[-50:]:
            self.meter.note += f"  loss {sum(recent) / len(recent):.3f}"
        self.meter.advance(self.module.steps_done - self.meter.done)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.meter.note = "validating"
        self.meter.advance(0)

    def on_train_end(self, *args: Any) -> None:
        self.meter.close()

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self.meter.close()

    def on_exception(self, *args: Any) -> None:
        self.meter.close()
