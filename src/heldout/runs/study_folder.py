"""Reads and writes a study's folder. docs/studies.md describes its files."""

import json
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from heldout.runs.folder import Run
from heldout.support import files
from heldout.support.errors import HeldoutError, require
from heldout.support.terminal import heldout_command

BASELINE = "baseline"  # the name of the arm that has no change
_RESULT_FILES = ("results.json", "table.md", "table.csv", "table.tex", "report.html")


@dataclass(frozen=True)
class FinalRun:
    """A run that counts in a study's result, as its tuning trials do not."""

    run: Run
    arm: str
    condition: dict[str, Any]  # its value for each key of --across

    @property
    def has_diverged(self) -> bool:
        return self.run.exists and self.run.record.failure is not None


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.study_file = self.path / "study.yaml"
        self._final_runs_file = self.path / "final_runs.json"
        self._results_file = self.path / "results.json"

    @property
    def exists(self) -> bool:
        return self._final_runs_file.is_file()  # a user may keep a copy of study.yaml anywhere

    @property
    def is_under_way(self) -> bool:
        return self.exists and not self._results_file.is_file()

    def require_unused_or_study(self) -> None:
        if not self.exists:
            require(not Run(self.path).exists, f"{self.path} holds a run. Name a new folder.")
            Run(self.path).require_unused()

    def locked(self) -> AbstractContextManager[object]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            return FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise HeldoutError(
                f"Another study is writing {self.path}. Wait for it, or name another folder."
            ) from None

    def write_study(self, content: str) -> None:
        for name in _RESULT_FILES:  # they are out of date until the study ends
            (self.path / name).unlink(missing_ok=True)
        files.write(self.study_file, content)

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
        """Return the final runs of those changes that can be set beside their baseline.

        An arm with a seed that diverged cannot be: its other seeds alone would flatter it.
        """
        runs = [each for each in self.final_runs() if each.run.exists]
        diverged = [(each.arm, each.condition) for each in runs if each.has_diverged]
        sound = [each for each in runs if (each.arm, each.condition) not in diverged]
        with_baseline = [each.condition for each in sound if each.arm == BASELINE]
        with_change = [each.condition for each in sound if each.arm != BASELINE]
        return [e for e in sound if e.condition in with_baseline and e.condition in with_change]
