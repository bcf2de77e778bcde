"""The record of how a run was trained, and which differences between two runs matter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.data.tables.formats import format_of
from heldout.runs.folder import Run
from heldout.runs.provenance import READER_VERSION
from heldout.support.files import sha256
from heldout.support.schema import flatten

# The Trainer arguments that say which devices a job runs on.
PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
# These settings say where and how a job runs, and do not change what it learns.
_INCIDENTAL = {
    *("out", "resume", "trust_code", "checkpoint_seconds", "sample_tokens", "logger", "compile"),
    *(f"trainer.{key}" for key in PLACEMENT),
    *(f"trainer.enable_{key}" for key in ("progress_bar", "checkpointing", "model_summary")),
    *(f"trainer.{key}" for key in ("profiler", "detect_anomaly", "log_every_n_steps", "benchmark")),
    *(f"trainer.{key}" for key in ("default_root_dir", "num_sanity_val_steps", "deterministic")),
    *(f"trainer.{key}" for key in ("fast_dev_run", "inference_mode", "limit_test_batches")),
    "trainer.barebones",
    "context_mixing",  # --adapt's protocol names it, and the cost shows any steps that it displaced
    "choices_from",  # the choices themselves are among the settings
    *("budget.ends", "budget.by_steps"),  # the steps that budget.minutes came to this time
}
# These keys below `data.` change the tokens, and leave the text and its hash as they are.
TOKENIZING_DATA_KEYS = ("special_tokens", "end_token")
_MONITORING_CALLBACKS = ("Checkpoint", "Monitor", "ProgressBar", "ModelSummary")


def upgraded(config: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keys that older runs lack, with the values that do what those runs did."""
    added = {"scheduler": {"kind": "linear"}, "lr_scale": 1.0} if "optimizer" in config else {}
    budget = {"budget": {"minutes": None} | config["budget"]} if "budget" in config else {}
    reading: dict[str, Any]
    reading = {"shuffle": False, "delimiter": None, "header_row": None, "sheet": None}
    reading |= {"sources": {}}
    reading |= dict.fromkeys(TOKENIZING_DATA_KEYS, False)
    data = {"data": reading | config["data"]} if "data" in config else {}
    tokenizer = {"tokenizer": {"name": None} | config["tokenizer"]} if "tokenizer" in config else {}
    return added | dict(config) | budget | data | tokenizer


def older_reader_hint(run: Run) -> str:
    """Return a sentence on why an unchanged file may now be read differently, if it may."""
    data = run.config()["data"] if run.has_config else {}
    if run.meta().get("reader") == READER_VERSION or data.get("name") not in ("custom", "hub"):
        return ""
    places = [Path(str(data[key])) for key in ("path", "validation", "test") if data.get(key)]
    if places and all(each.is_file() and not format_of(each) for each in places):
        return ""
    faults = "leave out a chat's turns or a JSON table's rows, and misread a workbook's cells"
    if run.record.reader in (None, 1):
        earlier = "misread a table's header, delimiter, spaces or NaN, read a linked file twice"
        faults = f"{earlier}, {faults}"
    return (
        "\nIf the files are unchanged, the cause is that heldout now reads them differently. The "
        f"older release that trained this run could {faults}. The run's saved validation text "
        "still evaluates as before."
    )


def only_monitors(callback: str) -> bool:
    """Tell whether the callback class with this path is known not to affect training."""
    ours = callback.startswith("heldout.")  # heldout's callbacks are covered by other settings
    return ours or (callback.startswith("lightning.") and callback.endswith(_MONITORING_CALLBACKS))


def requested_config(run: Run) -> dict[str, Any]:
    """Return the run's config.yaml as it was before its batches were shrunk to fit a tiny text."""
    config = run.config()
    for key, value in run.meta().get("requested", {}).items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    return config


def affects_training(key: str) -> bool:
    return not {key.partition(".")[0], ".".join(key.split(".")[:2])} & _INCIDENTAL


def substantive_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, the settings that can change what is learned."""
    callbacks = {
        name: keys
        for name, keys in (config.get("callbacks") or {}).items()
        if keys and not only_monitors(keys["_target_"])
    }
    model = {key: value for key, value in config["model"].items() if key != "members"}
    if model["_target_"] == PRETRAINED_NET:  # too long to show
        model["config"] = sha256(model["config"].encode())[:8]
    flat = flatten(upgraded(config) | {"callbacks": callbacks, "model": model})
    start = config.get("init_from")
    if not (flat.get("continuing") and start and not start.startswith(PRETRAINED_PREFIX)):
        flat.pop("continuing", None)  # it has no effect then, and older runs lack it
    return {key: value for key, value in flat.items() if affects_training(key)}


def source_weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sources' weights among dotted settings. No hash of the text shows them."""
    return {
        key: value
        for key, value in settings.items()
        if key.startswith("data.sources.") and key.endswith(".weight") and value is not None
    }


def training_fingerprint(
    config: Mapping[str, Any], code_files: Mapping[str, str], splits: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings, code hashes and text hashes that are compared when a run resumes."""
    settings = substantive_settings(json.loads(json.dumps(config)))
    settings = {
        key: value
        for key, value in settings.items()
        if not key.startswith("data.") or (value and key.endswith(TOKENIZING_DATA_KEYS))
    } | source_weights(settings)
    code = sha256(json.dumps(code_files, sort_keys=True).encode())[:8]
    texts = {f"text.{name}": splits[name][:8] for name in ("train", "validation") if name in splits}
    return settings | {"code": code} | flatten(code_files, "code.") | texts


def checkpoint_record(run: Run) -> dict[str, Any]:
    """Rebuild from a run's folder the record that checkpoints of format version 1 lack."""
    training = run.meta().get("training", {})
    stated = training_fingerprint(
        run.config(), training.get("code_files", {}), run.meta()["splits"]
    )
    stated["code"] = training.get("code")
    return {"course": stated, "resumes": training.get("resumes", [])}


def upgraded_fingerprint(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Add the keys that an older checkpoint's fingerprint lacks, so they do not seem changed."""
    return {"lr_scale": 1.0, **saved}


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return [old, new] for each key that differs between two training fingerprints."""
    return {
        key: [before.get(key), now.get(key)]
        for key in {**before, **now}
        if before.get(key) != now.get(key)
        and (not key.startswith("code.") or key in before.keys() & now.keys())
    }


def invalidates_validation(changed: Mapping[str, Any]) -> bool:
    """Tell whether these changes make earlier validation losses incomparable with later ones."""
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
    """Return what, besides their settings, two runs must share to be seeds of one experiment."""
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
