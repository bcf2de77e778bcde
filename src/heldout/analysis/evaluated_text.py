"""Finds the text that `eval` scores: files, a named corpus, or the split of a run."""

from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from heldout.data import named
from heldout.data.documents import DocumentText, document_unit, marked
from heldout.data.reading import sources
from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts
from heldout.options import EvalOptions
from heldout.runs import moved
from heldout.runs.folder import Run
from heldout.runs.migrations.tables import recover_tables
from heldout.support.errors import HeldoutError, log, require
from heldout.support.machine import require_memory

_MEMORY_PER_TEXT_BYTE = 30


def read_files(files: sources.Files, options: EvalOptions, run: Run | None) -> DocumentText:
    """Read files as one text, with the ends of its documents if those will be needed."""
    data = run.config().get("data", {}) if run and not options.per else {}
    unit, separator, is_one_text = None, None, files.is_one_text
    if data.get("end_token"):  # the model closes documents, which are found as in its training
        unit, separator = document_unit(data["split_by"], data["shuffle"]), data["separator"]
    unit = unit or (None if is_one_text else "document")  # each record or file is one
    chunks, ends, size, checked = [], [], 0, 0
    for part in chain.from_iterable(files.by_file()):
        for chunk, ends_unit in marked(part, unit, separator, is_one_text):
            chunks.append(chunk)
            size += len(chunk)
            if ends_unit:
                ends.append(size)
            if size > checked + 10_000_000:
                what, checked = "Evaluating this text in one piece", size
                fix = "`heldout score` streams a text of any size."
                require_memory(size * _MEMORY_PER_TEXT_BYTE, what, fix)
    require(size, f"{options.text} holds no text, so there is nothing to score.")
    text = "".join(chunks)
    ends = ends if options.per != "line" or all(map(files.is_table, files.files)) else []
    sizes = [len(text[start:end].encode()) for start, end in pairwise([0, *ends])]
    return DocumentText(text, ends, unit_ends=np.cumsum(sizes))


def owner_of_split(options: EvalOptions, run: Run | None) -> Run | None:
    """Return the run whose split is to be scored, or None for files and for a named corpus."""
    if not options.data:
        return None if options.text else run
    if options.data in named.CORPORA:
        return None
    require(
        Path(options.data).expanduser().is_dir(),
        f"--data takes a run's folder or one of {', '.join(named.CORPORA)}, and not "
        f"{options.data}. To score a file, use --text FILE.",
    )
    return Run.open(options.data)


def read_split(run: Run | None, options: EvalOptions) -> tuple[DocumentText, EvalOptions]:
    """Return a split of this run or of `--data`, and the options that find its documents."""
    split = options.split_name
    if not run:
        require(options.data, "Only a run has splits. Add --data NAME, --data RUN or --text FILE.")
        return DocumentText(named.read_split(str(options.data), split).decode()), options
    require(not run.is_evaluation, f"{run.folder} holds scores from `eval --out`, and no model.")
    run.require_whole("Name a text, with --text FILE, --data NAME or --data RUN.")
    is_saved = split == "validation" and run.has_scores(split)
    text = run.scores(split).scored_text() if is_saved else _split_from_source(run, split)
    if options.per != "document":
        return text, options
    if options.separator:
        return text.without_ends(), options
    # Saved scores hold the ends only if end tokens were scored. Standard input is gone by now.
    data = DataSettings(**run.config()["data"])
    may_reread = data.name in ("custom", "hub") and "-" not in (data.path, data.validation)
    if is_saved and may_reread and not text.ends:
        try:
            text = _split_from_source(run, split)
        except HeldoutError:
            log.warning("The text's source is gone or changed, so documents end at blank lines.")
    return text, replace(options, separator=data.separator) if text.ends else options


def _split_from_source(run: Run, split: str) -> DocumentText:
    hashes = run.record.splits
    require(
        split in hashes,
        f"{run.folder} has no test split. To make one, train with data=custom data.path=FILE and "
        "data.split=[0.8,0.1,0.1] or data.test=FILE.\nFor any other file, use --text FILE.",
    )
    fix = "Put the original back, or score the file as it is now with --text FILE."
    try:
        data = DataSettings(**moved.data_of(run, split))
        tables = run.record.tables or recover_tables(run.record, data, split)
        found = split_texts(data, tables).get(split)
    except HeldoutError as error:
        raise HeldoutError(f"The {split} text cannot be read again. {error}\n{fix}") from None
    if found is None or found.sha256 != hashes[split]:
        raise HeldoutError(f"The {split} text has changed since {run.folder} was trained. {fix}")
    return found.read()
