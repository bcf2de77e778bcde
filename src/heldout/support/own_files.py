"""Tells the files that heldout wrote into a folder from those that a user has written or edited."""

from collections.abc import Iterable
from pathlib import Path

from heldout.support import files


class OwnFiles:
    """The hashes of what heldout wrote. A CSV file has no place for a mark of its own."""

    def __init__(self, folder: Path) -> None:
        self.record = folder / ".heldout-files"
        self.hashes = set(self.record.read_text().split()) if self.record.is_file() else set()

    def is_users(self, path: Path) -> bool:
        return path.is_dir() or (path.exists() and files.sha256(path) not in self.hashes)

    def add(self, contents: Iterable[bytes | Path]) -> None:
        self.hashes.update(map(files.sha256, contents))
        files.write(self.record, "\n".join(sorted(self.hashes)))
