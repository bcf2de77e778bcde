"""What a study checks before its first run, so that no time goes into a study that cannot end."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from heldout.data.corpus import Corpus
from heldout.data.texts import Split, split_texts
from heldout.runs import record
from heldout.runs.folder import Run
from heldout.runs.module_hashes import add_with_imports
from heldout.scoring import statistics
from heldout.studies.design import Cell, Study
from heldout.studies.jobs import Launcher
from heldout.support import files, schema
from heldout.support.errors import HeldoutError, require
from heldout.training import train
from heldout.training.config.settings import Settings

_SETTINGS_FILE = "settings.json"
# Other settings that start as a whole number, such as a width, stay one while they are tuned.
_REAL_NUMBERS = re.compile(r"lr_scale|.*[._](lr|weight_decay|gradient_clip_val)")
_MIN_BYTES = statistics.MIN_BLOCKS * statistics.MIN_BLOCK_BYTES


def check_cells(study: Study, cells: Sequence[Cell], launcher: Launcher) -> list[Settings]:
    """Return each cell's settings, after checking that it can be trained and compared."""
    checked, baseline_texts = [], dict[str, object]()
    baseline_corpora: dict[str, Corpus] = {}
    for cell in cells:
        with _naming(cell):
            settings = launcher.settings(cell.overrides)
            require(settings.data.path != "-", "Jobs cannot share standard input. Name a file.")
            if study.tuned_key and is_tuned(study, settings):
                own_value(settings.to_config(), study.tuned_key)
            if launcher.is_local:  # a cluster's login node may lack the hardware that jobs ask for
                corpus = train.check(settings)
                _require_one_unit(corpus, baseline_corpora.setdefault(cell.condition.name, corpus))
            splits = split_texts(settings.data)
            texts = {name: split.sha256 for name, split in splits.items()}
            held_out = texts["validation"], texts.get("test") if study.test else None
            require(
                baseline_texts.setdefault(cell.condition.name, held_out) == held_out,
                "Its held-out text differs from the baseline's, so their losses cannot be "
                "compared. Give the baseline and all changes the same text, with "
                "data.validation=FILE. To repeat the study on several texts, use --across.",
            )
            _require_text_to_judge(splits, "test" if study.test else "validation")
            _require_same_experiment(cell, settings, texts)
        checked.append(settings)
    return checked


def record_settings(cell: Cell, settings: Settings) -> None:
    """Save what the cell was asked to train, before any automatic choice."""
    files.write(cell.folder / _SETTINGS_FILE, files.to_json(_experiment(settings), indent=2) + "\n")


def is_tuned(study: Study, settings: Settings) -> bool:
    """Tell whether the study tunes an arm. An n-gram model has no optimizer to tune."""
    key = study.tuned_key
    return bool(key and (settings.model_kind != "ngram" or key.startswith("model.")))


def own_value(config: dict[str, object], key: str) -> float:
    """Return the value around which a setting is tuned."""
    values = record.flatten(config)
    require(
        key in values,
        "The baseline and every change must have the setting that --tune names. "
        f"{schema.unknown_key(key, [*values], '')}",
    )
    value = values[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        raise HeldoutError(
            f"--tune multiplies {key}, so it must start as a number above 0, and not as {value}. "
            f"Add an override such as {key}=0.1."
        )
    return float(value) if _REAL_NUMBERS.fullmatch(key) else value


@contextmanager
def _naming(cell: Cell) -> Iterator[None]:
    try:
        yield
    except HeldoutError as error:
        raise HeldoutError(f"{cell.name}: {error}") from None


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
        splits[name].bytes >= _MIN_BYTES,
        f"The {name} text has {splits[name].bytes:,} bytes, and an interval needs {_MIN_BYTES:,}, "
        "so the study could give no verdict. Give more text, or hold out more with data.split.",
    )


def _experiment(settings: Settings) -> dict[str, object]:
    experiment = record.training_fingerprint(settings.to_config(), {}, {})
    del experiment["code"]
    return experiment


def _require_same_experiment(cell: Cell, settings: Settings, texts: dict[str, str]) -> None:
    """Refuse to reuse saved runs if their settings, text or code have changed since."""
    runs = [Run(meta.parent) for meta in sorted(cell.folder.glob("*/seed-*/meta.json"))]
    if not runs or not (cell.folder / _SETTINGS_FILE).exists():
        return
    saved = json.loads((cell.folder / _SETTINGS_FILE).read_bytes())
    changes = record.describe_changes(record.changes(saved, _experiment(settings)))
    for meta in (run.meta() for run in runs):
        changes += [f"the {name} text" for name in texts if meta["splits"].get(name) != texts[name]]
        for module, digest in meta.get("training", {}).get("code_files", {}).items():
            now: dict[str, str] = {}
            add_with_imports(module, now)
            if now.get(module) != digest:
                is_ours = module.startswith("heldout.")
                changes.append("the code of " + ("heldout" if is_ours else module))
    require(
        not changes,
        f"Its runs in {cell.folder} were made before these changed: "
        f"{'; '.join(dict.fromkeys(changes))}.\nName a new out=, or delete that folder to train "
        "them again.",
    )
