"""What a study checks before its first run, so that no time goes into a study that cannot end."""

import json
from collections.abc import Sequence
from pathlib import Path

from heldout.data.corpus import Corpus
from heldout.runs import identity
from heldout.runs.code_hashes import hash_modules
from heldout.runs.study_folder import StudyFolder
from heldout.scoring.statistics import MIN_TEXT_BYTES
from heldout.studies import tuning
from heldout.studies.design import Cell, Launcher, Setup, Study, key_of, merged
from heldout.studies.ladder import grown_cells
from heldout.support import files, user_code
from heldout.support.errors import HeldoutError, require
from heldout.training.jobs import train
from heldout.training.records.input_hashes import (
    Inputs,
    changed_inputs,
    code_in,
    inputs_of,
    recorded_inputs,
    require_unchanged,
)


def check_cells(
    study: Study, cells: Sequence[Cell], folder: StudyFolder, launcher: Launcher
) -> list[Setup]:
    """Return each cell's setup, after checking that it can be trained and compared."""
    setups, starts, baselines = [], [], dict[str, Corpus]()
    ladder = grown_cells(cells, launcher)
    for cell in cells:
        try:
            grown, work = next(ladder) if study.ladder else ([], 1.0)
            job = launcher.job(merged(cell.overrides, grown))
            config = planned = job.config
            require(config.data.path != "-", "Jobs cannot share standard input. Name a file.")
            require(config.seed + study.seeds < 2**32, "Its seeds are too large. Lower `seed`.")
            if launcher.is_local:
                corpus, planned = train.check(job)
            else:  # a cluster's login node may lack the hardware that jobs ask for
                corpus = train.with_corpus(job)[1]
            _require_verdict(corpus, baselines.setdefault(cell.condition.name, corpus), study.test)
            begun_with = _begun_with(cell)
            settings = identity.training_fingerprint(config.to_dict(), {}, {})
            del settings["code"]  # it is among the inputs
            setup = Setup(
                overrides=cell.overrides,
                directory=str(Path.cwd()),
                inputs=dict(inputs_of(config, corpus.splits, begun_with)),
                grown=grown,
                work=work,
                **json.loads(files.to_json(settings)),
            )
            # What only a job can fill in is checked once the first run has ended.
            starts.append(planned.values() | dict.fromkeys(planned.open_keys(), 1))
            if cell.runs:
                _require_same_experiment(cell, setup, begun_with, folder)
        except HeldoutError as error:
            raise HeldoutError(f"{cell.name[:80]}: {error}") from None
        setups.append(setup)
    for key in study.tuned_keys(setups):
        tuning.require_tunable(key, starts)
    return setups


def _require_verdict(corpus: Corpus, baseline: Corpus, uses_test: bool) -> None:
    """Refuse a text or a tokenizer on which an arm could not be compared with the baseline."""
    for name in ("validation", "test") if uses_test else ("validation",):
        require(
            name in corpus.splits,
            "--test needs a test split. For your own text, start the study with "
            "data.split=[0.8,0.1,0.1] or data.test=FILE. Finished runs cannot be given one later.",
        )
        require(
            corpus.splits[name].sha256 == baseline.splits[name].sha256,
            "Its held-out text differs from the baseline's, so their losses cannot be compared. "
            "Give the baseline and all changes the same text, with data.validation=FILE. To add "
            "training text, give it as a source with split=[1,0]. To repeat the study on several "
            "texts, use --across.",
        )
    require(
        (size := corpus.splits[name].bytes) >= MIN_TEXT_BYTES,
        f"The {name} text has {size:,} bytes, and an interval needs {MIN_TEXT_BYTES:,}, so the "
        "study could give no verdict. Give more text, or hold out more with data.split.",
    )
    # Different tokenizers are compared in bits per byte, which needs each to keep all the text.
    # Words that were found in the same way are compared on those that both vocabularies have.
    settings = corpus.tokenizer_settings
    are_words = settings.kind == "word" and settings == baseline.tokenizer_settings
    if corpus.tokenizer.sha256 != baseline.tokenizer.sha256 and not are_words:
        for each in (corpus, baseline):
            text = each.splits["validation"].path.read_bytes().decode()
            require(
                each.tokenizer.is_lossless(text, each.validation),
                "Its vocabulary differs from the baseline's, and one of the two loses text, for "
                "example as <unk>, so their losses cannot be compared. Use tokenizers that can "
                "represent any text (char, bpe).",
            )


def _begun_with(cell: Cell) -> Inputs:
    """Return the inputs that were fixed for a cell's runs, with those that only a run can see."""
    runs, saved = cell.runs, cell.read_setup()
    recorded = {key: digest for run in runs for key, digest in recorded_inputs(run).items()}
    return recorded | (saved.inputs if runs and saved else {})


def _require_same_experiment(cell: Cell, now: Setup, inputs: Inputs, folder: StudyFolder) -> None:
    """Refuse to add to saved runs if their settings or their inputs have changed since."""
    typed = [key_of(each) for each in Study.read(folder.study_file).overrides]
    saved = cell.read_setup(now.settings, typed) or now
    changed = identity.changes(saved.settings, now.settings)
    if "parent" in inputs:  # it counts by its content, so it may have moved
        changed.pop("init_from", None)
    listed = [*identity.describe_changes(changed), *changed_inputs(inputs, now.inputs)]
    require_unchanged(listed, "the study", _move_aside([cell]))


def edited_files(cell: Cell) -> dict[str, str]:
    """Return the file of each module that is here, but not as it was when the cell was set up."""
    fixed = code_in(_begun_with(cell) or (setup.inputs if (setup := cell.read_setup()) else {}))
    edited = (name for name, now in hash_modules(fixed).items() if fixed.get(name, now) != now)
    return {name: own.path for name in edited if (own := user_code.original_of(name))}


def require_same_code(cells: Sequence[Cell], advice: str) -> None:
    """Refuse to add to runs whose code has been edited. This imports none of it."""
    edited = [(cell, found) for cell in cells if cell.runs and (found := edited_files(cell))]
    listed = {f"the code of {name} ({e[name]})" for _, e in edited for name in e}
    arms = _move_aside([cell for cell, _ in edited])
    require_unchanged(sorted(listed), "the study", f"{arms} {advice}")


def _move_aside(cells: Sequence[Cell]) -> str:
    folders = ", ".join(str(each.folder) for each in cells)
    return f"To keep the other arms, move {folders} out of the study, and continue."
