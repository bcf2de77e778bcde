"""`heldout eval`: finds the text, scores it, and saves what should be saved."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from heldout.analysis.pooling import pool
from heldout.data import corpus, named
from heldout.data.files.finding import find_files
from heldout.data.files.options import ReadOptions
from heldout.data.files.text import normalise
from heldout.data.reading import segments, sources
from heldout.data.settings import DataSettings
from heldout.models.adaptive.model import AdaptiveModel
from heldout.runs.evaluation_log import record_test_evaluation
from heldout.runs.folder import Run
from heldout.runs.loading import load_model, run_of
from heldout.runs.record import older_reader_hint
from heldout.scoring.hf_protocol import score_as_hf
from heldout.scoring.scorer import Window, score_text
from heldout.scoring.scores import Scores, ScoringProtocol
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256
from heldout.support.machine import require_memory

_MEMORY_PER_TEXT_BYTE = 30


@dataclass(frozen=True)
class Request:
    model: str
    split: str | None
    data: str | None
    text: str | None
    reading: ReadOptions
    window: Window
    stride: int | None
    batch_size: int | None
    protocol: str
    device: str
    trust_code: bool
    out: str | None
    adapt: bool = False
    per: Literal["line", "document"] | None = None
    separator: str | None = None
    start_token: str = "auto"

    @property
    def split_name(self) -> str:
        return self.split or ("text" if self.text else "validation")


def evaluate(request: Request, command: str) -> dict[str, Any]:
    run, out = run_of(request.model), Run(Path(request.out).expanduser()) if request.out else None
    if out:
        out.require_unused()
    require(request.per or not request.separator, "--separator needs --per document.")
    require(not request.per or request.protocol != "hf", "--protocol hf takes no --per.")
    text, items = _find_items(request, run)
    is_hf = request.protocol == "hf"
    require(not is_hf or request.start_token != "every", "--protocol hf has no start token.")
    start_token = "first" if is_hf else request.start_token
    model = load_model(request.model, request.device, request.trust_code, start_token)
    model = AdaptiveModel(model) if request.adapt else model
    spans = request.window, request.stride, request.batch_size
    if request.per:
        scores = pool(model, items, request.per, *spans, whole=text)
    else:
        scores = (score_as_hf if is_hf else score_text)(model, text, *spans)
    if request.split == "test":
        model_id = run.model(lambda _, weights: sha256(weights)) if run else request.model
        record_test_evaluation(
            sha256(text.encode()),
            str(run.folder.absolute()) if run else request.model,
            model_id,
        )
    if run and not request.adapt:
        _keep_scores(run, request.split_name, scores)
    if out:
        _save(out, run, request, scores, command)
    return scores.summary()


def _find_items(request: Request, run: Run | None) -> tuple[str, list[str]]:
    """The text, and under --per its items."""
    segmentation = request.per and segments.Segmentation(request.per, request.separator)
    if request.text:
        source = sources.Files(find_files(request.text), request.reading)
        source.require_tables()
        is_cut_here = segmentation is None or source.is_one_text
        batches = (
            [] if is_cut_here or not segmentation else segments.segment_groups(source, segmentation)
        )
        parts = _gathered(sources.chunks_of(source) if is_cut_here else _texts(batches))
        require(parts, f"{request.text} holds no text, so there is nothing to score.")
        text = "".join(parts)
        if not is_cut_here:
            return text, parts
    else:
        require(request.reading == ReadOptions(), "--column and the like go with --text.")
        text = _split_text(request, run)
    return text, list(
        _texts(segments.of_text([normalise(text)], segmentation, {}))
    ) if segmentation else []


def _texts(batches: Iterable[list[segments.Segment]]) -> Iterable[str]:
    return (entry.text for batch in batches for entry in batch if entry.text)


def _split_text(request: Request, run: Run | None) -> str:
    if request.data:
        text = named.read_split(request.data, request.split_name).decode()
    elif run:
        text = _own_text(run, request.split_name)
    else:
        raise HeldoutError(
            "A pretrained model has no text of its own. Add --data NAME or --text FILE."
        )
    corpus_name = request.data or (run and run.config()["data"]["name"])
    if request.protocol == "hf" and str(corpus_name).startswith("wikitext"):
        return "\n\n".join(named.hub_rows(text))
    return text


def _gathered(parts: Iterable[str]) -> list[str]:
    chunks, size, checked = [], 0, 0
    for chunk in parts:
        chunks.append(chunk)
        size += len(chunk)
        if size > checked + 10_000_000:
            fix = "`heldout score` streams a text of any size."
            require_memory(size * _MEMORY_PER_TEXT_BYTE, "Evaluating this text as one", fix)
            checked = size
    return chunks


def _own_text(run: Run, split: str) -> str:
    require(not run.is_evaluation, f"{run.folder} holds scores from `eval --out`, and no model.")
    if split == "validation" and run.has_scores(split):
        return run.scores(split).text.decode()
    hashes = run.meta()["splits"]
    require(
        split in hashes,
        f"{run.folder} has no test split. To make one, train with data=custom data.path=FILE and "
        "data.split=[0.8,0.1,0.1] or data.test=FILE.\nFor any other file, use --text FILE.",
    )
    fix = "Put the original back, or score the file as it is now with --text FILE."
    fix += older_reader_hint(run)
    try:
        found = corpus.split_texts(DataSettings(**run.config()["data"])).get(split)
    except HeldoutError as error:
        raise HeldoutError(
            f"The {split} text is read from its source again. {error}\n{fix}"
        ) from None
    if found is None or found.sha256 != hashes[split]:
        raise HeldoutError(f"The {split} text has changed since {run.folder} was trained. {fix}")
    return found.read()


def _keep_scores(run: Run, split: str, scores: Scores) -> None:
    """Into the run folder, if this is its own text. Each protocol has a file of its own."""
    if not run.finished or run.meta()["splits"].get(split) != scores.protocol.text_sha256:
        return
    own = ScoringProtocol(**run.summary()["validation"]["protocol"])
    is_own = own.label == scores.protocol.label
    name = split if is_own else f"{split}.{scores.protocol.label}"
    try:
        if not run.has_scores(name):
            with run.locked(wait_seconds=10):
                if not run.has_scores(name):  # another job may have been first
                    (run.write_scores if is_own else run.write_other_scores)(name, scores)
    except OSError as error:
        log.warning("The scores were not saved in %s: %s.", run.folder, error.strerror)


def _save(out: Run, run: Run | None, request: Request, scores: Scores, command: str) -> None:
    with out.locked():
        out.require_unused()
        out.update_meta(
            kind="evaluation",
            status="running",
            model=request.model,
            command=command,
            split=request.split_name,
            data=request.data or request.text or (run and run.meta()["data"]),
            training=run.meta()["training"] if run else {},
            splits={"train": run.meta()["splits"]["train"]} if run else {},
        )
        out.write_config(run.config() if run else {"model": {"_target_": request.model}})
        out.write_scores(request.split_name, scores)
        out.update_meta(status="finished")
