"""Keeps each arm's best value of the `--best-of` keys, and notes where the tuning was unfair.

An arm is a set of rows that differ in nothing but the tuned keys. Each of its rows is a trial.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from heldout.analysis.comparison.notes import listed
from heldout.analysis.comparison.scored_runs import FailedJob, ScoredRun
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.analysis.comparison.settings import comparable, differing_keys, varies_with
from heldout.support.errors import require

_LEARNING_RATE = re.compile(r"lr_scale|optimizer\.(\w+_)?lr")


@dataclass
class _Arm:
    rows: list[SeedGroup]  # best first
    # A trial that diverged was tried too, so the value beside it does not lie at an edge.
    failed: list[FailedJob] = field(default_factory=list)

    @property
    def best(self) -> ScoredRun:
        return self.rows[0][0]

    def values(self, key: str) -> list[Any]:
        finished = [row[0].setting(key) for row in self.rows]
        return finished + [each.settings.get(key) for each in self.failed]

    def trial_count(self, keys: Sequence[str]) -> int:
        return len(set(zip(*(map(comparable, self.values(key)) for key in keys), strict=True)))


def keep_best(
    ranked: Sequence[SeedGroup], keys: Sequence[str]
) -> tuple[list[SeedGroup], list[str]]:
    """Return the rows that stay, in their order, and the notes on how the arms were tuned.

    Without `keys` all rows stay, and the notes are on the learning rates among them.
    """
    finished = [group for group in ranked if not group[0].is_running]
    if not keys:
        rates = _varied_learning_rates(finished)
        arms = _arms(finished, rates) if rates else []
        tuned = any(len(arm.rows) > 1 for arm in arms)
        return list(ranked), _notes(arms, rates) if tuned else []
    if any(group[0].split == "test" for group in finished):
        finished = _by_validation_loss(finished)
    arms = _arms(finished, keys)
    kept = [g for g in ranked if g[0].is_running or any(g is arm.rows[0] for arm in arms)]
    notes = _notes(arms, keys)
    if len(kept) < len(ranked) and ranked[0][0].split != "test":
        notes.append(
            f"Each arm's best {' and '.join(keys)} was chosen on this text, so its loss is a "
            "little optimistic. For a final result, train new seeds with the chosen values."
        )
    return kept, notes


def _varied_learning_rates(groups: Sequence[SeedGroup]) -> list[str]:
    keys = {key for g in groups for key in g[0].settings if _LEARNING_RATE.fullmatch(key)}
    return [key for key in sorted(keys) if len({g[0].setting(key) for g in groups} - {None}) > 1]


def _by_validation_loss(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Rank rows of test scores by their validation loss, so that the test split makes no choice."""
    for each in (each for group in groups for each in group):
        require(
            not each.run.is_evaluation,
            f"--best-of chooses on the validation split, and {each.name} holds only test scores. "
            "Name the runs' own folders, with --split test.",
        )

    def nats_per_byte(group: SeedGroup) -> float:
        summaries = [each.run.summary()["validation"] for each in group]
        losses = [math.inf if s["nats"] is None else s["nats"] / s["bytes"] for s in summaries]
        return sum(losses) / len(losses)

    return sorted(groups, key=nats_per_byte)


def _arms(ranked: Sequence[SeedGroup], keys: Sequence[str]) -> list[_Arm]:
    def is_trial_of(arm: _Arm, trial: ScoredRun | FailedJob) -> bool:
        texts = [each.run.meta()["splits"].get("train") for each in (arm.best, trial)]
        differing = differing_keys(arm.best, trial)
        return texts[0] == texts[1] and all(
            varies_with(key, keys, arm.best, trial) for key in differing
        )

    arms: list[_Arm] = []
    for group in ranked:
        fitting = (a for a in arms if a.best.arm == group[0].arm and is_trial_of(a, group[0]))
        if found := next(fitting, None):
            found.rows.append(group)
        else:
            arms.append(_Arm([group]))
    failed = {job.run.folder: job for group in ranked for job in group[0].failed_jobs}
    for arm in arms:
        arm.failed = [job for job in failed.values() if is_trial_of(arm, job)]
    return arms


def _notes(arms: Sequence[_Arm], keys: Sequence[str]) -> list[str]:
    # An n-gram has no learning rate, so it is not short of trials.
    arms = [arm for arm in arms if any(arm.best.setting(key) is not None for key in keys)]
    notes = [note for key in keys for note in _edge_notes(arms, key)]
    counts = {arm.best.label: arm.trial_count(keys) for arm in arms}
    if len(set(counts.values())) > 1:
        trials = listed(f"{count} for {name}" for name, count in counts.items())
        notes.append(
            f"The arms had unequal numbers of trials of {' and '.join(keys)}: {trials}. More "
            "trials alone lower an arm's best loss, so try the same values for all."
        )
    return notes


def _edge_notes(arms: Sequence[_Arm], key: str) -> list[str]:
    edges: dict[str, list[str]] = {"lowest": [], "highest": []}
    for arm in arms:
        best, tried = arm.best.setting(key), arm.values(key)
        numbers = {each for each in tried if type(each) in (int, float)}
        # Nothing lies beyond a dropout or a weight decay of 0.
        if len(numbers) > 1 and best != 0 and best in (min(numbers), max(numbers)):
            edge = "lowest" if best == min(numbers) else "highest"
            edges[edge].append(f"{key}={best} in {arm.best.label}")
    return [
        f"The best {key} was the {edge} one tried ({listed(places)}). "
        f"Try {edge.replace('est', 'er')} values too, since one of them may change the ranking."
        for edge, places in edges.items()
        if places
    ]
