"""`heldout eval`: finds the text, scores it, and saves the scores."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from heldout.analysis.per_item import score_pooled
from heldout.data import named
from heldout.data.documents import DocumentRecorder, DocumentText, document_unit, sources_of
from heldout.data.files.finding import find_files
from heldout.data.files.options import ReadOptions
from heldout.data.files.text import normalise
from heldout.data.reading import segments, sources
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.runs import leakage
from heldout.runs.evaluation_log import JointEvaluation, record_if_test_text
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, has_pretrained_tokenizer, load_model, run_of
from heldout.runs.record import older_reader_hint
from heldout.scoring.hf_protocol import score_as_hf
from heldout.scoring.model import LanguageModel
from heldout.scoring.scorer import Window, end_token_offsets, score_text
from heldout.scoring.scores import Scores, ScoringProtocol
from heldout.support.errors import HeldoutError, log, require
from heldout.support.machine import require_memory

_MEMORY_PER_TEXT_BYTE = 30


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `heldout eval`."""

    model: str
    split: str | None
    data: str | None
    text: str | None
    read_options: ReadOptions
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
    start_token_text: str | None = None
    special_tokens: bool = False
    no_end_token: bool = False

    @property
    def data_run(self) -> Run | None:
        """The run whose split `--data` asks for, unless it names a corpus."""
        if not self.data or self.data in named.CORPORA or not Path(self.data).expanduser().is_dir():
            return None
        return Run.open(self.data)

    @property
    def split_name(self) -> str:
        return self.split or ("text" if self.text else "validation")


class _EvalText(NamedTuple):
    """The text to evaluate, in the forms that are needed."""

    source: str  # as training would read it, which is how a test split is recognised
    scored: str  # as the protocol scores it
    items: list[str]  # its lines or documents, under --per
    source_ends: Mapping[str, int] | None = None  # in bytes of the joined items


def evaluate(
    request: EvalRequest, command: str, joint: JointEvaluation | None = None
) -> dict[str, Any]:
    """Return the metrics for a request. `command` is saved with `--out`, to reproduce them."""
    run, out = run_of(request.model), Run(Path(request.out).expanduser()) if request.out else None
    if out:
        out.require_unused()
    require(request.per or not request.separator, "--separator needs --per document.")
    is_hf = request.protocol == "hf"
    require(
        not (is_hf and request.per),
        "--protocol hf cannot be combined with --per. Leave one of them out.",
    )
    require(
        not is_hf or (request.start_token != "every" and request.start_token_text is None),
        "--protocol hf has no start token. Leave out --start-token and --start-token-text.",
    )
    text = _read_files(request, request.text, run) if request.text else _read_split(request, run)
    if request.per == "document" and len(text.items) == 1:
        log.warning(
            "The text is one document, so --per document scores it whole. Say what ends a "
            "document with --separator REGEX, or use --per line."
        )
    model = _load_model(request)
    spans = request.window, request.stride, request.batch_size
    if request.per:
        scores = score_pooled(
            model, text.items, request.per, *spans, whole=text.scored, source_ends=text.source_ends
        )
    elif is_hf:
        scores = score_as_hf(model, text.scored, *spans)
    elif request.no_end_token and end_token_offsets(model, text.scored):
        scores = score_text(model, DocumentText(text.scored, (), sources_of(text.scored)), *spans)
        scores = replace(scores, protocol=replace(scores.protocol, no_end_token=True))
    else:
        scores = score_text(model, text.scored, *spans)
    record_if_test_text(text.source, run or request.model, request.split == "test", joint)
    if run:
        leakage.warn_if_trained_on(run, text.source)
        if not request.adapt:
            _save_in_run(run, request.split_name, scores)
    if out:
        _save_to_out(out, run, request, scores, command)
    return scores.summary()


def _load_model(request: EvalRequest) -> LanguageModel:
    is_hf = request.protocol == "hf"
    # The Hugging Face recipe calls the tokenizer with its defaults, which match special tokens.
    special_tokens = request.special_tokens or (is_hf and has_pretrained_tokenizer(request.model))
    model = load_model(
        request.model,
        request.device,
        request.trust_code,
        "first" if is_hf else request.start_token,
        start_token_text=request.start_token_text,
        special_tokens=special_tokens,
    )
    return adapting(model, run_of(request.model)) if request.adapt else model


def _read_files(request: EvalRequest, pattern: str, run: Run | None) -> _EvalText:
    files = sources.Files(find_files(pattern), request.read_options)
    files.require_tables()
    no_text = f"{pattern} holds no text, so there is nothing to score."
    if not request.per or files.is_one_text:
        text = _read_whole(files, run.config().get("data", {}) if run else {})
        require(text, no_text)
        return _EvalText(text, text, _cut_into_items(request, text))
    segmentation = segments.Segmentation(request.per, request.separator)
    items = _collect_within_memory(_texts(segments.segment_groups(files, segmentation)))
    require(items, no_text)
    source = text = "".join(items)
    # Documents come without their separators and outer blank lines. A pipe cannot be read twice.
    if request.per == "document" and all(path.is_file() for path in files.files):
        source = "".join(sources.chunks_of(files))
    return _EvalText(source, text, items)


def _read_whole(files: sources.Files, data: Mapping[str, Any]) -> str:
    """Read the files as one text, with its documents found as the run's `data` settings say."""
    if not data.get("end_token"):
        return "".join(_collect_within_memory(sources.chunks_of(files)))
    unit = document_unit(data["split_by"], data["shuffle"])
    recorder = DocumentRecorder(files, unit, data["separator"])
    return DocumentText("".join(_collect_within_memory(sources.chunks_of(recorder))), recorder.ends)


def _read_split(request: EvalRequest, run: Run | None) -> _EvalText:
    require(
        request.read_options == ReadOptions(),
        "Options for reading files, such as --column, apply only to --text. Leave them out, or "
        "add --text FILE.",
    )
    corpus_name = None if request.data_run else request.data
    run = request.data_run or run
    if corpus_name:
        require(
            corpus_name in named.CORPORA,
            f"There is no corpus {corpus_name}, and no run folder of that name. Choose from "
            f"{', '.join(named.CORPORA)}, or score a file with --text FILE.",
        )
        source = named.read_split(corpus_name, request.split_name).decode()
    elif run:
        source = _run_split_text(run, request.split_name)
        is_by_document = request.per == "document" and not request.separator
        if is_by_document and (documents := _run_documents(run, request.split_name, source)):
            return documents
    else:
        raise HeldoutError(
            "A pretrained model has no text of its own. Add --data NAME, --data RUN or --text FILE."
        )
    corpus_name = corpus_name or (run.config()["data"]["name"] if run else None)
    if request.protocol == "hf" and str(corpus_name).startswith("wikitext"):
        return _EvalText(source, "\n\n".join(named.hub_rows(source)), [])
    if not request.per:
        return _EvalText(source, source, [])
    return _cut_each_source(source, lambda text: _cut_into_items(request, text))


def _cut_each_source(text: str, cut: Callable[[Any], list[str]]) -> _EvalText:
    """Cut each of a text's sources into items by itself, so that no item spans two of them."""
    if not (isinstance(text, DocumentText) and text.sources):
        return _EvalText(text, text, cut(text))
    items, source_ends, size = [], {}, 0
    for name, own_text in text.by_source().items():
        own_items = cut(own_text)
        items += own_items
        source_ends[name] = size = size + sum(len(each.encode()) for each in own_items)
    return _EvalText(text, text, items, source_ends)


def _run_documents(run: Run, split: str, text: str) -> _EvalText | None:
    """Return a run's split in the documents that training found, or None if it found none."""
    data = DataSettings(**run.config()["data"])
    has_ends = isinstance(text, DocumentText) and text.ends
    # Saved scores hold the ends only if end tokens were scored. Standard input is gone by now.
    may_reread = data.name in ("custom", "hub") and "-" not in (data.path, data.validation)
    if split == "validation" and not has_ends and may_reread:
        try:
            text = _split_from_source(run, split)
        except HeldoutError:
            log.warning(
                "The source of the validation text is gone or has changed, so its records and "
                "files cannot be told apart. Documents end at blank lines instead."
            )
    if not (isinstance(text, DocumentText) and text.ends):
        return None

    def cut(own_text: DocumentText) -> list[str]:
        documents = (each for each, _ in own_text.documents())
        return segments.trimmed_documents(documents, data.separator)

    found = _cut_each_source(text, cut)
    return found if found.items else None


def _cut_into_items(request: EvalRequest, text: str) -> list[str]:
    if not request.per:
        return []
    segmentation = segments.Segmentation(request.per, request.separator)
    return list(_texts(segments.text_segments([normalise(text)], segmentation, {})))


def _texts(batches: Iterable[list[segments.Segment]]) -> Iterable[str]:
    return (segment.text for batch in batches for segment in batch if segment.text)


def _collect_within_memory(parts: Iterable[str]) -> list[str]:
    chunks, size, checked = [], 0, 0
    for chunk in parts:
        chunks.append(chunk)
        size += len(chunk)
        if size > checked + 10_000_000:
            fix = "`heldout score` streams a text of any size."
            require_memory(size * _MEMORY_PER_TEXT_BYTE, "Evaluating this text in one piece", fix)
            checked = size
    return chunks


def _run_split_text(run: Run, split: str) -> str:
    """Return one of a run's own splits, after checking that its text has not changed."""
    require(not run.is_evaluation, f"{run.folder} holds scores from `eval --out`, and no model.")
    if split == "validation" and run.has_scores(split):
        return run.scores(split).scored_text()
    return _split_from_source(run, split)


def _split_from_source(run: Run, split: str) -> str:
    hashes = run.meta()["splits"]
    require(
        split in hashes,
        f"{run.folder} has no test split. To make one, train with data=custom data.path=FILE and "
        "data.split=[0.8,0.1,0.1] or data.test=FILE.\nFor any other file, use --text FILE.",
    )
    fix = "Put the original back, or score the file as it is now with --text FILE."
    fix += older_reader_hint(run)
    data = run.config()["data"]
    try:
        found = split_texts(DataSettings(**data)).get(split)
    except HeldoutError as error:
        raise HeldoutError(
            f"The {split} text is read from its source again. {error}\n{fix}"
        ) from None
    if found is None or found.sha256 != hashes[split]:
        raise HeldoutError(f"The {split} text has changed since {run.folder} was trained. {fix}")
    return found.read()


def _save_in_run(run: Run, split: str, scores: Scores) -> None:
    """Save the scores in the run folder if the text is its own split, one file per protocol."""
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


def _save_to_out(
    out: Run, run: Run | None, request: EvalRequest, scores: Scores, command: str
) -> None:
    """Write the folder of `--out`, which `compare` and `report` take like a run."""
    data = request.data_run.meta()["data"] if request.data_run else request.data
    with out.locked():
        out.require_unused()
        out.update_meta(
            kind="evaluation",
            status="running",
            model=request.model,
            command=command,
            working_directory=str(Path.cwd()),
            split=request.split_name,
            data=data or request.text or (run and run.meta()["data"]),
            training=run.meta()["training"] if run else {},
            splits={"train": run.meta()["splits"]["train"]} if run else {},
        )
        out.write_config(run.config() if run else {"model": {"_target_": request.model}})
        out.write_scores(request.split_name, scores)
        if run:
            leakage.record_evaluation(out, run)
        out.update_meta(status="finished")
