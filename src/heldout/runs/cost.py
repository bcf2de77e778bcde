"""TEMPORARY: use RunRecord.cost, set_cost and record.mixture_cost.

The cost of a run that began with `init_from=RUN` includes that of its ancestors.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from heldout.runs.folder import Run

_SPENDING_KEYS = ("train_tokens", "train_flops", "train_seconds")
COST_KEYS = ("parameters", "embedding_parameters", *_SPENDING_KEYS)


def training_cost(run: Run) -> dict[str, Any]:
    """Return a value for each of COST_KEYS. It is None where the run did not record one."""
    training = run.meta().get("training", {})
    older = {"parameters": training.get("parameters")}
    if "ngrams" in training:
        older["parameters"] = sum(training["ngrams"])
    return dict.fromkeys(COST_KEYS) | older | dict(training.get("cost", {}))


def spent_on(run: Run | None) -> dict[str, Any]:
    """Return the tokens, FLOPs and seconds that a run passes on to one that continues it."""
    cost = training_cost(run) if run else {}
    return {key: cost.get(key) for key in _SPENDING_KEYS}


def record_cost(run: Run, **cost: float | None) -> None:
    """Record what this job has spent. `training.cost` adds the parent's cost to it."""
    meta = run.meta()
    costs: dict[str, Any] = {"cost": cost}
    if parent := meta.get("continuation", {}).get("parent_cost"):
        total = {key: _sum([cost.get(key), parent[key]]) for key in _SPENDING_KEYS}
        costs = {"cost": cost | total, "own_cost": cost}
    run.update_meta(training=meta["training"] | costs)


def mixture_cost(members: Sequence[Run], with_parents: bool = True) -> dict[str, Any]:
    """Return the sum of the members' costs. An n-gram model adds only its seconds."""
    costs: list[tuple[bool, Mapping[str, Any]]] = []
    for member in members:
        training = member.meta()["training"]
        own = {} if with_parents else training.get("own_cost", {})
        costs.append(("ngrams" in training, training_cost(member) | own))
    return {
        key: _sum([cost[key] for is_ngram, cost in costs if key == "train_seconds" or not is_ngram])
        for key in COST_KEYS
    }


def _sum(values: Sequence[Any]) -> Any:
    return sum(values) if values and None not in values else None
