"""Writes a run's model in a format that other tools read, whole or not at all."""

import os
from pathlib import Path

from heldout.analysis.export import arpa
from heldout.runs.folder import Run
from heldout.support.errors import require
from heldout.support.files import staged

_MODEL_KIND_OF_FORMAT = {"arpa": "ngram", "transformers": "neural"}
_WRONG_FORMAT = {
    "mixture": "is a mixture, whose weights change from token to token, which neither format can "
    "express. Export its members, which are runs of their own.",
    "ngram": "is an n-gram model, for which transformers has no architecture. Use --format arpa.",
    "neural": "is a net, and an ARPA file holds n-grams. Use --format transformers.",
}
# Endings that promise something which no export is. Any other is just part of a name.
_OTHER_FILE_TYPES = {
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".zst", ".lz4", ".lzma", ".br", ".z"),
    *(".bin", ".binary", ".klm", ".trie", ".probing", ".mmap", ".fst", ".carpa"),
    *(".safetensors", ".pt", ".pth", ".ckpt", ".onnx", ".gguf", ".h5", ".pkl", ".npz"),
    *(".json", ".jsonl", ".yaml", ".csv", ".parquet", ".xlsx", ".html", ".pdf"),
}


def export(name: str, format: str, out: str) -> Path:
    """Write the model of the run `name` to `out`, which must not exist, and return that path."""
    run, target = Run.open(name), Path(out).expanduser()
    run.require_finished()
    require(not run.is_evaluation, f"{name} holds scores from `eval --out`, and no model.")
    kind = run.model_description()["kind"]
    require(kind == _MODEL_KIND_OF_FORMAT[format], f"{name} {_WRONG_FORMAT[kind]}")
    _require_matching_extension(target, format)
    taken = f"{target} exists, and an export overwrites nothing. Name a new one."
    require(not os.path.lexists(target), taken)
    if format == "arpa":
        write = arpa.write
    else:
        from heldout.analysis.export.transformers_folder import write
    with staged(target) as path:
        write(run, path)
        require(not os.path.lexists(target), taken)
    return target


def _require_matching_extension(target: Path, format: str) -> None:
    ending, misleading = target.suffix.lower(), _OTHER_FILE_TYPES | arpa.COMPRESSORS.keys()
    if format == "arpa":
        if ending in arpa.COMPRESSORS:
            ending = Path(target.stem).suffix.lower()
        advice = "text, so end its name with .arpa, or to compress it with .arpa.gz, .bz2 or .xz"
    else:
        misleading |= {".arpa", ".txt"}
        advice = "a folder, so leave that ending out"
    require(
        ending not in misleading,
        f"{target} would not be a {ending} file. --format {format} writes {advice}.",
    )
