"""Reads a run's results from the files that docs/run-folder.md describes, as any script can."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml


@dataclass(frozen=True)
class RunFolder:
    folder: Path

    def validation(self) -> dict[str, Any]:
        """Return the final result on the validation text."""
        return json.loads(self._text("summary.json"))["validation"]

    def meta(self) -> dict[str, Any]:
        return json.loads(self._text("meta.json"))

    def config(self) -> dict[str, Any]:
        return yaml.safe_load(self._text("config.yaml"))

    def metrics(self) -> list[dict[str, Any]]:
        """Return a row for each validation so far."""
        if not (self.folder / "metrics.jsonl").exists():
            return []
        return [json.loads(line) for line in self._text("metrics.jsonl").splitlines()]

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8")
