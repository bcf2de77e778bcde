"""The folder code/ of a run, which holds the source files of a user's own net or part.

In memory, a model's description holds the text of these files under "code", so that they go along
into checkpoints and mixtures. In model.json, it holds their hashes.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from heldout.support import files
from heldout.support.errors import require
from heldout.support.user_code import Code, decode, encode, require_module_path


def write_code(folder: Path, code: Code) -> dict[str, str]:
    """Write the files, and return their hashes."""
    for path, text in code.items():
        require_module_path(path)
        files.write(folder / path, encode(text))
    return {path: files.sha256(encode(text)) for path, text in code.items()}


def read_code(folder: Path) -> dict[str, str]:
    paths = sorted(folder.rglob("[!.]*.py"))
    return {each.relative_to(folder).as_posix(): decode(each.read_bytes()) for each in paths}


def with_code_written(description: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Write a model's code to `folder`, and return the description for model.json."""
    return _with_each_code(description, folder, write_code)


def with_code_read(description: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return _with_each_code(description, folder, _read_checked)


def codes_in(description: Mapping[str, Any]) -> list[Code]:
    """Return the code of each net in a model's description."""
    nets = [each["model"] for each in description.get("members", ())] or [description]
    return [each["code"] for each in nets if "code" in each]


def _read_checked(folder: Path, hashes: Mapping[str, str]) -> dict[str, str]:
    for path, digest in hashes.items():
        require_module_path(path)
        require(
            (folder / path).is_file() and files.sha256(folder / path) == digest,
            f"{folder / path} is missing, or is not the file that this model was trained with. "
            "Copy the run again, whole. To change the code, edit the original and train a new run.",
        )
    return {path: decode((folder / path).read_bytes()) for path in hashes}


def _with_each_code(
    description: Mapping[str, Any], folder: Path, convert: Callable[[Path, Code], Code]
) -> dict[str, Any]:
    result = dict(description)
    if "code" in result:
        result["code"] = convert(folder, result["code"])
    if "members" in result:  # they may hold different versions of one file
        result["members"] = [
            each | {"model": _with_each_code(each["model"], folder / f"member-{index}", convert)}
            for index, each in enumerate(result["members"])
        ]
    return result
