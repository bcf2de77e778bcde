"""`heldout eval` and `Model.evaluate`: scores a text, and saves the scores."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from heldout.analysis.comparison.equal_terms import shared_window
from heldout.analysis.comparison.scored_runs import ScoredRun, runs_and_studies_in
from heldout.analysis.evaluated_text import owner_of_split, read_files, read_split
from heldout.data import named
from heldout.data.corpus import texts_that_do_not_count
from heldout.data.documents import DocumentText
from heldout.data.reading import segments, sources
from heldout.data.reading.files import find_files
from heldout.data.reading.layouts import ReadOptions
from heldout.data.reading.text import normalise
from heldout.data.repeats import find_repeats, union
from heldout.data.settings import DataSettings
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.options import EvalOptions, ModelOptions, Split
from heldout.runs import leakage
from heldout.runs.evaluation_log import JointEvaluation, record_if_test_text
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, load_model, run_of
from heldout.runs.study_folder import StudyFolder
from heldout.runs.writing import save_evaluation
from heldout.scoring.model import Ids, LanguageModel, LogProbs
from heldout.scoring.protocol import ScoringProtocol
from heldout.scoring.scorer import (
    choose_window,
    make_scores,
    score_as_hf,
    score_sequences,
    score_text,
)
from heldout.scoring.scores import Scores, require_enough
from heldout.support import trust
from heldout.support.errors import HeldoutError, log, require


@dataclass(frozen=True)
class EvalRequest:
    """The arguments of `heldout eval`."""

    model: str
    options: EvalOptions
    loading: ModelOptions
    reading: ReadOptions = field(default_factory=ReadOptions)
    adapt: bool = False
    out: str | None = None
    command: str = ""  # as it was typed, which `out` records


def evaluate(request: EvalRequest, joint: JointEvaluation | None = None) -> dict[str, Any]:
    """Return the metrics for a request, and save the scores where they belong."""
    options, split, run = request.options, request.options.split_name, run_of(request.model)
    out = Run(Path(request.out).expanduser()) if request.out else None
    if out:
        out.require_unused()
    owner = owner_of_split(options, run)
    if options.text:
        found, model = find_files(options.text), _load_model(request, run)
        files = sources.Files(found, request.reading, chat_template=model.tokenizer.chat_template)
        text = read_files(files, options, run)
    else:
        require(request.reading == ReadOptions(), "Flags such as --column need --text FILE.")
        (text, options), model = read_split(owner, options), _load_model(request, run)
    corpus = owner.config()["data"]["name"] if owner else options.data
    is_hub_recipe = options.protocol == "hf" and str(corpus).startswith("wikitext")
    scored = DocumentText("\n\n".join(named.hub_rows(text))) if is_hub_recipe else text
    scores = _score(model, scored, options)
    scores = _with_repeats(scores, run, owner, None if options.text else split)
    record_if_test_text(text, run or request.model, split == "test", joint)
    if run and not request.adapt:
        _save_in_run(run, split, scores)
    if out:
        data = owner.record.data if owner else options.data or options.text or ""
        save_evaluation(
            out, run, scores, model=request.model, split=split, data=data, command=request.command
        )
    return scores.summary()


def evaluate_string(
    model: LanguageModel, text: str, options: EvalOptions, source: Run | str | None
) -> dict[str, Any]:
    """Return the metrics of a text in memory. A test split is recorded under `source`."""
    text = DocumentText(normalise(text))
    scores = _score(model, text, options)
    if source:
        with suppress(HeldoutError):  # a loaded model outlives its folder
            scores = _with_repeats(scores, source if isinstance(source, Run) else None)
        record_if_test_text(text, source)
    return scores.summary()


def _with_repeats(
    scores: Scores, run: Run | None, owner: Run | None = None, split: str | None = None
) -> Scores:
    """Mark what the model of `run` was trained on. A split of `owner` leaves that out.

    It leaves out the owner's repeats too, so that every model's result on it covers the same text.
    """
    if not (owner and split):  # a text or a named corpus is scored whole
        texts = leakage.texts_of(run) if run else []
        if not split:  # a short text must not cost a pass over the source of a long one
            texts = [replace(each, data=None) for each in texts]
        return scores.with_repeats(find_repeats(scores.text, texts), leave_out=False)
    saved = owner.scores(split) if owner.has_scores(split) else None
    if saved and saved.text == scores.text:  # the training text need not be at hand
        repeats = saved.repeats
    else:
        data = DataSettings(**owner.config()["data"])
        repeats = find_repeats(scores.text, texts_that_do_not_count(leakage.texts_of(owner), data))
    if run and run.folder != owner.folder:
        shared = {text.sha256 for text in leakage.texts_of(owner)}
        others = [text for text in leakage.texts_of(run) if text.sha256 not in shared]
        repeats = union([repeats, find_repeats(scores.text, others)])
    require_enough(repeats, f"The {split} text of {owner.folder}")
    return scores.with_repeats(repeats, leave_out=True)


def _load_model(request: EvalRequest, run: Run | None) -> LanguageModel:
    loading, flags = request.loading, vars(request.loading)
    if request.options.protocol == "hf":
        require(
            loading.start_token != "every" and loading.start_token_text is None,
            "--protocol hf has no start token. Leave out --start-token and --start-token-text.",
        )
        # That recipe calls the tokenizer with its defaults, which match special tokens.
        flags = flags | {"start_token": "first", "special_tokens": loading.special_tokens or None}
    model = load_model(request.model, **flags)
    model.tokenizer.skips_start &= request.options.protocol != "hf"  # which adds no start token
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
    """Return the finished runs below a folder, and of a study its final ones. A run gives None."""
    if not (found := runs_and_studies_in(Path(path).expanduser())):
        return None
    runs = [each for each in found if isinstance(each, Run)]
    for study in (each for each in found if isinstance(each, StudyFolder)):
        runs += [each.run for each in study.final_runs() if not each.has_diverged]
    for run in runs:
        if not run.finished:
            log.warning("Leaving out %s, which is unfinished.", run.folder)
    finished = [run for run in runs if run.finished and not run.is_evaluation]
    require(finished, f"There is no finished run in {path}.")
    return finished


def evaluate_together(request: EvalRequest, runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return the metrics of each run. With `--out`, each run gets a folder below that one."""
    for run in runs:  # refuse before anything is scored or recorded
        with trust.only((), str(run.folder), unless=request.loading.trust_code):
            trust.require_trusted(trust.names_in(run.model_description()))
    folder = Path(request.model).expanduser()
    joint, results = JointEvaluation.of(folder, runs), []
    for run in runs:
        name = "-".join(run.folder.relative_to(folder).parts)
        own = replace(request, model=str(run.folder), out=request.out and f"{request.out}/{name}")
        results.append({"run": own.model} | evaluate(own, joint))
    return results


def share_window(
    runs: Sequence[ScoredRun], trust_code: bool, joint: JointEvaluation | None = None
) -> None:
    """Score these runs with a window that they share, where their own would bar a verdict."""
    (window, stride), lacking = shared_window(runs)
    for each in lacking:
        log.info("Scoring %s with window %d, which all arms share.", each.name, window)
        options = EvalOptions(split=cast(Split, each.split), window=window, stride=stride)
        evaluate(EvalRequest(each.name, options, ModelOptions(trust_code=trust_code)), joint)


# Scoring the text.


def _score(model: LanguageModel, text: DocumentText, options: EvalOptions) -> Scores:
    spans = options.window, options.stride, options.batch_size
    if options.per:
        return _score_items(model, text, options)
    if options.protocol == "hf":
        return score_as_hf(model, text, *spans)
    if not options.end_token and model.tokenizer.closes_documents and text.ends:
        scores = score_text(model, text.without_ends(), *spans)
        return replace(scores, protocol=replace(scores.protocol, no_end_token=True))
    return score_text(model, text, *spans)


def _score_items(model: LanguageModel, text: DocumentText, options: EvalOptions) -> Scores:
    """Score each of the text's lines or documents alone, and join the results."""
    tokenizer = model.tokenizer
    items, source_ends = _cut_into_items(text, options, tokenizer.is_chat(text.encode()))
    if options.per == "document" and len(items) == 1:
        log.warning("The text is one document. Say what ends one with --separator REGEX.")
    sequences = tokenizer.encode_each(items) if items else []
    require(any(map(len, sequences)), "The text is empty, so there is nothing to score.")
    joined = DocumentText("".join(items), (), source_ends, _unit_ends_among(items, text))
    spans = choose_window(model, options.window, options.stride, max(map(len, sequences)))

    def score_with(model: LanguageModel) -> LogProbs:
        return np.concatenate(score_sequences(model, sequences, *spans, options.batch_size))

    # A mixture recognises its validation text by the tokens of the whole.
    saved, mixing = model.saved if isinstance(model, AdaptiveModel) else model, None
    if isinstance(saved, MixtureModel):
        mixing = saved.protocol_fields(whole := tokenizer.encode(text))["mixing"]
    if isinstance(saved, MixtureModel) and mixing == "cross-fitted":
        halves: Sequence[LanguageModel] = saved.cross_fitted_halves()
        if isinstance(model, AdaptiveModel):
            halves = [AdaptiveModel(each, model.context_model) for each in halves]
        # Each token takes the gate that was fitted without it. Items may lack the white space
        # between them, so the halves are found by the bytes that are not white space.
        starts = [each.start for each in saved.gates.half_spans(len(whole))[1:]]
        cuts = _non_space_offsets(text, tokenizer.byte_lengths(text, whole))[starts]
        byte_lengths = np.concatenate([*map(tokenizer.byte_lengths, items, sequences)])
        positions = _non_space_offsets(joined, byte_lengths)[1:]
        log_probs = np.where(np.searchsorted(cuts, positions) % 2 == 0, *map(score_with, halves))
    else:
        log_probs = score_with(model)
    parts = list(zip(items, sequences, strict=True))
    scores = make_scores(model, joined, np.concatenate(sequences), log_probs, *spans, parts)
    return replace(scores, protocol=replace(scores.protocol, per=options.per, mixing=mixing))


def _unit_ends_among(items: Sequence[str], text: DocumentText) -> Ids:
    """Return the offsets among the joined items at which the text's documents or passages end."""
    sizes, units = np.array([len(e.encode()) for e in items]), np.diff([0, *text.unit_ends])
    item_ends = _non_space_offsets("".join(items), sizes)[1:]
    last_items = np.searchsorted(item_ends, _non_space_offsets(text, units)[1:], "right") - 1
    return np.cumsum(sizes)[np.unique(last_items[last_items >= 0])]


def _non_space_offsets(text: str, byte_lengths: Ids) -> Ids:
    """Return [tokens + 1]: how many bytes before each token's start are not white space."""
    is_space = np.isin(np.frombuffer(text.encode(), np.uint8), list(b" \t\n"))
    counts = np.append(0, np.cumsum(~is_space))
    return np.take(counts, np.append(0, np.cumsum(byte_lengths, dtype=np.int64)))


def _cut_into_items(
    text: DocumentText, options: EvalOptions, has_chats: bool
) -> tuple[list[str], dict[str, int]]:
    """Return a text's lines or documents, and the byte among them at which each source ends."""

    def cut(part: DocumentText) -> list[str]:
        if has_chats and text.ends and not options.separator:  # as the template wrote each
            return [each for each, _ in part.documents() if each]
        if options.per == "document" and text.ends:
            documents = (each for each, _ in part.documents())
            return segments.trimmed_documents(documents, options.separator)
        batches = segments.text_segments([normalise(part)], options, {})
        return [segment.text for batch in batches for segment in batch if segment.text]

    if not text.sources:
        return cut(text), {}
    items, source_ends, size = [], {}, 0
    for name, part in text.by_source().items():  # no item spans two sources
        own_items = cut(part)
        items += own_items
        source_ends[name] = size = size + len("".join(own_items).encode())
    return items, source_ends
