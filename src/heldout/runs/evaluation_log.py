"""Counts how often each test text has been scored. It warns, and never blocks."""

import json
from datetime import UTC, datetime

from heldout.data.cache import cache_root, lock_beside
from heldout.support import files
from heldout.support.errors import log


def record_test_evaluation(text_sha256: str, model_name: str, model_id: str) -> None:
    ledger = cache_root() / "test-looks" / f"{text_sha256}.json"
    when = datetime.now(UTC).isoformat(timespec="seconds")
    try:
        with lock_beside(ledger):
            looks = json.loads(ledger.read_bytes()) if ledger.exists() else []
            looks.append({"time": when, "model": model_name, "model_id": model_id})
            files.write(ledger, files.to_json(looks, indent=2))
    except (OSError, ValueError) as error:
        log.warning("This look at the test text could not be recorded in %s: %s", ledger, error)
        return
    models = len({look["model_id"] for look in looks})
    if models > 1:
        log.warning(
            "This test text has now had %d looks, by %d different models. Choosing between models "
            "by their test figures tunes on the test set, and makes the winner look better than it "
            "is. Choose on validation, and score the test set once at the end. Record: %s",
            *(len(looks), models, ledger),
        )
