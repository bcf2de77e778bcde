"""The steps that `train` takes a job through, whatever its kind of model."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from heldout.data.corpus import Corpus
from heldout.runs.folder import Run
from heldout.scoring.model import LanguageModel, LogProbs
from heldout.training.config.settings import Settings


class TrainedModel(NamedTuple):
    model: LanguageModel
    # The log-probability of every validation token, if training has computed them already.
    validation_log_probs: LogProbs | None = None


class Job(ABC):
    """Trains one model. `train` calls `plan`, `build` and `fit`, in that order.

    The constructor checks the settings, and only `fit` writes to the run folder.
    """

    world_size = 1

    def __init__(self, settings: Settings) -> None:
        self.settings = settings  # `plan` and `build` update these to what is really used

    def plan(self, corpus: Corpus) -> None:  # noqa: B027  (a job may have nothing to choose)
        """Choose the settings that the user left at their defaults."""

    @abstractmethod
    def build(self, corpus: Corpus) -> None:
        """Make the model, and refuse a text or a machine that is too small for it."""

    @abstractmethod
    def fit(self, run: Run | None) -> TrainedModel | None:
        """Train, and save to `run`. Other ranks and a fast_dev_run pass None, and get None."""
