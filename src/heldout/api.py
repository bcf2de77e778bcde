"""The public Python API: loading, scoring, generating, training and comparing."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any, Literal, cast

from heldout.analysis.comparison.compare import compare_folders
from heldout.analysis.comparison.tables import as_json
from heldout.analysis.evaluation import evaluate_string
from heldout.analysis.export import export, stamp_of
from heldout.analysis.prompts import continuations, predict_next, text_of
from heldout.analysis.rows import RowScorer
from heldout.cli.attempt import is_loop, run_attempt, with_fresh_seeds
from heldout.data.reading.chats import Chat, is_chat
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.segments import Inputs, Segment
from heldout.data.tokenizers.base import Tokenizer
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.predictor import PromptCache
from heldout.options import (
    CompareOptions,
    EvalOptions,
    ModelOptions,
    NextOptions,
    RowOptions,
    SamplingSettings,
    Split,
    StudyOptions,
)
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, load_model, run_of
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window
from heldout.support import schema
from heldout.support.errors import HeldoutError, require
from heldout.support.files import to_json


class Model:
    """A model of any kind. Get one from `load`, or as `Model(module.model)` after training."""

    def __init__(self, model: LanguageModel) -> None:
        require(
            hasattr(model, "next_log_probs"),
            f"Model takes the `.model` of a LanguageModule, not a {type(model).__name__}. To open "
            "a run, use heldout.load.",
        )
        self._model, self._warned = model, set[str]()
        # What `load` read. Test-set evaluations are logged under the run, or else the name.
        self._run: Run | None = None
        self._name: str | None = None
        self._stamp: object = None
        # Only `load` sets this: other models may learn, from training or from the prompt itself.
        self._prompts: PromptCache | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer, with `encode`, `decode`, `size` and `start_id`."""
        return self._model.tokenizer

    def export(self, format: str, out: str | Path) -> Path:
        """Write the model as `heldout export` does, and return the path."""
        return export(self._model, self._run, format, out, self._stamp)

    def adapting(self) -> "Model":
        """Return this model with dynamic evaluation (`--adapt`): it learns from what it reads."""
        if isinstance(self._model, AdaptiveModel):
            return self
        adaptive = Model(adapting(self._model, self._run))
        adaptive._run, adaptive._name = self._run, self._name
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
        options = EvalOptions(window=window, stride=stride, per=per)
        return evaluate_string(self._model, text, options, self._run or self._name)

    def score(
        self,
        texts: Iterable[str | Chat],
        *,
        prefix: str | Iterable[str | Chat] = "",
        newline: bool = True,
    ) -> list[dict[str, Any]]:
        """Return a row for each string, scored alone. `prefix` is one string, or one for each."""
        texts = _listed(texts, 1)
        prefixes = _listed(prefix, len(texts))
        require(len(prefixes) == len(texts), "Give one prefix, or as many as there are texts.")
        return self._rows(texts, prefixes, RowOptions(newline=newline))

    def score_words(
        self, text: str, *, prefix: str = "", newline: bool = True, trailing_space: bool = False
    ) -> list[dict[str, Any]]:
        """Return a row for each word. `trailing_space` gives each space to the word before it."""
        options = RowOptions(per="word", newline=newline, trailing_space=trailing_space)
        return self._rows([text], [prefix], options)

    def score_tokens(
        self, text: str, *, prefix: str = "", newline: bool = True
    ) -> list[dict[str, Any]]:
        """Return a row for each token of one string."""
        return self._rows([text], [prefix], RowOptions(per="token", newline=newline))

    def _rows(
        self, texts: list[str | Chat], prefixes: list[str | Chat], options: RowOptions
    ) -> list[dict[str, Any]]:
        scorer = RowScorer(self._model, options, self._warned)
        segments = [
            Segment({}, text_of(self._model, text, False) or "\n", text_of(self._model, prefix))
            for text, prefix in zip(texts, prefixes, strict=True)
        ]
        return list(scorer.rows(*scorer.score(segments))) if segments else []

    def score_files(self, *files: str | Path, **flags: Any) -> Iterator[dict[str, Any]]:
        """Yield the rows of `heldout score`.

        The keywords are its flags, such as `per`, `keep`, `group`, `newline` and `column`.
        """
        require(files, "Name a file to score.")
        own = {each.name: flags.pop(each.name) for each in fields(RowOptions) if each.name in flags}
        options, reading = RowOptions(**own), schema.build(ReadOptions, flags)
        inputs = Inputs.of([str(file) for file in files], options, reading)
        scorer = RowScorer(self._model, options, self._warned)
        return chain.from_iterable(scorer.row_batches(inputs))

    def next(
        self,
        prompt: str | Chat = "",
        *,
        top: int = 10,
        token_healing: bool | None = None,
        words: bool = False,
    ) -> dict[str, Any]:
        """Return the likeliest next tokens or whole words, as `heldout next --json` prints them."""
        options = NextOptions(top, token_healing, words)
        return predict_next(self._prompts or PromptCache(self._model), prompt, options)

    def stream(self, prompt: str | Chat = "", **sampling: Any) -> Iterator[str]:
        """Yield the continuation of `prompt` piece by piece.

        The keywords are `tokens`, `temperature`, `top_k`, `top_p`, `seed`, `stop`, `token_healing`
        and `ignore_eos`, as for `heldout generate`.
        """
        return next(continuations(self._model, prompt, _settings(sampling)))

    def generate(self, prompt: str | Chat = "", **sampling: Any) -> str:
        """Return the continuation of `prompt`, without the prompt. See `stream` for keywords."""
        return "".join(self.stream(prompt, **sampling))

    def samples(self, prompt: str | Chat, count: int, **sampling: Any) -> list[str]:
        """Return `count` continuations of `prompt`. See `stream` for keywords."""
        schema.check(count, schema.NonNegativeInt, "--samples")
        samples = continuations(self._model, prompt, _settings(sampling), count)
        return ["".join(pieces) for pieces in samples]


def _settings(sampling: dict[str, Any]) -> SamplingSettings:
    names = [each.name for each in fields(SamplingSettings)]
    for unknown in sampling.keys() - names:
        raise HeldoutError(schema.unknown_key(unknown, names, ""))
    return SamplingSettings(**sampling)


def load(
    model: str | Path,
    *,
    device: str = "auto",
    trust_code: bool = False,
    start_token: Literal["auto", "every", "first"] = "auto",
    start_token_text: str | None = None,
    special_tokens: bool = False,
) -> Model:
    """Load a run folder, a .ckpt file or `hf:NAME`. The keywords are `heldout eval`'s flags."""
    options = ModelOptions(device, trust_code, start_token, start_token_text, special_tokens)
    run = run_of(str(model))
    is_as_saved = options == ModelOptions(device, trust_code)
    stamp = stamp_of(run) if is_as_saved else None  # before reading, which a writer may overtake
    loaded = Model(load_model(str(model), **vars(options)))
    loaded._run, loaded._name, loaded._stamp = run and Run(run.folder.absolute()), str(model), stamp
    loaded._prompts = PromptCache(loaded._model)
    return loaded


def train(*overrides: str) -> Path | None:
    """Run `heldout train` in this process, and return the folder of the run or of the sweep.

    The result is None after a fast_dev_run, and on every rank but the first.
    """
    from heldout.cli import embedded

    return embedded.train([*map(str, overrides)])


def study(
    *overrides: str | Path,
    change: str | Sequence[str] | None = None,
    across: str | Sequence[str] | None = None,
    ladder: str | Sequence[str] | None = None,
    seeds: int | None = None,
    tune: str | Sequence[str] | None = None,
    min_effect: float | None = None,
    test: bool | None = None,
    config_dir: str | Path | None = None,
) -> dict[str, Any]:
    """Run `heldout study` in this process, and return what it prints with --json.

    The keywords are its flags, and None leaves a flag out. `tune="none"` turns tuning off.
    """
    from heldout.cli import embedded
    from heldout.cli.study import run_study

    flags: Any = {"change": change, "across": across, "ladder": ladder, "tune": tune}
    flags["config_dir"] = None if config_dir is None else str(config_dir)
    options = StudyOptions(seeds=seeds, test=test, min_effect=min_effect, **flags)
    with embedded.in_callers_process():
        return _as_printed(run_study([*map(str, overrides)], options).summary)


def attempt(folder: str | Path, *overrides: str, note: str = "") -> dict[str, Any]:
    """Run `heldout try` in this process, and return what it prints with --json."""
    from heldout.cli import embedded

    require(isinstance(note, str), "note takes a string.")
    with embedded.in_callers_process():
        return _as_printed(run_attempt(str(folder), [*map(str, overrides)], note))


def compare(
    *runs: str | Path,
    split: Split | None = None,
    baseline: str | Path | None = None,
    by: str | Sequence[str] = (),
    best_of: str | Sequence[str] = (),
    min_effect: float | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Return what `heldout compare --json` prints. The keywords are that command's flags."""
    schema.check(split, Split | None, "split")
    named = None if baseline is None else str(baseline)
    options = CompareOptions(named, by, best_of, min_effect=min_effect)
    if any(map(is_loop, runs)):  # its total gain may need training
        from heldout.cli import embedded

        with embedded.in_callers_process():
            runs = tuple(with_fresh_seeds(each, split, trust_code) for each in runs)
    return _as_printed(as_json(compare_folders(runs, split, options)))


def _listed(texts: str | Iterable[str | Chat], count: int) -> list[str | Chat]:
    """Return the texts as a list. A single one stands for `count` copies."""
    is_single = isinstance(texts, str) or not isinstance(texts, Iterable)
    is_single = is_single or (is_chat(texts) and texts != [])
    return [cast(str, texts)] * count if is_single else list(texts)


def _as_printed(result: Any) -> dict[str, Any]:
    """Return a result as a script reads it from --json, where an infinite number is null."""
    return dict(json.loads(to_json(result)))
