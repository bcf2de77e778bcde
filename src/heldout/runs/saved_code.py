"""The folder code/ of a run, which holds the source files of a user's own net or part.

In memory, a model's description holds the text of these files under "code", so that they go along
into checkpoints and mixtures. In model.json, it holds their hashes.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.runs.code_hashes import hash_source
from heldout.support import files, user_code
from heldout.support.errors import require
from heldout.support.user_code import Code, encode

if TYPE_CHECKING:
    from heldout.runs.folder import Run


def write_code(folder: Path, code: Code) -> dict[str, str]:
    """Write the files, and return their hashes."""
    for path, text in code.items():
        files.write(_file(folder, path), encode(text))
    return {path: files.sha256(encode(text)) for path, text in code.items()}


def read_code(folder: Path) -> dict[str, str]:
    paths = sorted(folder.rglob("[!.]*.py"))
    return {each.relative_to(folder).as_posix(): _text_of(each) for each in paths}


def models_of(description: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the descriptions of a mixture's members, or else that of the model itself."""
    return [each["model"] for each in description.get("members", ())] or [description]


def read_checked_code(folder: Path, hashes: Mapping[str, str]) -> dict[str, str]:
    for path, digest in hashes.items():
        require(
            (file := _file(folder, path)).is_file() and files.sha256(file) == digest,
            f"{file} is missing, or is not the file that this model was trained with. Copy the run "
            "again, whole. To change the code, edit the original and train a new run.",
        )
    return {path: _text_of(folder / path) for path in hashes}


def convert_code(
    description: Mapping[str, Any], folder: Path, convert: Callable[[Path, Code], Code]
) -> dict[str, Any]:
    """Return the description with each net's code written to `folder`, or read from it."""
    result = dict(description)
    if "code" in result:
        result["code"] = convert(folder, result["code"])
    if "members" in result:  # they may hold different versions of one file
        result["members"] = [
            each | {"model": convert_code(each["model"], folder / f"member-{index}", convert)}
            for index, each in enumerate(result["members"])
        ]
    return result


def own_modules_of(run: "Run") -> set[str]:
    return {
        name
        for each in (run, *run.all_in(run.members))
        for name in own_modules(each.folder, each.record.training.code_files, read_code(each.code))
    }


def own_modules(folder: Path, hashes: Mapping[str, str], code: Code) -> set[str]:
    """Return, for `trust.only`, the user's own modules with which a run or a study was trained.

    `hashes` and `code` are what `folder` has recorded of them. A file must have that content, and
    not only that name.
    """
    saved = (path for path, text in code.items() if user_code.is_part_of_original(path, text))
    confirmed = set(map(user_code.module_name, saved))
    originals = filter(None, map(user_code.original_of, {*hashes, *confirmed}))
    return {
        f"{name}.*"
        for name, file, source in originals
        if name in confirmed or hash_source(source or b"") == hashes[name]
        if not came_with(folder, file)
    }


def came_with(folder: Path, path: Path) -> bool:
    """Tell whether `path` is in `folder`, or beside it in a directory that the user is not in."""
    shared = Path(os.path.commonpath([folder.resolve(), path.resolve()]))
    return shared == folder.resolve() or not Path.cwd().is_relative_to(shared)


def _file(folder: Path, path: str) -> Path:
    require(
        path.endswith(".py") and all(each.isidentifier() for each in path[:-3].split("/")),
        f"The saved code names the file {path!r}, which is not the path of a Python module.",
    )
    return folder / path


def _text_of(file: Path) -> str:
    return file.read_bytes().decode(errors="surrogateescape")
