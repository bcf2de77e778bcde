"""`heldout eval` and `Model.evaluate`: finds the text, scores it, and saves the scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from heldout.data import named
from heldout.data.documents import DocumentRecorder, DocumentText, document_unit, sources_of
from heldout.data.reading import segments, sources
from heldout.data.reading.files import find_files
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.text import normalise
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.options import EvalOptions, ModelOptions
from heldout.runs import leakage
from heldout.runs.evaluation_log import JointEvaluation, record_if_test_text
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, has_pretrained_tokenizer, load_model, run_of
from heldout.runs.migrations.data import reader_hint
from heldout.runs.study_folder import StudyFolder
from heldout.runs.writing import save_evaluation
from heldout.scoring.model import Ids, LanguageModel
from heldout.scoring.scorer import (
    choose_window,
    end_token_offsets,
    protocol_of,
    score_as_hf,
    score_sequences,
    score_text,
)
from heldout.scoring.scores import Scores, ScoringProtocol, unknown_token_totals, with_sources
from heldout.support.errors import HeldoutError, log, require
from heldout.support.machine import require_memory

_MEMORY_PER_TEXT_BYTE = 30


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `heldout eval`."""

    model: str
    options: EvalOptions
    loading: ModelOptions
    reading: ReadOptions
    adapt: bool = False
    out: str | None = None
    command: str = ""  # as it was typed, which `out` records


class _Text(NamedTuple):
    """The text to evaluate, in the forms that are needed."""

    source: str  # as training would read it, which is how a test split is recognised
    scored: str  # as the protocol scores it
    items: list[str]  # its lines or documents, under --per
    source_ends: Mapping[str, int] | None = None  # in bytes of the joined items


def evaluate(request: EvalRequest, joint: JointEvaluation | None = None) -> dict[str, Any]:
    """Return the metrics for a request, and save the scores where they belong."""
    options, split, run = request.options, request.options.split_name, run_of(request.model)
    out = Run(Path(request.out).expanduser()) if request.out else None
    if out:
        out.require_unused()
    text = _read_files(request, options.text, run) if options.text else _read_split(request, run)
    if options.per == "document" and len(text.items) == 1:
        log.warning("The text is one document. Say what ends one with --separator REGEX.")
    scores = _score(_load_model(request, run), text, options)
    record_if_test_text(text.source, run or request.model, options.split == "test", joint)
    if run:
        leakage.warn_if_trained_on(run, text.source)
        if not request.adapt:
            _save_in_run(run, split, scores)
    if out:
        data_run = _data_run(options.data) or (None if options.data or options.text else run)
        data = data_run.record.data if data_run else options.data or options.text or ""
        save_evaluation(
            out, run, scores, model=request.model, split=split, data=data, command=request.command
        )
    return scores.summary()


def evaluate_string(
    model: LanguageModel, text: str, options: EvalOptions, source: Run | str | None
) -> dict[str, Any]:
    """Return the metrics of a text in memory. A test split is recorded under `source`."""
    text = normalise(text)
    scores = _score(model, _Text(text, text, _cut_into_items(text, options)), options)
    if source:
        record_if_test_text(text, source)
    return scores.summary()


def _load_model(request: EvalRequest, run: Run | None) -> LanguageModel:
    loading = request.loading
    if request.options.protocol == "hf":
        require(
            loading.start_token != "every" and loading.start_token_text is None,
            "--protocol hf has no start token. Leave out --start-token and --start-token-text.",
        )
        # That recipe calls the tokenizer with its defaults, which match special tokens.
        special_tokens = loading.special_tokens or has_pretrained_tokenizer(request.model)
        loading = replace(loading, start_token="first", special_tokens=special_tokens)
    model = load_model(request.model, **vars(loading))
    return adapting(model, run) if request.adapt else model


def _save_in_run(run: Run, split: str, scores: Scores) -> None:
    """Save the scores in the run folder if the text is its own split, one file per protocol."""
    if not run.finished or run.record.splits.get(split) != scores.protocol.text_sha256:
        return
    own = ScoringProtocol(**run.summary()["validation"]["protocol"])
    is_own = own.label == scores.protocol.label
    name = split if is_own else f"{split}.{scores.protocol.label}"
    if run.has_scores(name):
        return
    try:
        with run.locked(wait_seconds=10):  # a job that was first has written the same scores
            (run.write_scores if is_own else run.write_other_scores)(name, scores)
    except OSError as error:
        log.warning("The scores were not saved in %s: %s.", run.folder, error.strerror)


# The runs of a study or a sweep count as one planned evaluation.


def runs_in(path: str) -> list[Run] | None:
    """Return the finished final runs of a study or a sweep, or None if `path` is neither."""
    folder = Path(path).expanduser()
    if (study := StudyFolder(folder)).exists:
        study.require_final_runs()
        runs = [each.run for each in study.final_runs() if not each.has_diverged]
    elif Run(folder).exists or not (runs := Run.all_in(folder)):
        return None
    for run in runs:
        if not run.finished:
            log.warning("Leaving out %s, which is unfinished.", run.folder)
    finished = [run for run in runs if run.finished and not run.is_evaluation]
    require(finished, f"There is no finished run in {path}.")
    return finished


def evaluate_together(request: EvalRequest, runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return the metrics of each run. With `--out`, each run gets a folder below that one."""
    folder = Path(request.model).expanduser()
    joint, results = JointEvaluation.of(folder, runs), []
    for run in runs:
        name = "-".join(run.folder.relative_to(folder).parts)
        own = replace(request, model=str(run.folder), out=request.out and f"{request.out}/{name}")
        results.append({"run": own.model} | evaluate(own, joint))
    return results


def score_test_split(study: StudyFolder) -> None:
    """Save the test scores of a study's final runs, unless they all have them already."""
    runs = runs_in(str(study.path)) if study.comparable_runs() else None
    if runs and not all(run.has_scores("test") for run in runs):
        log.info("Scoring %d runs on the test split.", len(runs))
        loading = ModelOptions(trust_code=True)  # the study has just trained with this code
        request = EvalRequest(str(study.path), EvalOptions(split="test"), loading, ReadOptions())
        evaluate_together(request, runs)


# Scoring the text.


def _score(model: LanguageModel, text: _Text, options: EvalOptions) -> Scores:
    spans = options.window, options.stride, options.batch_size
    if options.per:
        return _score_items(model, text, options)
    if options.protocol == "hf":
        return score_as_hf(model, text.scored, *spans)
    if not options.end_token and end_token_offsets(model, text.scored):
        scores = score_text(model, DocumentText(text.scored, (), sources_of(text.scored)), *spans)
        return replace(scores, protocol=replace(scores.protocol, no_end_token=True))
    return score_text(model, text.scored, *spans)


def _score_items(model: LanguageModel, text: _Text, options: EvalOptions) -> Scores:
    """Score each of the text's lines or documents alone, and join the results.

    If the whole text is a mixture's validation text, the result is cross-fitted.
    """
    texts, whole = text.items, text.scored
    tokenizer = model.tokenizer
    sequences = tokenizer.encode_each(texts) if texts else []
    require(any(map(len, sequences)), "The text is empty, so there is nothing to score.")
    tokens, lengths = np.concatenate(sequences), np.array([len(each) for each in sequences])
    window, stride = choose_window(model, options.window, options.stride, int(lengths.max()))
    content, pairs = "".join(texts).encode(), list(zip(texts, sequences, strict=True))
    byte_lengths = np.concatenate([tokenizer.byte_lengths(*pair) for pair in pairs])
    static_model = model.saved if isinstance(model, AdaptiveModel) else model
    whole_tokens = tokenizer.encode(whole) if isinstance(static_model, MixtureModel) else tokens
    protocol = protocol_of(model, content, whole_tokens, window, stride)
    models = _models_for_halves(model) if protocol.mixing == "cross-fitted" else [model]
    results = [
        np.concatenate(score_sequences(each, sequences, window, stride, options.batch_size))
        for each in models
    ]
    log_probs = results[0]
    if len(results) > 1:
        # Each token takes the gate that was fitted without it. Items may lack the white space
        # between them, so the halves are found by the bytes that are not white space.
        assert isinstance(static_model, MixtureModel)
        starts = [each.start for each in static_model.gates.half_spans(len(whole_tokens))[1:]]
        offsets = np.append(0, np.cumsum(tokenizer.byte_lengths(whole, whole_tokens), dtype=int))
        cuts = _non_space_offsets(whole.encode())[offsets[starts]]
        positions = _non_space_offsets(content)[np.cumsum(byte_lengths, dtype=np.int64)]
        log_probs = np.where(np.searchsorted(cuts, positions) % 2 == 0, *results)
    scores = Scores(
        text=content,
        log_probs=log_probs,
        byte_lengths=byte_lengths,
        lossless=all(tokenizer.is_lossless(*pair) for pair in pairs),
        protocol=replace(protocol, per=options.per),
        **unknown_token_totals(tokens, log_probs, tokenizer.unknown_id),
    )
    return with_sources(scores, text.source_ends or {}, tokens, tokenizer)


def _non_space_offsets(content: bytes) -> Ids:
    """Return, for each offset, how many bytes before it are not white space."""
    return np.append(0, np.cumsum(~np.isin(np.frombuffer(content, np.uint8), list(b" \t\n"))))


def _models_for_halves(model: LanguageModel) -> Sequence[LanguageModel]:
    """Return a mixture for each half of the validation text, with the other half's gate."""
    if isinstance(model, AdaptiveModel):
        return [AdaptiveModel(e, model.context_model) for e in _models_for_halves(model.saved)]
    assert isinstance(model, MixtureModel)
    return model.cross_fitted_halves()


# Finding the text.


def _read_files(request: EvalRequest, pattern: str, run: Run | None) -> _Text:
    options, files = request.options, sources.Files(find_files(pattern), request.reading)
    files.require_tables()
    no_text = f"{pattern} holds no text, so there is nothing to score."
    if not options.per or files.is_one_text:
        text = _read_whole(files, run.config().get("data", {}) if run else {})
        require(text, no_text)
        return _Text(text, text, _cut_into_items(text, options))
    segmentation = segments.Segmentation(options.per, options.separator)
    items = _collect_within_memory(_texts(segments.segment_groups(files, segmentation)))
    require(items, no_text)
    source = text = "".join(items)
    # Documents come without their separators and outer blank lines. A pipe cannot be read twice.
    if options.per == "document" and all(path.is_file() for path in files.files):
        source = "".join(sources.chunks_of(files))
    return _Text(source, text, items)


def _read_whole(files: sources.Files, data: Mapping[str, Any]) -> str:
    """Read the files as one text, with its documents found as the run's `data` settings say."""
    if not data.get("end_token"):
        return "".join(_collect_within_memory(sources.chunks_of(files)))
    unit = document_unit(data["split_by"], data["shuffle"])
    recorder = DocumentRecorder(files, unit, data["separator"])
    return DocumentText("".join(_collect_within_memory(sources.chunks_of(recorder))), recorder.ends)


def _read_split(request: EvalRequest, run: Run | None) -> _Text:
    require(request.reading == ReadOptions(), "Flags such as --column need --text FILE.")
    options, data_run = request.options, _data_run(request.options.data)
    corpus_name, run = (None, data_run) if data_run else (options.data, run)
    if corpus_name:
        source = named.read_split(corpus_name, options.split_name).decode()
    elif run:
        source = _run_split_text(run, options.split_name)
        is_by_document = options.per == "document" and not options.separator
        if is_by_document and (documents := _run_documents(run, options.split_name, source)):
            return documents
    else:
        raise HeldoutError("For a pretrained model, add --data NAME, --data RUN or --text FILE.")
    corpus_name = corpus_name or (run.config()["data"]["name"] if run else None)
    if options.protocol == "hf" and str(corpus_name).startswith("wikitext"):
        return _Text(source, "\n\n".join(named.hub_rows(source)), [])
    if not options.per:
        return _Text(source, source, [])
    return _cut_each_source(source, lambda text: _cut_into_items(text, options))


def _data_run(data: str | None) -> Run | None:
    """Return the run whose split `--data` asks for, unless it names a corpus."""
    if not data or data in named.CORPORA or not Path(data).expanduser().is_dir():
        return None
    return Run.open(data)


def _cut_each_source(text: str, cut: Callable[[Any], list[str]]) -> _Text:
    """Cut each of a text's sources into items by itself, so that no item spans two of them."""
    if not (isinstance(text, DocumentText) and text.sources):
        return _Text(text, text, cut(text))
    items, source_ends, size = [], {}, 0
    for name, own_text in text.by_source().items():
        own_items = cut(own_text)
        items += own_items
        source_ends[name] = size = size + sum(len(each.encode()) for each in own_items)
    return _Text(text, text, items, source_ends)


def _run_documents(run: Run, split: str, text: str) -> _Text | None:
    """Return a run's split in the documents that training found, or None if it found none."""
    data = DataSettings(**run.config()["data"])
    has_ends = isinstance(text, DocumentText) and text.ends
    # Saved scores hold the ends only if end tokens were scored. Standard input is gone by now.
    may_reread = data.name in ("custom", "hub") and "-" not in (data.path, data.validation)
    if split == "validation" and not has_ends and may_reread:
        try:
            text = _split_from_source(run, split)
        except HeldoutError:
            log.warning("The text's source is gone or changed, so documents end at blank lines.")
    if not (isinstance(text, DocumentText) and text.ends):
        return None

    def cut(own_text: DocumentText) -> list[str]:
        documents = (each for each, _ in own_text.documents())
        return segments.trimmed_documents(documents, data.separator)

    found = _cut_each_source(text, cut)
    return found if found.items else None


def _cut_into_items(text: str, options: EvalOptions) -> list[str]:
    if not options.per:
        return []
    segmentation = segments.Segmentation(options.per, options.separator)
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
    hashes = run.record.splits
    require(
        split in hashes,
        f"{run.folder} has no test split. To make one, train with data=custom data.path=FILE and "
        "data.split=[0.8,0.1,0.1] or data.test=FILE.\nFor any other file, use --text FILE.",
    )
    fix = "Put the original back, or score the file as it is now with --text FILE."
    fix += reader_hint(run)
    data = run.config()["data"]
    try:
        found = split_texts(DataSettings(**data), run.record.tables).get(split)
    except HeldoutError as error:
        raise HeldoutError(f"The {split} text cannot be read again. {error}\n{fix}") from None
    if found is None or found.sha256 != hashes[split]:
        raise HeldoutError(f"The {split} text has changed since {run.folder} was trained. {fix}")
    return found.read()
