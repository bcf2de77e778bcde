"""Reads and writes the folder of a loop of `heldout try`. docs/try.md describes its files."""

import difflib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from heldout.data.cache import cache_root
from heldout.runs.folder import Run
from heldout.runs.saved_code import read_code, write_code
from heldout.runs.study_folder import StudyFolder
from heldout.support import files
from heldout.support.errors import require
from heldout.support.user_code import Code, encode

_FILE = "attempt.json"


@dataclass
class Attempt:
    """A row of the ledger. It is first written as failed, so that a killed call leaves one too."""

    number: int
    note: str
    overrides: list[str]  # those of its own call
    all_overrides: list[str]  # with those that it inherits
    config: dict[str, Any]  # what they gave then, since YAML files may be edited too
    groups: dict[str, Any]
    inputs: dict[str, str]  # see input_hashes.py; the user's own files are saved instead
    against: int | None = None  # the best before it
    files_read: dict[str, str] = field(default_factory=dict)  # by its code, each with its hash
    outcome: Literal["baseline", "kept", "discarded", "failed"] = "failed"
    finding: str = "did not end, and was stopped or is still running"
    error: str | None = None
    difference: float | None = None
    ci95: list[float] | None = None
    unit: str | None = None
    runs: int = 0  # that its call trained, those of the best included
    seconds: float | None = None
    # These are means over the seeds that decided its outcome.
    loss: float | None = None
    bits_per_byte: float | None = None
    cost: dict[str, Any] = field(default_factory=dict)
    relative_cost: str = ""  # as in "with 23% more FLOPs"
    # Of its finished runs. After the first `picked_on`, they had no part in its being kept.
    seeds: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    picked_on: int = 0

    @property
    def name(self) -> str:
        return "the baseline" if self.outcome == "baseline" else f"attempt {self.number}"

    @property
    def sentence(self) -> str:
        return f"Attempt {self.number} {self.finding}: {self.outcome}."


class Ledger:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.table = self.path / "attempts.csv"
        self.final = StudyFolder(self.path / "final")  # the baseline and the best, on fresh seeds
        found = [_read(e.parent) for e in self.path.glob(f"*/{_FILE}") if e.parent.name.isdecimal()]
        self.attempts = sorted(found, key=lambda each: each.number)

    @property
    def bests(self) -> list[Attempt]:
        """The baseline, and each attempt that was kept."""
        return [each for each in self.attempts if each.outcome in ("baseline", "kept")]

    def baseline_and_best(self) -> tuple[Attempt, Attempt]:
        require(self.bests, f"{self.path} has no baseline yet, since every attempt has failed.")
        return self.bests[0], self.bests[-1]

    def folder(self, attempt: Attempt) -> Path:
        return self.path / str(attempt.number)

    def run(self, attempt: Attempt, seed: int) -> Run:
        return Run(self.folder(attempt) / f"seed-{seed}")

    def code(self, attempt: Attempt) -> Code:
        return read_code(self.folder(attempt) / "code")

    def diff_file(self, attempt: Attempt) -> Path | None:
        return path if (path := self.folder(attempt) / "code.diff").exists() else None

    def add(self, attempt: Attempt, code: Code) -> None:
        self.attempts.append(attempt)
        self.write(attempt)
        write_code(self.folder(attempt) / "code", code)
        before, lines = self.code(self.bests[-1]) if self.bests else {}, list[str]()
        for path in sorted({*before, *code}):
            old, new = (each.get(path, "").splitlines() for each in (before, code))
            lines += difflib.unified_diff(old, new, f"a/{path}", f"b/{path}", lineterm="")
        if lines:
            files.write(self.folder(attempt) / "code.diff", encode("\n".join([*lines, ""])))

    def write(self, attempt: Attempt) -> None:
        files.write(self.folder(attempt) / _FILE, json.dumps(asdict(attempt), indent=2) + "\n")

    @property
    def has_total(self) -> bool:
        """Whether the fresh seeds of the present best are all done."""
        runs = self.final.final_runs() if self.final.exists else []
        is_done = all(each.run.finished or each.has_diverged for each in runs)
        return is_done and any(each.arm == self.bests[-1].name for each in runs)

    @property
    def results(self) -> Path:
        """The folder of the runs that stand for the loop."""
        best = self.baseline_and_best()[1]
        return self.final.path if self.has_total else self.folder(best)


def _read(folder: Path) -> Attempt:
    number = {"number": int(folder.name)}
    return Run(folder).read(_FILE, lambda content: Attempt(**json.loads(content) | number))


def own_mark(content: bytes) -> Path:
    """Return a file that exists if this user's own `try` has run what `content` describes.

    A loop's best code is seldom that on disk any more, so nothing else tells it from a stranger's.
    """
    return cache_root() / "tried" / files.sha256(content)
