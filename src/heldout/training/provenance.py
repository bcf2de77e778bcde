"""What a run records about where it came from, and what may not change when it resumes."""

import dataclasses
import os
import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from heldout.data.corpus import Corpus
from heldout.runs.folder import Run, substantive_settings
from heldout.support import machine
from heldout.support.errors import log, require
from heldout.training.config import Settings

_PACKAGES = ("heldout", "torch", "lightning", "tokenizers", "numpy")
# These may change on resume, as when a diverged run goes on at a lower rate.
_ADJUSTABLE = ("optimizer.", "trainer.", "budget.", "early_stopping.", "batch_size")
_FIXED = ("optimizer.kind", "optimizer.average")


def describe(corpus: Corpus) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "kind": "training",
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "data": corpus.label,
        "splits": {name: split.sha256 for name, split in corpus.splits.items()},
        "versions": versions,
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "cores": machine.cores(),
            "memory_bytes": machine.memory_bytes(),
        },
        "git_commit": _git_commit(),
    }


def _git_commit() -> str | None:
    """Of the checkout that heldout runs from, if it does."""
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


def require_same_job(run: Run, settings: Settings, corpus: Corpus) -> None:
    refused: list[str] = []
    changed: list[str] = []
    for name in ("train", "validation"):  # by content, so the files may have moved
        if run.meta()["splits"][name] != corpus.splits[name].sha256:
            refused.append(f"data: the {name} text differs (it was from {run.meta()['data']})")
    if run.has_config:
        before = substantive_settings(run.config())
        now = substantive_settings(dataclasses.asdict(settings))
        for side in (before, now):
            side["sequences in a step"] = (
                side["batch_size"] * side["trainer.accumulate_grad_batches"]
            )
        for key in now:
            if key in before and before[key] != now[key] and not key.startswith("data."):
                adjustable = key.startswith(_ADJUSTABLE) and key not in _FIXED
                (changed if adjustable else refused).append(f"{key}: {before[key]} -> {now[key]}")
    require(
        not refused,
        f"Cannot resume {run.folder}, because this is another job:\n  "
        + "\n  ".join(refused)
        + "\n"
        "Repeat its settings (see its config.yaml), or use init_from= with a new out=.",
    )
    if changed:
        outcome = "is finished, and ignores" if run.finished else "goes on with"
        log.warning("%s %s these changes: %s", run.folder, outcome, "; ".join(changed))
