"""`heldout eval`: finds the text, scores it, and saves what should be saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.data import corpus, named, sources
from heldout.data.settings import DataSettings
from heldout.models.adapting import AdaptingModel
from heldout.runs.folder import Run
from heldout.runs.loading import load_model, run_of
from heldout.runs.looks import record_look
from heldout.scoring.hf_protocol import score_as_hf
from heldout.scoring.scorer import Window, score_text
from heldout.scoring.scores import Scores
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
    column: str | None
    encoding: str | None
    window: Window
    stride: int | None
    batch_size: int | None
    protocol: str
    device: str
    trust_code: bool
    out: str | None
    adapt: bool = False

    @property
    def split_name(self) -> str:
        return self.split or ("text" if self.text else "validation")


def evaluate(request: Request, command: str) -> dict[str, Any]:
    run, out = run_of(request.model), Run(Path(request.out).expanduser()) if request.out else None
    if out:
        out.require_unused()
    text = _find_text(request, run)
    model = load_model(request.model, request.device, request.trust_code)
    model = AdaptingModel(model) if request.adapt else model
    scorer = score_as_hf if request.protocol == "hf" else score_text
    scores = scorer(model, text, request.window, request.stride, request.batch_size)
    if request.split == "test":
        model_id = run.model(lambda _, weights: sha256(weights)) if run else request.model
        record_look(
            scores.protocol.text_sha256,
            str(run.folder.absolute()) if run else request.model,
            model_id,
        )
        if run and not request.adapt:
            _keep_test_scores(run, scores)
    if out:
        _save(out, run, request, scores, command)
    return scores.summary()


def _find_text(request: Request, run: Run | None) -> str:
    if request.text:
        source = sources.Files(sources.find_files(request.text), request.column, request.encoding)
        return _whole_text(source)
    require(not request.column and not request.encoding, "--column and --encoding go with --text.")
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


def _whole_text(source: sources.Source) -> str:
    chunks, size, checked = [], 0, 0
    for chunk in sources.chunks_of(source):
        chunks.append(chunk)
        size += len(chunk)
        if size > checked + 10_000_000:
            fix = "`heldout score` streams a text of any size."
            require_memory(size * _MEMORY_PER_TEXT_BYTE, "Evaluating this text as one", fix)
            checked = size
    return "".join(chunks)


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
    try:
        found = corpus.split_texts(DataSettings(**run.config()["data"])).get(split)
    except HeldoutError as error:
        raise HeldoutError(
            f"The {split} text is read from its source again. {error}\n{fix}"
        ) from None
    if found is None or found.sha256 != hashes[split]:
        raise HeldoutError(f"The {split} text has changed since {run.folder} was trained. {fix}")
    return found.read()


def _keep_test_scores(run: Run, scores: Scores) -> None:
    """Into the run folder, if this is its own test text, scored as its validation text was."""
    protocol = scores.protocol
    if not run.finished or run.meta()["splits"].get("test") != protocol.text_sha256:
        return
    own = run.summary()["validation"]["protocol"]
    if any(own[key] != getattr(protocol, key) for key in ("window", "stride", "name")):
        return
    try:
        with run.locked(wait_seconds=10):
            if not run.has_scores("test"):
                run.write_scores("test", scores)
    except OSError as error:
        log.warning("The test scores were not saved in %s: %s.", run.folder, error.strerror)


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
