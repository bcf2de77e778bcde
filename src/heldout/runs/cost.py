"""What a run cost to train, as its meta.json records it."""

from collections.abc import Sequence
from typing import Any

from heldout.runs.folder import Run

COST_KEYS = ("parameters", "embedding_parameters", "train_tokens", "train_flops", "train_seconds")


def training_cost(run: Run) -> dict[str, Any]:
    """Return a value for each of COST_KEYS. It is None where the run did not record one."""
    training = run.meta().get("training", {})
    older = {"parameters": training.get("parameters")}
    if "ngrams" in training:
        older["parameters"] = sum(training["ngrams"])
    return dict.fromkeys(COST_KEYS) | older | dict(training.get("cost", {}))


def record_cost(run: Run, **cost: float | None) -> None:
    run.update_meta(training=run.meta()["training"] | {"cost": cost})


def mixture_cost(members: Sequence[Run]) -> dict[str, Any]:
    """Return the sum of the members' costs. An n-gram model adds only its seconds."""
    costs = [("ngrams" in each.meta()["training"], training_cost(each)) for each in members]
    total = {}
    for key in COST_KEYS:
        values = [cost[key] for is_ngram, cost in costs if key == "train_seconds" or not is_ngram]
        total[key] = sum(values) if values and None not in values else None
    return total
