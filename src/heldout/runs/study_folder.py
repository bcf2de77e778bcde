"""Reads and writes a study's folder. docs/studies.md describes its files."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from heldout.runs.folder import Run
from heldout.runs.migrations.study import implied_places, set_aside_results
from heldout.support import files
from heldout.support.errors import log, require
from heldout.support.own_files import OwnFiles
from heldout.support.terminal import heldout_command

BASELINE = "baseline"  # the name of the arm that has no change
_FINAL_RUNS, _RESULTS, _PLACES = "final_runs.json", "results.json", "places.json"


@dataclass(frozen=True)
class FinalRun:
    """A run that counts in a study's result, as its tuning trials do not."""

    run: Run
    arm: str  # its label, if it was given one
    condition: dict[str, Any]  # its value for each key of --across and --ladder

    @property
    def has_diverged(self) -> bool:
        return self.run.exists and self.run.record.failure is not None


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.study_file = self.path / "study.yaml"
        self._files = Run(self.path)  # which writes atomically, and explains a damaged file

    @property
    def exists(self) -> bool:
        return self._files.has(_FINAL_RUNS)  # a user may keep a copy of study.yaml anywhere

    def require_unused_or_study(self) -> None:
        if not self.exists:
            require(not self._files.exists, f"{self.path} holds a run. Name a new folder.")
            self._files.require_unused()

    def write_study(self, content: str) -> None:
        """Write study.yaml, and remove the results, which are out of date until the study ends."""
        own = OwnFiles(self.path)
        set_aside_results(own, self.path / _RESULTS)
        own.add([])  # from now on, the folder has a record
        (self.path / _RESULTS).unlink(missing_ok=True)
        for path in self.path.iterdir():
            if files.sha256(os.fsencode(path.name)) in own.hashes and not own.is_users(path):
                path.unlink(missing_ok=True)
        files.write(self.study_file, content)

    def write_result_file(self, name: str, write: Callable[[Path], None]) -> None:
        """Write a table, a figure or the report, beside any user's file of that name."""
        paths = (self.path / name.replace(".", f".new{n}." if n else ".") for n in count())
        write(path := next(each for each in paths if not each.exists()))
        # Its name is recorded too, since a copy under another name is the user's.
        OwnFiles(self.path).add([path, os.fsencode(path.name)] if path.is_file() else [])
        if path.name != name:
            log.warning("%s is yours or was edited, so it stays. The new one is %s.", name, path)

    def places(self) -> dict[str, tuple[str, str]]:
        """Return, for each KEY=PATH in the study's settings, where it led and a hash of that."""
        if not self._files.has(_PLACES):
            return implied_places(self.study_file) if self.exists else {}
        return self._files.read(
            _PLACES,
            lambda text: {k: (str(a), str(b)) for k, (a, b) in dict(json.loads(text)).items()},
        )

    def write_places(self, places: Mapping[str, tuple[str, str]]) -> None:
        self._files.write_json(_PLACES, places)

    def min_effect(self) -> float | None:
        content = self._files.read(self.study_file.name, lambda text: dict(yaml.safe_load(text)))
        return content.get("min_effect")

    def write_results(self, summary: dict[str, Any]) -> None:
        self._files.write_json(_RESULTS, summary)

    def results(self) -> dict[str, Any] | None:
        """Return what `study --json` printed, if the study has ended."""
        if not (self.exists and self._files.has(_RESULTS)):
            return None
        return self._files.read(_RESULTS, lambda text: dict(json.loads(text)))

    def write_final_runs(self, runs: Iterable[FinalRun]) -> None:
        # The paths are relative, so that the folder can be moved.
        rows = [vars(e) | {"run": e.run.folder.relative_to(self.path).as_posix()} for e in runs]
        self._files.write_json(_FINAL_RUNS, rows)

    def final_runs(self) -> list[FinalRun]:
        """Return the final runs, including any that have not begun or have diverged."""
        rows = self._files.read(_FINAL_RUNS, json.loads)
        return [FinalRun(Run(self.path / row["run"]), row["arm"], row["condition"]) for row in rows]

    def require_final_runs(self) -> None:
        require(
            any(each.run.exists for each in self.final_runs()),
            f"The study in {self.path} has no final runs. If it is still tuning, wait for it, or "
            f"continue it with `{heldout_command('study', self.study_file)}`.",
        )

    def comparable_runs(self) -> list[FinalRun]:
        """Return the final runs of the baseline, and of the changes that can be set beside it.

        An arm with a seed that diverged cannot be: its other seeds alone would flatter it.
        """
        runs = [each for each in self.final_runs() if each.run.exists]
        diverged = [(each.arm, each.condition) for each in runs if each.has_diverged]
        sound = [each for each in runs if (each.arm, each.condition) not in diverged]
        with_baseline = [each.condition for each in sound if each.arm == BASELINE]
        return [each for each in sound if each.condition in with_baseline]
