"""The callback with which any Trainer writes a run folder."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import lightning

from heldout.runs.folder import Run
from heldout.support.errors import require
from heldout.training.callbacks import describe
from heldout.training.callbacks.recorder import RunRecorder
from heldout.training.config.defaults import defaults_in
from heldout.training.datamodule import TextDataModule
from heldout.training.jobs import run_folder
from heldout.training.jobs.base import TrainedModel
from heldout.training.module import LanguageModule
from heldout.training.resume.same_job import require_same_text


class RunWriter(RunRecorder):
    """Writes a run folder from your own Trainer, for `compare`, `report`, `eval` and `load`."""

    def __init__(self, folder: str | Path) -> None:
        super().__init__(None, {}, {})
        self.folder = Path(folder).expanduser()
        self._lock = ExitStack()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        require(
            isinstance(pl_module, LanguageModule)
            and isinstance(trainer.datamodule, TextDataModule),
            "RunWriter needs trainer.fit(module, data), with a LanguageModule and TextDataModule.",
        )
        self.load_state_dict({"history": [], "best_weights": {}})
        # Describe them now, before a checkpoint adds their state to their attributes.
        self._callbacks = describe.callback_settings(trainer)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        data, run = trainer.datamodule, Run(self.folder)
        self.config = describe.config(trainer, pl_module, data) | {"callbacks": self._callbacks}
        if not trainer.fast_dev_run:
            self._require_usable_folder(run, trainer)  # on every rank, so that all of them stop
            trainer.strategy.barrier()
        if trainer.is_global_zero and not trainer.fast_dev_run:
            self._lock.enter_context(run.locked())
            self._require_usable_folder(run, trainer)  # another job may have been first
            run_folder.begin(run, data.corpus, self.config, own_trainer=True)
            run_folder.record_ancestry(run, data.corpus, init_from=None)
            self.run = run
        super().on_fit_start(trainer, pl_module)

    def _starts_from_other_weights(self, module: LanguageModule) -> bool:
        return not module.network.has_initial_weights()

    def _require_usable_folder(self, run: Run, trainer: Any) -> None:
        """Refuse a folder that holds another run. Other files, such as a logger's, may be there."""
        require(not self.folder.is_file(), f"{self.folder} is a file. Name a new folder.")
        if not run.exists:
            run.require_no_run_files()
            return
        require(
            not run.finished,
            f"{self.folder} holds a finished run, which is never overwritten. Give each fit a "
            "RunWriter with a folder of its own.",
        )
        require(
            trainer.ckpt_path and run.meta().get("own_trainer"),
            f"{self.folder} holds an unfinished run. Continue it with fit(ckpt_path=...), or with "
            "resume=true if `heldout train` began it. Or name a new folder.",
        )
        require_same_text(run, trainer.datamodule.corpus)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_end(trainer, pl_module)
        if self.run is not None:
            model, corpus = self.best_model(pl_module, trainer), trainer.datamodule.corpus
            run_folder.write_validation_scores(
                self.run, corpus, TrainedModel(model, self.best_log_probs)
            )
            run_folder.finish(
                self.run, model, defaults_in("train")["sample_tokens"], pl_module.seed
            )
        self._release_folder()

    def on_exception(
        self, trainer: lightning.Trainer, pl_module: Any, exception: BaseException
    ) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._release_folder()

    def _release_folder(self) -> None:
        self.run = None
        self._lock.close()
