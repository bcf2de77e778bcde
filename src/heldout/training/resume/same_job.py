"""Refuses to resume a run if its text, or a setting that must stay fixed, has changed."""

import math
import shlex
from collections.abc import Mapping
from typing import Any

from heldout.data.corpus import Corpus
from heldout.runs import record
from heldout.runs.folder import Run
from heldout.support.errors import HeldoutError, log, require

# These may change on resuming, as when a run that diverged continues at a lower learning rate.
_MAY_CHANGE = (
    *("optimizer.", "scheduler.", "trainer.", "callbacks", "budget.", "early_stopping."),
    *("batch_size", "lr_scale"),
)
_MAY_NOT_CHANGE = ("optimizer.kind", "optimizer._target_", "optimizer.average")
_LENGTH_KEYS = (
    *("budget.minutes", "budget.epochs", "budget.steps"),
    *("trainer.max_epochs", "trainer.max_steps", "trainer.max_time"),
)
_GROUP_KEYS = ("embedding_lr", "embedding_weight_decay", "other_lr")


def require_same_text(run: Run, corpus: Corpus) -> None:
    _refuse(run, _text_changes(run, corpus))


def require_same_job(run: Run, config: Mapping[str, Any], corpus: Corpus) -> None:
    """Refuse the changes that a checkpoint cannot follow, and warn of all others."""
    changed = {}
    if run.has_config:
        changed = record.changes(_comparable(record.requested_config(run)), _comparable(config))
    if run.finished and not _text_changes(run, corpus):
        _refuse_more_training(run, changed)
    refused = {
        key: values
        for key, values in changed.items()
        if key in _MAY_NOT_CHANGE or not key.startswith(_MAY_CHANGE)
    }
    _refuse(run, _text_changes(run, corpus) + record.describe_changes(refused))
    if not changed:
        return
    listed = "; ".join(record.describe_changes(changed))
    finished_members = [each for each in Run.all_in(run.members) if each.finished]
    require(
        run.finished or not any(each.metrics()[-1]["step"] for each in finished_members),
        f"Cannot resume {run.folder} with these changes: {listed}\nOne of this mixture's nets has "
        "finished without them. Leave them out, or start another mixture with a new out=.",
    )
    outcome = "is finished, and ignores" if run.finished else "continues with"
    log.warning("%s %s these changes: %s", run.folder, outcome, listed)


def _refuse_more_training(run: Run, changed: Mapping[str, list[Any]]) -> None:
    """Refuse a larger budget for a finished run, whose learning rate has decayed to zero."""
    if run.model_description()["kind"] == "ngram":
        return
    last = (Run.all_in(run.members) or [run])[-1].metrics()[-1]
    done = {"steps": last["step"], "epochs": last["epoch"], "minutes": 0}
    for key in (key for key in _LENGTH_KEYS if key in changed):
        before, now = changed[key]
        before = done.get(key.replace("_", ".").rpartition(".")[2]) if before is None else before
        further = f"{key}={now}"
        if isinstance(now, int | float) and isinstance(before, int | float) and now > 0:
            if not 0 <= before < now:
                continue
            more = now - before if key == "budget.minutes" else math.ceil(now - before)
            further = f"{key}={round(more, 6)}"
        elif key != "trainer.max_time" or now is None:
            continue
        raise HeldoutError(
            f"{run.folder} is finished, so resume=true cannot train it to {key}={now}. To train it "
            "further, start a new run from its weights:\n"
            f"  heldout train init_from={shlex.quote(str(run.folder))} {further} out=NEW_FOLDER"
        )


def _comparable(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that affect training, plus derived values that must not change."""
    settings = record.training_fingerprint(config, {}, {})
    accumulation_steps = settings["trainer.accumulate_grad_batches"]
    batch_size = settings["batch_size"]  # a mixture's can be "auto"
    sequences = (
        f"auto x {accumulation_steps}" if batch_size == "auto" else batch_size * accumulation_steps
    )
    has_groups = any(settings.get(f"optimizer.{key}") is not None for key in _GROUP_KEYS)
    return settings | {
        "sequences in a step": sequences,
        "whether budget.minutes is set": settings.get("budget.minutes") is not None,
        f"any of optimizer.{', '.join(_GROUP_KEYS)} is set": has_groups,
    }


def _text_changes(run: Run, corpus: Corpus) -> list[str]:
    """Compare the texts by their hashes, so that the files may have moved."""
    meta = run.meta()
    return [
        f"data: the {name} text differs (it was from {meta['data']}){record.older_reader_hint(run)}"
        for name in ("train", "validation")
        if meta["splits"][name] != corpus.splits[name].sha256
    ]


def _refuse(run: Run, differences: list[str]) -> None:
    listed = "".join(f"\n  {each}" for each in differences)
    require(
        not differences,
        f"Cannot resume {run.folder}, because these settings make it another job:{listed}\n"
        "Leave them out to resume with the run's saved settings. To start a new run from its "
        "weights, use init_from= with a new out=.",
    )
