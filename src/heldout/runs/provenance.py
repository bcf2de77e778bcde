"""The fields of meta.json that say where a run came from: its data, software and machine."""

import os
import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from heldout.data.corpus import Corpus
from heldout.support import machine

# The version of the code that reads data files. Raise it whenever the same file would give another
# text. Runs that record none had version 1.
READER_VERSION = 3
_PACKAGES = ("heldout", "torch", "lightning", "tokenizers", "numpy")


def describe(corpus: Corpus) -> dict[str, Any]:
    """Return `describe_job`, with the corpus's name and the hash of each split."""
    splits = {name: split.sha256 for name, split in corpus.splits.items()}
    return describe_job() | {"data": corpus.label, "splits": splits, "reader": READER_VERSION}


def describe_job() -> dict[str, Any]:
    """Return the start time, library versions, hardware and git commit of this process."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "kind": "training",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions,
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": machine.cores(),
            "memory_bytes": machine.memory_bytes(),
        },
        "git_commit": _git_commit(),
    }


def _git_commit() -> str | None:
    """Return the commit of the checkout that heldout runs from, or None if it is installed."""
    checkout = Path(__file__).parents[3]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}
        done = subprocess.run(
            command, cwd=checkout, env=environment, capture_output=True, text=True
        )
    except OSError:
        return None
    return done.stdout.strip() or None
