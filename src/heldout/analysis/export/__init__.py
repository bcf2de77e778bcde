"""Writes a run's model for other people or other tools, whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heldout.analysis.export import arpa, model_card, model_folder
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


def export(name: str, format: str, out: str | Path) -> Path:
    """Write the model of the run `name` to `out`, which must not exist, and return that path."""
    run, target = Run.open(name), Path(out).expanduser()
    run.require_finished()
    formats = ["heldout", *_OTHER_FORMATS[run.model_description()["kind"]]]
    require(
        format in formats, f"The model of {name} needs --format {' or --format '.join(formats)}."
    )
    with _new(target, format) as path:
        if format in _OTHER_FORMATS["neural"]:
            _require_stock(run.model_description())
            _write_net(load_model(run.folder, "cpu"), format, path, run)
        else:
            (arpa if format == "arpa" else model_folder).write(run, path)
        shown = Run(path) if format == "heldout" else run  # that export has only the model's code
        if path.is_dir():
            model_card.write(shown, path, format)
        notes = model_card.disclosures(shown)
    for note in notes:
        log.warning("%s", note)
    return target


def export_net(model: Any, format: str, out: str | Path) -> Path:
    """Write a net that has no run, and so no results for a model card."""
    require(
        format in _OTHER_FORMATS["neural"] and hasattr(model, "network"),
        'Without a run, only a net that heldout trained is exported, as "transformers" or "gguf". '
        "heldout.RunWriter makes a run.",
    )
    _require_stock(model.description())
    with _new(target := Path(out).expanduser(), format) as path:
        _write_net(model, format, path, None)
    return target


def _require_stock(description: dict[str, Any]) -> None:
    settings = {"_target_": description["class"]} if trust.outside([description["class"]]) else {}
    settings |= description["arguments"]
    own = [f"model.{key}" for key, value in settings.items() if any(trust.names_in(value, key))]
    require(not own, f"A net or a part of your own ({', '.join(own)}) needs --format heldout.")


def _write_net(model: Any, format: str, path: Path, run: Run | None) -> None:
    from heldout.analysis.export import gguf_file, transformers_folder  # only these need torch

    if format == "gguf":
        gguf_file.write(model, path)
    else:
        transformers_folder.write(model, path, run)


@contextmanager
def _new(target: Path, format: str) -> Iterator[Path]:
    """Yield a path to write to, which becomes `target` once it is whole."""
    is_compressed = format == "arpa" and target.suffix.lower() in arpa.COMPRESSIONS
    ending = Path(target.stem if is_compressed else target).suffix.lower()
    allowed = (f".{format}", ".txt" if format == "arpa" else "")
    is_wrong = ending in _FILE_TYPES and ending not in allowed
    require(not is_wrong, f"{target} would not be a {ending} file. Leave that ending out.")
    taken = f"{target} exists, and an export overwrites nothing. Name a new one."
    require(not os.path.lexists(target), taken)
    with staged(target) as path:
        yield path
        require(not os.path.lexists(target), taken)
