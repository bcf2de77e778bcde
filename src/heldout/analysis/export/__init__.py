"""Writes a model for other people or other tools, whole or not at all."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from heldout.analysis.export import arpa, model_card, model_folder
from heldout.models.adaptive.model import AdaptiveModel
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.support import trust
from heldout.support.errors import log, require
from heldout.support.files import staged

_OTHER_FORMATS = {"ngram": ["arpa"], "neural": ["transformers", "gguf"], "mixture": []}
# Endings that promise a type of file. Any other is just part of a name.
_FILE_TYPES = {
    *(".zip", ".tar", ".tgz", ".7z", ".zst", ".bin", ".binary", ".klm", ".fst", ".json"),
    *(".safetensors", ".pt", ".pth", ".ckpt", ".onnx", ".gguf", ".h5", ".pkl", ".npz"),
    *(".arpa", ".txt", *arpa.COMPRESSIONS),
}


def stamp_of(run: Run | None) -> object:
    """Return a value that changes when the run's weights do. A hash would slow every load."""
    status = run and run.has("model.safetensors") and (run.folder / "model.safetensors").stat()
    return status and (status.st_size, status.st_mtime_ns)


def export(model: Any, run: Run | None, format: str, out: str | Path, stamp: object = None) -> Path:
    """Write `model`, or if that is None the run's, to `out`, which must not exist, and return it.

    `stamp` is `stamp_of(run)` from when `model` was loaded, if it was loaded as the run has it.
    """
    require(not isinstance(model, AdaptiveModel), "No export adapts. Export the plain model.")
    require(run or hasattr(model, "network"), "Only a model that heldout trained is exported.")
    description = run.model_description() if run and not model else model.description()
    formats = ["heldout"] * bool(run) + _OTHER_FORMATS[description["kind"]]
    # Only some nets fit GGUF, so it is not advised.
    advice = " or ".join(f"--format {each}" for each in formats if each != "gguf")
    require(format in formats, f"This model cannot be written as {format}. Use {advice}.")
    if format in _OTHER_FORMATS["neural"]:
        _require_stock(description, run)
    if model and format in ("arpa", "gguf"):  # these hold nothing but the model
        run = None
    if run:
        require(
            not model or stamp == stamp_of(run),
            f"This format needs the results in {run.folder}, which has changed since this model "
            "was loaded, or was loaded with a start token or special tokens. Load it again.",
        )
        run.require_finished()
    _require_new(target := Path(out).expanduser(), format)
    if run and not model and format != "heldout":  # which copies a user's net, and does not run it
        model = load_model(run.folder, "cpu")
    with staged(target) as path:
        if run and format == "heldout":
            model_folder.write(run, path)
        elif format == "arpa":
            arpa.write(model, path)
        elif format == "gguf":  # only the writers of nets import torch
            import_module(f"{__name__}.gguf_file").write(model, path)
        else:
            import_module(f"{__name__}.transformers_folder").write(model, path, run)
        kind = run.summary()["validation"]["protocol"]["tokenizer"] if run else model.tokenizer.kind
        notes = model_card.disclosures(description, kind, path)
        if run and path.is_dir():
            model_card.write(run, path, format, notes)
        _require_new(target, format)  # another job may have taken the name meanwhile
    for note in notes:
        log.warning("%s", note)
    return target


def _require_stock(description: dict[str, Any], run: Run | None) -> None:
    settings = {"_target_": description["class"]} if trust.outside([description["class"]]) else {}
    settings |= description["arguments"]
    own = [f"model.{key}" for key, value in settings.items() if any(trust.names_in(value, key))]
    fix = "--format heldout" if run else "a run to be exported, which heldout.RunWriter makes"
    require(not own, f"A net or a part of your own ({', '.join(own)}) needs {fix}.")


def _require_new(target: Path, format: str) -> None:
    is_compressed = format == "arpa" and target.suffix.lower() in arpa.COMPRESSIONS
    ending = Path(target.stem if is_compressed else target).suffix.lower()
    allowed = (f".{format}", ".txt" if format == "arpa" else "")
    is_wrong = ending in _FILE_TYPES and ending not in allowed
    require(not is_wrong, f"{target} would not be a {ending} file. Leave that ending out.")
    require(not any(map(Path.is_file, target.parents)), f"{target} is below a file, not a folder.")
    taken = f"{target} exists, and an export overwrites nothing. Name a new one."
    require(not os.path.lexists(target), taken)
