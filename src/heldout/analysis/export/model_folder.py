"""Writes a model alone, as a run folder that has only what loading needs.

Everything in it is named here, so that whatever else a run holds stays private. No code is run.
"""

import os
import re
from pathlib import Path
from typing import Any

import safetensors

from heldout.analysis.export import model_card
from heldout.data.hf_models import PRETRAINED_NET
from heldout.runs import training_counts
from heldout.runs.base_model import copy_base_model_files
from heldout.runs.folder import Run
from heldout.runs.record import RunRecord, Training, TrainingCounts
from heldout.runs.saved_code import models_of
from heldout.support import trust
from heldout.support.errors import require

# The public corpus's name, and the settings that say which tokens a text is scored as.
_DATA_KEYS = ("name", "special_tokens", "end_token", "split_by", "shuffle")


def write(run: Run, path: Path) -> None:
    """Create the folder `path`."""
    export = Run(path)

    def write_model(description: dict[str, Any], weights: bytes) -> None:
        for index, member in enumerate(description.get("members", ())):
            member["name"] = f"member-{index}"  # instead of its run's folder
        export.write_model(description, weights)
        safetensors.safe_open(path / "model.safetensors", "numpy")  # refuses damaged weights

    for model in models_of(run.model_description()):
        if trust.outside(trust.names_in(model)):  # heldout's own nets read no file
            _refuse_paths(model["arguments"], "model", run.record.working_directory or ".")
    run.model(write_model)
    export.write_tokenizer(run.tokenizer(str))
    export.write_config(_config(run))
    export.write_summary(_without_sources(run.summary()))
    export.write_record(_record(run))
    copy_base_model_files(str(run.folder.absolute()), export.base_model)


def _refuse_paths(value: Any, key: str, folder: str) -> None:
    """A net may read a file that its settings name, so such a name can neither stay nor change."""
    if isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_paths(each, f"{key}.{name}", folder)
    # A path is known by the folder that it begins with, since its file may have moved.
    elif isinstance(value, str) and (start := re.match(r"[~./]*\w[^/]*/?", value)):
        exists = os.path.isdir if start[0].endswith("/") else os.path.isfile
        require(
            not any(exists(Path(each, os.path.expanduser(start[0]))) for each in (".", folder)),
            f"{key}={value} is a path on this machine, which an export must not hold. Put the "
            "file's content in the net's code or its settings, and train again.",
        )


def _config(run: Run) -> dict[str, Any]:
    config, description = run.config(), run.model_description()
    model = {"_target_": config["model"]["_target_"], **description.get("arguments", {})}
    data = {key: config["data"].get(key) for key in _DATA_KEYS}
    data["separator"] = config["data"].get("separator") if data["end_token"] else None
    is_fine_tuned = description.get("class") == PRETRAINED_NET
    base_model = model_card.public_base_model(run) if is_fine_tuned else None
    return {
        "data": data,
        "tokenizer": config["tokenizer"] | {"name": base_model},
        "model": model | ({"head": description["head"]} if "head" in description else {}),
    }


def _without_sources(results: dict[str, Any]) -> dict[str, Any]:
    """Drop the results by source, since sources are named after their files."""
    return {
        key: _without_sources(each) if isinstance(each, dict) else each
        for key, each in results.items()
        if key != "sources"
    }


def _record(run: Run) -> RunRecord:
    saved = run.record
    training = Training(
        **saved.training.model_dump(include={"parameters", "ngrams", "cost"}),
        # Without the settings, only this keeps `compare` from pooling the scores of two exports.
        start=run.weights_sha256()[:12],
    )
    record = RunRecord(status="finished", kind="model", training=training)
    # The hashes tell the model its own held-out text. They are not splits that the export has.
    held_out = {name: digest for name, digest in saved.splits.items() if name != "train"}
    record.splits = {f"run/{name.removeprefix('run/')}": each for name, each in held_out.items()}
    if training_counts.has_counts(run):  # so that --adapt says what it lacks
        record.training_counts = TrainingCounts(text_sha256="", spans=[], trained_tokens=0)
    return record
