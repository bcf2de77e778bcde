"""How a run was trained: what counts as a difference, and what may change when it resumes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout.data.corpus import Corpus
from heldout.data.hf_models import PRETRAINED_NET
from heldout.data.tables.formats import format_of
from heldout.runs.folder import Run
from heldout.runs.provenance import READER
from heldout.support.errors import log, require
from heldout.support.files import sha256

PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
# Settings that say where and how a job runs, and leave what it learns the same.
_INCIDENTAL = {
    *("out", "resume", "trust_code", "checkpoint_seconds", "sample_tokens", "logger", "compile"),
    *(f"trainer.{key}" for key in PLACEMENT),
    *(f"trainer.enable_{key}" for key in ("progress_bar", "checkpointing", "model_summary")),
    *(f"trainer.{key}" for key in ("profiler", "detect_anomaly", "log_every_n_steps", "benchmark")),
    *(f"trainer.{key}" for key in ("default_root_dir", "num_sanity_val_steps", "deterministic")),
    *(f"trainer.{key}" for key in ("fast_dev_run", "inference_mode", "limit_test_batches")),
    "trainer.barebones",
    *("budget.ends", "budget.by_steps"),  # how one budget.minutes came out on the clock
}
_WATCHERS = ("Checkpoint", "Monitor", "ProgressBar", "ModelSummary")
# These may change on resume, as when a diverged run goes on at a lower rate.
_ADJUSTABLE = (
    *("optimizer.", "scheduler.", "trainer.", "callbacks", "budget.", "early_stopping."),
    "batch_size",
)
_FIXED = ("optimizer.kind", "optimizer._target_", "optimizer.average")


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested configuration with dotted keys, as they are typed on the command line."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = list(value) if isinstance(value, tuple) else value
    return flat


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """Format version 1 had no key for its one schedule, no budget in minutes, and fewer options
    for reading."""
    added = {"scheduler": {"kind": "linear"}} if "optimizer" in config else {}
    budget = {"budget": {"minutes": None} | config["budget"]} if "budget" in config else {}
    reading = {"shuffle": False, "delimiter": None, "header_row": None, "sheet": None}
    data = {"data": reading | config["data"]} if "data" in config else {}
    tokenizer = {"tokenizer": {"name": None} | config["tokenizer"]} if "tokenizer" in config else {}
    return added | dict(config) | budget | data | tokenizer


def older_reader_hint(run: Run) -> str:
    """Why an untouched source may give another text now, if there is such a reason."""
    data = run.config()["data"] if run.has_config else {}
    if run.meta().get("reader") == READER or data.get("name") not in ("custom", "hub"):
        return ""
    places = [Path(data[key]) for key in ("path", "validation", "test") if data.get(key)]
    if places and all(each.is_file() and not format_of(each) for each in places):
        return ""
    return (
        "\nIf the files are as they were, the cause is a corrected reading. The heldout that "
        "trained this run could misread a table's header, delimiter, spaces or NaN, and read a "
        "linked file twice. Its saved validation text still evaluates as before."
    )


def only_watches(callback: str) -> bool:
    """Whether the class with this path is known to leave training as it is."""
    ours = callback.startswith("heldout.")  # their settings are keys of their own
    return ours or (callback.startswith("lightning.") and callback.endswith(_WATCHERS))


def substantive_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    callbacks = {
        name: keys
        for name, keys in (config.get("callbacks") or {}).items()
        if keys and not only_watches(keys["_target_"])
    }
    model = {key: value for key, value in config["model"].items() if key != "members"}
    if model["_target_"] == PRETRAINED_NET:  # too long to show
        model["config"] = sha256(model["config"].encode())[:8]
    return {
        key: value
        for key, value in flatten(
            upgraded(config) | {"callbacks": callbacks, "model": model}
        ).items()
        if not {key.partition(".")[0], ".".join(key.split(".")[:2])} & _INCIDENTAL
    }


def course(
    config: Mapping[str, Any], code_files: Mapping[str, str], splits: Mapping[str, str]
) -> dict[str, Any]:
    """The settings, the code and the text with which a stretch of a run is trained."""
    settings = substantive_settings(json.loads(json.dumps(config)))
    settings = {key: value for key, value in settings.items() if not key.startswith("data.")}
    whole = sha256(json.dumps(code_files, sort_keys=True).encode())[:8]
    texts = {f"text.{name}": splits[name][:8] for name in ("train", "validation") if name in splits}
    return settings | {"code": whole} | flatten(code_files, "code.") | texts


def course_of(run: Run) -> dict[str, Any]:
    """What a checkpoint holds of the record, as the run's folder has it."""
    training = run.meta().get("training", {})
    stated = course(run.config(), training.get("code_files", {}), run.meta()["splits"])
    stated["code"] = training.get("code")
    return {"course": stated, "resumes": training.get("resumes", [])}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {
        key: [before.get(key), now.get(key)]
        for key in {**before, **now}
        if before.get(key) != now.get(key)
        and (not key.startswith("code.") or key in before.keys() & now.keys())
    }


def moves_validation(changed: Mapping[str, Any]) -> bool:
    """Whether validation losses from before these changes cannot stand beside later ones."""
    keys = (
        "text.validation",
        "validation.",
        "trainer.limit_val_batches",
        "trainer.overfit_batches",
    )
    return any(key.startswith(keys) for key in changed)


def describe_changes(changed: Mapping[str, list[Any]]) -> list[str]:
    return [f"{key}: {before} -> {now}" for key, (before, now) in changed.items()]


def training_of(run: Run) -> dict[str, Any]:
    """All that sets a trained net apart from another seed of itself, beside its settings."""
    training = run.meta().get("training", {})
    facts = {key: training[key] for key in ("code", "start", "members") if training.get(key)}
    facts |= flatten(training.get("code_files", {}), "code.")
    if "precision" in training:  # what "auto" came to
        facts["trainer.precision"] = (
            "32-true" if training["precision"] == "32" else training["precision"]
        )
    if resumes := training.get("resumes"):
        facts["resumed"] = "; ".join(
            f"(step {each['step']}, {', '.join(describe_changes(each['changes']))})"
            for each in resumes
        )
    return facts


def require_same_text(run: Run, corpus: Corpus) -> None:
    _refuse(run, _text_changes(run, corpus))


def require_same_job(run: Run, config: Mapping[str, Any], corpus: Corpus) -> None:
    changed = {}
    if run.has_config:
        sides = [course(each, {}, {}) for each in (run.config(), config)]
        for side in sides:
            parts = side["trainer.accumulate_grad_batches"]
            side["sequences in a step"] = side["batch_size"] * parts
            side["whether budget.minutes is set"] = side.get("budget.minutes") is not None
            keys = ("embedding_lr", "embedding_weight_decay", "other_lr")
            grouped = any(side.get(f"optimizer.{key}") is not None for key in keys)
            side[f"any of optimizer.{', '.join(keys)} is set"] = grouped
        changed = changes(*sides)
    fixed = {k: v for k, v in changed.items() if k in _FIXED or not k.startswith(_ADJUSTABLE)}
    _refuse(run, _text_changes(run, corpus) + describe_changes(fixed))
    if changed:
        outcome = "is finished, and ignores" if run.finished else "goes on with"
        listed = "; ".join(describe_changes(changed))
        log.warning("%s %s these changes: %s", run.folder, outcome, listed)


def _text_changes(run: Run, corpus: Corpus) -> list[str]:
    """By content, so the files may have moved."""
    return [
        f"data: the {name} text differs (it was from {run.meta()['data']}){older_reader_hint(run)}"
        for name in ("train", "validation")
        if run.meta()["splits"][name] != corpus.splits[name].sha256
    ]


def _refuse(run: Run, differences: list[str]) -> None:
    listed = "".join(f"\n  {each}" for each in differences)
    require(
        not differences,
        f"Cannot resume {run.folder}, because this is another job:{listed}\n"
        "Leave those settings out, to keep its own, or use init_from= with a new out=.",
    )
