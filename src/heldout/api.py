"""The public Python API: loading, scoring, generating, training and comparing."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.ranking import as_json, compare_folders
from heldout.analysis.next_tokens import next_tokens
from heldout.analysis.per_item import score_pooled
from heldout.analysis.rows import Per, RowScorer, RowSettings, score_inputs
from heldout.data.files.options import ReadOptions
from heldout.data.files.text import normalise
from heldout.data.reading.inputs import Inputs
from heldout.data.reading.segments import Segment, Segmentation, text_segments
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.sampling import Sampler, SamplingSettings
from heldout.runs.evaluation_log import record_if_test_text
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, load_model, run_of
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, score_text
from heldout.support import schema
from heldout.support.errors import require
from heldout.support.files import to_json
from heldout.support.limits import require_within_limits
from heldout.support.terminal import set_up_logging


class Model:
    """A model of any kind. Get one from `load`, or as `Model(module.model)` after training."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, self._warned = model, set[str]()
        # The run or pretrained model that `load` read, under which test-set evaluations are logged.
        self._source: Run | str | None = None

    def adapting(self) -> "Model":
        """Return this model with dynamic evaluation (`--adapt`): it learns from what it reads."""
        if isinstance(self._model, AdaptiveModel):
            return self
        run = self._source if isinstance(self._source, Run) else None
        adaptive = Model(adapting(self._model, run))
        adaptive._source = self._source
        return adaptive

    def evaluate(
        self,
        text: str,
        *,
        window: Window = None,
        stride: int | None = None,
        per: Literal["line", "document"] | None = None,
    ) -> dict[str, Any]:
        """Return the metrics that `heldout eval --json` prints for this text."""
        require_within_limits({"window": window, "stride": stride})
        require(
            per in (None, "line", "document"), f"per must be 'line' or 'document', not {per!r}."
        )
        text = normalise(text)
        if per is None:
            scores = score_text(self._model, text, window, stride)
        else:
            batches = text_segments([text], Segmentation(per), {})
            items = [segment.text or "" for batch in batches for segment in batch]
            scores = score_pooled(self._model, items, per, window, stride, whole=text)
        if self._source:
            record_if_test_text(text, self._source)
        return scores.summary()

    def score(
        self, texts: Iterable[str], *, prefix: str | Iterable[str] = "", newline: bool = True
    ) -> list[dict[str, Any]]:
        """Return a row for each string, scored alone. `prefix` is one string, or one for each."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        prefixes = [prefix] * len(texts) if isinstance(prefix, str) else list(prefix)
        require(len(prefixes) == len(texts), "Give one prefix, or as many as there are texts.")
        return self._rows(texts, prefixes, RowSettings("line", newline))

    def score_words(
        self, text: str, *, prefix: str = "", newline: bool = True, trailing_space: bool = False
    ) -> list[dict[str, Any]]:
        """Return a row for each word. `trailing_space` gives each space to the word before it."""
        settings = RowSettings("word", newline, trailing_space=trailing_space)
        return self._rows([text], [prefix], settings)

    def score_tokens(
        self, text: str, *, prefix: str = "", newline: bool = True
    ) -> list[dict[str, Any]]:
        """Return a row for each token of one string."""
        return self._rows([text], [prefix], RowSettings("token", newline))

    def _rows(
        self, texts: list[str], prefixes: list[str], settings: RowSettings
    ) -> list[dict[str, Any]]:
        scorer = RowScorer(self._model, settings, self._warned)
        segments = [
            Segment({}, normalise(text) or "\n", normalise(prefix, final_newline=False))
            for text, prefix in zip(texts, prefixes, strict=True)
        ]
        return list(scorer.rows(scorer.score(segments)))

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
        trailing_space: bool = False,
        **read_options: Any,
    ) -> Iterator[dict[str, Any]]:
        """Yield the rows of `heldout score`. `read_options` are `column` and the like."""
        require(files, "Name a file to score.")
        require(not (prefix and prefix_column), "Give prefix or prefix_column, and not both.")
        segmentation = Segmentation.of(
            per, separator, [keep] if isinstance(keep, str) else keep, prefix_column
        )
        options = schema.build(ReadOptions, read_options, "")
        inputs = Inputs.of([str(file) for file in files], options, segmentation, shard)
        scorer = RowScorer(
            self._model, RowSettings(per, newline, prefix, trailing_space), self._warned
        )
        return (row for scored in score_inputs(scorer, inputs) for row in scorer.rows(scored))

    def next(
        self, prompt: str = "", *, top: int = 10, token_healing: bool = False
    ) -> dict[str, Any]:
        """Return the likeliest next tokens, as `heldout next --json` prints them."""
        return next_tokens(self._model, normalise(prompt, final_newline=False), top, token_healing)

    def stream(self, prompt: str = "", **sampling: Any) -> Iterator[str]:
        """Yield the continuation of `prompt` piece by piece.

        The keywords are `tokens`, `temperature`, `top_k`, `top_p`, `seed`, `stop`, `token_healing`
        and `ignore_eos`, as for `heldout generate`.
        """
        sampler = Sampler(self._model, SamplingSettings(**sampling))
        return sampler.generate(normalise(prompt, final_newline=False))

    def generate(self, prompt: str = "", **sampling: Any) -> str:
        """Return the continuation of `prompt`, without the prompt. See `stream` for keywords."""
        return "".join(self.stream(prompt, **sampling))

    def samples(self, prompt: str, count: int, **sampling: Any) -> list[str]:
        """Return `count` continuations of `prompt`. See `stream` for keywords."""
        sampler, texts = Sampler(self._model, SamplingSettings(**sampling)), []
        for _ in range(count):
            sampler.reset()
            texts.append("".join(sampler.generate(normalise(prompt, final_newline=False))))
        return texts


def load(
    model: str | Path,
    *,
    device: str = "auto",
    trust_code: bool = False,
    start_token: str = "auto",
    start_token_text: str | None = None,
    special_tokens: bool = False,
) -> Model:
    """Load a run folder, or `hf:NAME_OR_FOLDER`. The keywords are the flags of `heldout eval`."""
    loaded = Model(
        load_model(
            model,
            device,
            trust_code,
            start_token,
            start_token_text=start_token_text,
            special_tokens=special_tokens,
        )
    )
    run = run_of(model)
    loaded._source = Run(run.folder.absolute()) if run else str(model)
    return loaded


def train(*overrides: str) -> Path | None:
    """Run `heldout train` in this process, and return the folder of the run or of the sweep.

    The result is None after a fast_dev_run, and on every rank but the first.
    """
    from heldout.cli import embedded

    return embedded.train([str(each) for each in overrides])


def study(
    *overrides: str | Path,
    change: str | Iterable[str] | None = None,
    across: str | Iterable[str] | None = None,
    seeds: int | None = None,
    tune: str | None = None,
    min_effect: float | None = None,
    test: bool | None = None,
    config_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Run `heldout study` in this process, and return what it prints with --json.

    The keywords are its flags, and None leaves a flag out. `tune="none"` turns tuning off.
    """
    from heldout.cli import embedded
    from heldout.cli.study import run_study

    flags: dict[str, Any] = {"seeds": seeds, "tune": tune, "min_effect": min_effect, "test": test}
    flags["config_dir"] = config_dir and str(config_dir)
    for name, given in {"changes": change, "across": across}.items():
        flags[name] = [given] if isinstance(given, str) else given and list(given)
    with embedded.in_callers_process():
        set_up_logging()
        summary = run_study([str(each) for each in overrides], flags, embedded=True).summary
    result: dict[str, Any] = json.loads(to_json(summary))
    return result


def compare(
    *runs: str | Path,
    split: str | None = None,
    baseline: str | Path | None = None,
    by: str | Sequence[str] = (),
    best_of: str | Sequence[str] = (),
    min_effect: float | None = None,
) -> dict[str, Any]:
    """Return what `heldout compare --json` prints. The keywords are that command's flags."""
    require(
        split in (None, "validation", "test"),
        f"split must be 'validation' or 'test', not {split!r}.",
    )
    options = CompareOptions(None if baseline is None else str(baseline), by, best_of, min_effect)
    result: dict[str, Any] = json.loads(to_json(as_json(compare_folders(runs, split, options))))
    return result
