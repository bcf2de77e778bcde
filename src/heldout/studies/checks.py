"""What a study checks before its first run, so that no time goes into a study that cannot end."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from heldout.config import Config
from heldout.data.corpus import Corpus
from heldout.data.texts import Split, split_texts
from heldout.runs import identity
from heldout.runs.folder import Run
from heldout.runs.migrations.study import upgrade_settings
from heldout.runs.record import FORMAT_VERSION
from heldout.runs.study_folder import StudyFolder
from heldout.scoring.statistics import MIN_TEXT_BYTES
from heldout.studies import tuning
from heldout.studies.design import Cell, Launcher, Study, key_of
from heldout.support import files
from heldout.support.errors import HeldoutError, require

_SETTINGS_FILE = "settings.json"


def check_cells(
    study: Study, cells: Sequence[Cell], folder: StudyFolder, launcher: Launcher
) -> list[Config]:
    """Return each cell's config, after checking that it can be trained and compared."""
    checked, baseline_texts = [], dict[str, object]()
    baseline_corpora: dict[str, Corpus] = {}
    for cell in cells:
        try:
            config = planned = launcher.settings(cell.overrides)
            require(config.data.path != "-", "Jobs cannot share standard input. Name a file.")
            if launcher.is_local:  # a cluster's login node may lack the hardware that jobs ask for
                corpus, planned = launcher.check(config)
                _require_one_unit(corpus, baseline_corpora.setdefault(cell.condition.name, corpus))
            key = study.key_to_tune(config)
            # What only a job can fill in is checked once the first run has ended.
            if key and key not in planned.open_keys():
                tuning.starting_value(planned.to_dict(), key)
            splits = split_texts(config.data)
            texts = {name: split.sha256 for name, split in splits.items()}
            held_out = texts["validation"], texts.get("test") if study.test else None
            require(
                baseline_texts.setdefault(cell.condition.name, held_out) == held_out,
                "Its held-out text differs from the baseline's, so their losses cannot be "
                "compared. Give the baseline and all changes the same text, with "
                "data.validation=FILE. To repeat the study on several texts, use --across.",
            )
            _require_text_to_judge(splits, "test" if study.test else "validation")
            _require_same_experiment(cell, config, texts, folder)
        except HeldoutError as error:
            raise HeldoutError(f"{cell.name}: {error}") from None
        checked.append(config)
    return checked


def record_settings(cell: Cell, config: Config) -> None:
    """Save what the cell was asked to train, before any automatic choice."""
    files.write(cell.folder / _SETTINGS_FILE, files.to_json(_experiment(config), indent=2) + "\n")


def _require_one_unit(corpus: Corpus, baseline: Corpus) -> None:
    """Different tokenizers are compared in bits per byte, which needs each to keep all the text."""
    if corpus.tokenizer.sha256 != baseline.tokenizer.sha256:
        for each in (corpus, baseline):
            text = each.splits["validation"].path.read_bytes().decode()
            require(
                each.tokenizer.is_lossless(text, each.validation),
                "Its vocabulary differs from the baseline's, and one of the two loses text, for "
                "example as <unk>, so their losses cannot be compared. Use tokenizers that can "
                "represent any text (char, bpe).",
            )


def _require_text_to_judge(splits: Mapping[str, Split], name: str) -> None:
    require(
        name in splits,
        "--test needs a test split. For your own text, start the study with "
        "data.split=[0.8,0.1,0.1] or data.test=FILE. Finished runs cannot be given one later.",
    )
    require(
        splits[name].bytes >= MIN_TEXT_BYTES,
        f"The {name} text has {splits[name].bytes:,} bytes, and an interval needs "
        f"{MIN_TEXT_BYTES:,}, so the study could give no verdict. Give more text, or hold out more "
        "with data.split.",
    )


def _experiment(config: Config) -> dict[str, Any]:
    """Return the dotted settings that decide what is learned from a given text."""
    experiment = identity.training_fingerprint(config.to_dict(), {}, {})
    del experiment["code"]
    return experiment | {"format_version": FORMAT_VERSION}


def _require_same_experiment(
    cell: Cell, config: Config, texts: Mapping[str, str], folder: StudyFolder
) -> None:
    """Refuse to reuse saved runs if their settings, text or code have changed since."""
    runs = [Run(meta.parent) for meta in sorted(cell.folder.glob("*/seed-*/meta.json"))]
    if not runs or not (cell.folder / _SETTINGS_FILE).exists():
        return
    asked, typed = _experiment(config), Study.read(folder.study_file).overrides
    saved = json.loads((cell.folder / _SETTINGS_FILE).read_bytes())
    saved = upgrade_settings(saved, asked, [key_of(each) for each in typed])
    changes = identity.describe_changes(identity.changes(saved, asked))
    for run in runs:
        splits = run.record.splits
        changes += [f"the {name} text" for name in texts if splits.get(name) != texts[name]]
        if run.record.training.code_files:  # an n-gram model has none, and needs no torch
            from heldout.training.identity import changed_code

            changes += [f"the code of {module}" for module in changed_code(run)]
    require(
        not changes,
        f"Its runs in {cell.folder} were made before these changed: "
        f"{'; '.join(dict.fromkeys(changes))}.\nName a new out=, or delete that folder to train "
        "them again.",
    )
