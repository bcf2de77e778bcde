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
        self._final_runs_file = self.path / "final_runs.json"
        self._results_file = self.path / "results.json"
        self._places_file = self.path / "places.json"

    @property
    def exists(self) -> bool:
        return self._final_runs_file.is_file()  # a user may keep a copy of study.yaml anywhere

    def require_unused_or_study(self) -> None:
        if not self.exists:
            require(not Run(self.path).exists, f"{self.path} holds a run. Name a new folder.")
            Run(self.path).require_unused()

    def write_study(self, content: str) -> None:
        """Write study.yaml, and remove the results, which are out of date until the study ends."""
        own = OwnFiles(self.path)
        set_aside_results(own, self._results_file)
        own.add([])  # from now on, the folder has a record
        self._results_file.unlink(missing_ok=True)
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
        if not self._places_file.is_file():
            return implied_places(self.study_file) if self.exists else {}
        return Run(self.path).read(
            self._places_file.name,
            lambda text: {key: (str(a), str(b)) for key, (a, b) in dict(json.loads(text)).items()},
        )

    def write_places(self, places: Mapping[str, tuple[str, str]]) -> None:
        files.write(self._places_file, files.to_json(places, indent=2) + "\n")

    def min_effect(self) -> float | None:
        value: float | None = yaml.safe_load(self.study_file.read_bytes()).get("min_effect")
        return value

    def write_results(self, summary: dict[str, Any]) -> None:
        files.write(self._results_file, files.to_json(summary, indent=2) + "\n")

    def results(self) -> dict[str, Any] | None:
        """Return what `study --json` printed, if the study has ended."""
        has_ended = self.exists and self._results_file.is_file()
        return json.loads(self._results_file.read_bytes()) if has_ended else None

    def write_final_runs(self, runs: Iterable[FinalRun]) -> None:
        # The paths are relative, so that the folder can be moved.
        rows = [
            {"run": each.run.folder.relative_to(self.path).as_posix()}
            | {"arm": each.arm, "condition": each.condition}
            for each in runs
        ]
        files.write(self._final_runs_file, files.to_json(rows, indent=2) + "\n")

    def final_runs(self) -> list[FinalRun]:
        """Return the final runs, including any that have not begun or have diverged."""
        rows = json.loads(self._final_runs_file.read_bytes())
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
