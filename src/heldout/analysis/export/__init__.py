"""Writes a run's model for other people or other tools, whole or not at all."""

import os
from pathlib import Path

from heldout.analysis.export import arpa, model_card, model_folder
from heldout.runs.folder import Run
from heldout.support.errors import log, require
from heldout.support.files import staged

_OTHER_FORMATS = {"ngram": ["arpa"], "neural": ["transformers"], "mixture": []}
# Endings that promise something which no export is. Any other is just part of a name.
_OTHER_FILE_TYPES = {
    *(".zip", ".tar", ".tgz", ".7z", ".zst", ".bin", ".binary", ".klm", ".fst", ".json"),
    *(".safetensors", ".pt", ".pth", ".ckpt", ".onnx", ".gguf", ".h5", ".pkl", ".npz"),
    *arpa.COMPRESSIONS,
}


def export(name: str, format: str, out: str) -> Path:
    """Write the model of the run `name` to `out`, which must not exist, and return that path."""
    run, target = Run.open(name), Path(out).expanduser()
    run.require_finished()
    formats = ["heldout", *_OTHER_FORMATS[run.model_description()["kind"]]]
    require(
        format in formats, f"The model of {name} needs --format {' or --format '.join(formats)}."
    )
    is_compressed = format == "arpa" and target.suffix.lower() in arpa.COMPRESSIONS
    ending = Path(target.stem if is_compressed else target).suffix.lower()
    is_wrong = ending in _OTHER_FILE_TYPES or (format != "arpa" and ending in (".arpa", ".txt"))
    require(not is_wrong, f"{target} would not be a {ending} file. Leave that ending out.")
    taken = f"{target} exists, and an export overwrites nothing. Name a new one."
    require(not os.path.lexists(target), taken)
    write = arpa.write if format == "arpa" else model_folder.write
    if format == "transformers":  # only this one needs torch
        from heldout.analysis.export.transformers_folder import write
    with staged(target) as path:
        write(run, path)
        shown = Run(path) if format == "heldout" else run  # that export has only the model's code
        if format != "arpa":
            model_card.write(shown, path, format)
        notes = model_card.disclosures(shown)
        require(not os.path.lexists(target), taken)
    for note in notes:
        log.warning("%s", note)
    return target
