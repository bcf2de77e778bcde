"""Counts how often each test text has been evaluated. It warns, and never blocks."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from heldout.data import named, texts
from heldout.data.cache import cache_root, lock_for
from heldout.runs.folder import Run
from heldout.support import files
from heldout.support.errors import HeldoutError, log


class JointEvaluation(NamedTuple):
    """Models that are evaluated together, such as a study's. They count as one evaluation."""

    name: str
    model_ids: list[str]

    @staticmethod
    def of(folder: Path, runs: Iterable[Run]) -> "JointEvaluation":
        ids = sorted({run.weights_sha256() for run in runs})
        return JointEvaluation(str(folder.absolute()), ids)


def record_if_test_text(
    text: str, model: Run | str, is_test_split: bool = False, joint: JointEvaluation | None = None
) -> None:
    """Record an evaluation if its text is a test split, whatever the user called it.

    `model` is a run, or the name of a pretrained model.
    """
    run = model if isinstance(model, Run) else None
    try:
        splits = run.record.splits if run and run.exists else {}
        digest = files.sha256(text.encode()) if is_test_split else _known_test_hash(text, splits)
        if digest is None:
            return
        if run and not is_test_split and splits.get("validation") == digest != splits.get("test"):
            log.warning(
                "The validation text of %s is the test split of another run or of a named corpus. "
                "It chose this model, so do not report the result as a test result.",
                run.folder,
            )
            return
        if run and not joint:
            joint = JointEvaluation.of(run.folder, [run])
    except (HeldoutError, OSError) as error:  # a loaded model outlives its folder
        log.warning("This test-set evaluation could not be recorded: %s", error)
        return
    if not is_test_split:
        log.info("This text is a test split, so this is recorded as a test-set evaluation.")
    name, model_ids = joint or (str(model), [str(model)])
    record_test_evaluation(digest, name, *model_ids)


def record_test_evaluation(text_sha256: str, model_name: str, *model_ids: str) -> None:
    """Add an evaluation to a test text's log, and warn if the first one had other models."""
    path = _log_path(text_sha256)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    entry: dict[str, Any] = {"time": now, "model": model_name, "model_id": model_ids[0]}
    entry |= {"model_ids": [*model_ids]} if len(model_ids) > 1 else {}
    try:
        with lock_for(path):
            evaluations = json.loads(path.read_bytes()) if path.exists() else []
            if evaluations and evaluations[-1].get("model_ids") == [*model_ids]:
                return  # this is another run of the joint evaluation that is under way
            evaluations.append(entry)
            files.write(path, files.to_json(evaluations, indent=2))
    except (OSError, ValueError) as error:
        log.warning("This test-set evaluation could not be recorded in %s: %s", path, error)
        return
    ids = [set(each.get("model_ids", [each["model_id"]])) for each in evaluations]
    if (models := len(set.union(*ids))) > len(ids[0]):
        log.warning(
            "This test text has now been evaluated %d times, by %d different models. Choosing "
            "between models by their test results tunes on the test set, and makes the winner look "
            "better than it is. Choose on validation, and evaluate the test set once at the end. "
            "Record: %s",
            *(len(evaluations), models, path),
        )


def _known_test_hash(text: str, own_splits: Mapping[str, str]) -> str | None:
    """Return the hash under which this text is known as a test split, if it is one."""
    known = {*texts.cached_test_hashes(), own_splits.get("test")}
    tests = (splits["test"] for splits in named.CORPORA.values() if "test" in splits)
    known |= {each.sha256 for each in tests if each.sha256}
    # Reading a file adds a final newline, which a split that was cut at a sentence lacks.
    hashes = (files.sha256(each.encode()) for each in (text, text.removesuffix("\n")))
    return next((each for each in hashes if each in known or _log_path(each).exists()), None)


def _log_path(text_sha256: str) -> Path:
    return cache_root() / "test-looks" / f"{text_sha256}.json"
