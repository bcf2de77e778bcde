"""The public functions."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from heldout.analysis import comparison
from heldout.data.text import normalise
from heldout.models.adapting import AdaptingModel
from heldout.models.sampling import Sampler, Sampling
from heldout.runs.loading import load_model
from heldout.scoring.items import score_items
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, score_text
from heldout.support.errors import require
from heldout.support.files import to_json


class Model:
    """Any kind of model. Get one from `load`, or as `Model(module.model)` after training."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def adapting(self) -> "Model":
        """The same model under `--adapt`: it learns from each text as it scores it."""
        adapts = isinstance(self._model, AdaptingModel)
        return self if adapts else Model(AdaptingModel(self._model))

    def evaluate(
        self, text: str, *, window: Window = None, stride: int | None = None
    ) -> dict[str, Any]:
        """The figures that `heldout eval --json` gives for this text."""
        return score_text(self._model, normalise(text), window, stride).summary()

    def score(self, texts: Iterable[str]) -> list[dict[str, Any]]:
        """A row like `heldout score`'s for each string, scored alone and with a final newline."""
        texts = [texts] if isinstance(texts, str) else texts
        items = score_items(self._model, [normalise(text) or "\n" for text in texts])
        return [item.row() for item in items]

    def score_tokens(self, text: str) -> list[dict[str, Any]]:
        """A row for each token of one string."""
        return list(score_items(self._model, [normalise(text) or "\n"])[0].token_rows())

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """The continuation, piece by piece. Takes tokens, temperature, top_k, top_p and seed."""
        sampler = Sampler(self._model, Sampling(**sampling))
        sampler.read(normalise(prompt, final_newline=False))
        return sampler.write()

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The continuation of `prompt`, without the prompt. Takes what `stream` takes."""
        return "".join(self.stream(prompt, **sampling))


def load(model: str | Path, *, device: str = "auto", trust_code: bool = False) -> Model:
    """Load a run folder, or `hf:NAME_OR_FOLDER`."""
    return Model(load_model(model, device, trust_code))


def train(*overrides: str) -> Path | None:
    """`heldout train` in this process. Returns the folder of the run, or of the sweep.

    There is none after a fast_dev_run, and on every rank but the first.
    """
    from heldout.cli import embedded

    return embedded.train([str(each) for each in overrides])


def compare(*runs: str | Path, split: str | None = None) -> dict[str, Any]:
    """What `heldout compare --json` prints."""
    require(split in (None, "validation", "test"), f"split is validation or test, not {split!r}.")
    result: dict[str, Any] = json.loads(to_json(comparison.compare_runs(runs, split)))
    return result
