"""Writes a model alone, as a run folder that has only what loading needs.

Everything in it is named here, so that whatever else a run holds stays private. No code is run.
"""

from pathlib import Path
from typing import Any

import safetensors

from heldout.analysis.export import model_card
from heldout.data.hf_models import PRETRAINED_NET
from heldout.runs import training_counts
from heldout.runs.base_model import copy_base_model_files
from heldout.runs.folder import Run
from heldout.runs.record import RunRecord, Training, TrainingCounts
from heldout.support import trust
from heldout.support.errors import log

# The public corpus's name, and the settings that say which tokens a text is scored as.
_DATA_KEYS = ("name", "special_tokens", "end_token", "split_by", "shuffle")
_USAGE = """This folder holds no text, and is used like a run:

```sh
heldout generate FOLDER --prompt "The"{trust}
heldout eval FOLDER --text FILE{trust}
```
"""


def write(run: Run, path: Path) -> None:
    """Create the folder `path`."""
    export = Run(path)

    def write_model(description: dict[str, Any], weights: bytes) -> None:
        export.write_model(_without_paths(description), weights)
        safetensors.safe_open(path / "model.safetensors", "numpy")  # refuses damaged weights

    run.model(write_model)
    export.write_tokenizer(run.tokenizer(str))
    export.write_config(_config(run, export.model_description()))
    export.write_summary(_without_sources(run.summary()))
    export.write_record(_record(run))
    copy_base_model_files(str(run.folder.absolute()), export.base_model)
    runs_code = trust.outside(trust.names_in(export.model_description()))
    usage = _USAGE.format(trust=" --trust-code" if runs_code else "")
    model_card.write(export, path, "heldout", usage)


def _without_paths(description: dict[str, Any]) -> dict[str, Any]:
    """Rename a mixture's members, which are named by their folders, and shorten other paths."""
    if description["kind"] != "mixture":
        return description | {"arguments": _with_file_names(description["arguments"])}
    members = [
        {"name": f"member-{index}", "model": _without_paths(each["model"])}
        for index, each in enumerate(description["members"])
    ]
    return description | {"members": members}


def _with_file_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_file_names(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_file_names, value))
    if not (isinstance(value, str) and value.startswith(("/", "~/")) and Path(value).name):
        return value
    log.warning(
        "The net's settings name %s. The export has neither that path nor that file, and looks for "
        "%s in the working directory.",
        *(value, Path(value).name),
    )
    return Path(value).name


def _config(run: Run, description: dict[str, Any]) -> dict[str, Any]:
    config = run.config()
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
