"""The public functions."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from heldout.analysis import comparison
from heldout.analysis.pooling import pool
from heldout.analysis.rows import Per, Scorer, Scoring, score_inputs
from heldout.data.files.options import ReadOptions
from heldout.data.files.text import normalise
from heldout.data.reading.inputs import Inputs
from heldout.data.reading.segments import Segment, Segmentation, of_text
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.sampling import Sampler, Sampling, next_tokens
from heldout.runs.loading import load_model
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, score_text
from heldout.support import schema
from heldout.support.errors import require
from heldout.support.files import to_json
from heldout.support.limits import require_within_limits


class Model:
    """Any kind of model. Get one from `load`, or as `Model(module.model)` after training."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._said = model, set[str]()

    def adapting(self) -> "Model":
        """The same model under `--adapt`: it learns from each text as it scores it."""
        adapts = isinstance(self._model, AdaptiveModel)
        return self if adapts else Model(AdaptiveModel(self._model))

    def evaluate(
        self,
        text: str,
        *,
        window: Window = None,
        stride: int | None = None,
        per: Literal["line", "document"] | None = None,
    ) -> dict[str, Any]:
        """The figures that `heldout eval --json` gives for this text."""
        require_within_limits({"window": window, "stride": stride})
        require(per in (None, "line", "document"), f"per is line or document, not {per!r}.")
        text = normalise(text)
        if per is None:
            return score_text(self._model, text, window, stride).summary()
        items = [e.text or "" for batch in of_text([text], Segmentation(per), {}) for e in batch]
        return pool(self._model, items, per, window, stride, whole=text).summary()

    def score(
        self, texts: Iterable[str], *, prefix: str | Iterable[str] = "", newline: bool = True
    ) -> list[dict[str, Any]]:
        """A row like `heldout score`'s for each string. `prefix` is one for all, or one each."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        prefixes = [prefix] * len(texts) if isinstance(prefix, str) else list(prefix)
        require(len(prefixes) == len(texts), "Give one prefix, or as many as there are texts.")
        return self._rows(texts, prefixes, Scoring("line", newline))

    def score_words(
        self, text: str, *, prefix: str = "", newline: bool = True
    ) -> list[dict[str, Any]]:
        """A row for each word of one string."""
        return self._rows([text], [prefix], Scoring("word", newline))

    def score_tokens(
        self, text: str, *, prefix: str = "", newline: bool = True
    ) -> list[dict[str, Any]]:
        """A row for each token of one string."""
        return self._rows([text], [prefix], Scoring("token", newline))

    def _rows(self, texts: list[str], prefixes: list[str], how: Scoring) -> list[dict[str, Any]]:
        scorer = Scorer(self._model, how, self._said)
        entries = [
            Segment({}, normalise(text) or "\n", normalise(prefix, final_newline=False))
            for text, prefix in zip(texts, prefixes, strict=True)
        ]
        return list(scorer.rows(scorer.score(entries)))

    def score_files(
        self,
        *files: str | Path,
        per: Per = "line",
        keep: str | Iterable[str] = (),
        shard: str | None = None,
        prefix: str = "",
        prefix_column: str | None = None,
        newline: bool = True,
        separator: str | None = None,
        **reading: Any,
    ) -> Iterator[dict[str, Any]]:
        """The rows of `heldout score`, as they come. `reading` takes `column` and the like."""
        require(files, "Name a file to score.")
        require(not (prefix and prefix_column), "Give prefix or prefix_column, and not both.")
        segmentation = Segmentation.of(
            per, separator, [keep] if isinstance(keep, str) else keep, prefix_column
        )
        options = schema.build(ReadOptions, reading, "")
        inputs = Inputs.of([str(file) for file in files], options, segmentation, shard)
        scorer = Scorer(self._model, Scoring(per, newline, prefix), self._said)
        return (row for scored in score_inputs(scorer, inputs) for row in scorer.rows(scored))

    def next(self, prompt: str = "", *, top: int = 10) -> dict[str, Any]:
        """What `heldout next --json` prints."""
        return next_tokens(self._model, normalise(prompt, final_newline=False), top)

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """The continuation, piece by piece. Takes the flags of `heldout generate`, as top_k."""
        sampler = Sampler(self._model, Sampling(**sampling))
        sampler.read(normalise(prompt, final_newline=False))
        return sampler.write()

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """The continuation of `prompt`, without the prompt. Takes what `stream` takes."""
        return "".join(self.stream(prompt, **sampling))

    def samples(self, prompt: str, count: int, **sampling: Any) -> list[str]:
        """Several continuations. Takes what `stream` takes."""
        sampler, texts = Sampler(self._model, Sampling(**sampling)), []
        for _ in range(count):
            sampler.forget()
            sampler.read(normalise(prompt, final_newline=False))
            texts.append("".join(sampler.write()))
        return texts


def load(
    model: str | Path, *, device: str = "auto", trust_code: bool = False, start_token: str = "auto"
) -> Model:
    """Load a run folder, or `hf:NAME_OR_FOLDER`."""
    return Model(load_model(model, device, trust_code, start_token))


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
