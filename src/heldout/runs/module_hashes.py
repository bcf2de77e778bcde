"""TEMPORARY: use identity.changed_code."""

from heldout.runs.code_hashes import hash_modules


def add_with_imports(name: str, hashes: dict[str, str]) -> None:
    hashes |= hash_modules([name]) | {"heldout": "1"}
