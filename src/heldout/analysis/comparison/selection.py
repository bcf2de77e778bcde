"""Finds the rows that `--baseline` and `--best-of` select."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from heldout.analysis.comparison.grouping import (
    Part,
    SeedGroup,
    clustered,
    comparable,
    differing_keys,
    settings_to_show,
    unexplained_keys,
)
from heldout.analysis.comparison.scored_runs import Job, ScoredRun, why_unscored
from heldout.analysis.formatting import listed, override_value, settings_text
from heldout.options import CompareOptions
from heldout.runs.study_folder import BASELINE
from heldout.support import schema
from heldout.support.errors import HeldoutError, require

_LEARNING_RATE = re.compile(r"lr_scale|optimizer\.(\w+_)?lr")


def options_for(runs: Sequence[ScoredRun], given: CompareOptions) -> CompareOptions:
    """Check the options' keys against these runs. If they are a study's, it gives the defaults."""
    for flag, keys in [("--by", given.by), ("--best-of", given.best_of)]:
        for key in keys:
            _require_known_key(runs, key, flag)
    studies = {each.study.path: each.study for each in runs if each.study}
    if len(studies) != 1:
        return given
    [study] = studies.values()
    across = [*study.final_runs()[0].condition]
    return given.with_defaults(CompareOptions(BASELINE, across, min_effect=study.min_effect()))


def _require_known_key(runs: Sequence[ScoredRun], key: str, flag: str) -> None:
    if not any(key in each.settings or each.setting(key) is not None for each in runs):
        known = sorted({name for each in runs for name in each.settings})
        raise HeldoutError(f"{flag}: {schema.unknown_key(key, known, '')}")


class Baseline:
    """The meaning of `--baseline` among these runs: an arm, a folder, or values of settings."""

    def __init__(self, text: str, runs: Sequence[ScoredRun], options: CompareOptions) -> None:
        self._text, self._options = text, options
        folder = Path(text).expanduser().resolve()
        for job in runs[0].unscored:
            require(job.run.folder.resolve() != folder, f"--baseline: {why_unscored(job)}")
        self._named = [each for each in runs if each.arm == text] or [
            each for each in runs if folder in (own := each.run.folder.resolve(), own.parent)
        ]
        self._values = {} if self._named else _parse_values(text)
        for key in self._values:
            _require_known_key(runs, key, "--baseline")
            require(
                key not in options.best_of,
                f"--best-of chooses the baseline's {key} too, so --baseline cannot set it. "
                "Name the baseline by another setting, or by its folder.",
            )

    def with_shared_runs(self, parts: Sequence[Part]) -> list[Part]:
        """Add to each part a baseline that lacks the `--by` keys, as an n-gram lacks a width."""
        keys = self._options.by
        shared = {
            each.name: each
            for part in parts
            for each in part.runs
            if keys and self._names(each) and all(each.setting(key) is None for key in keys)
        }
        extended = []
        for by, runs in parts:
            if all(each.name in shared for each in runs):
                continue
            text = runs[0].protocol.text_sha256
            on_this_text = [each for each in shared.values() if each.protocol.text_sha256 == text]
            extended.append(Part(by, runs if any(map(self._names, runs)) else runs + on_this_text))
        return extended or list(parts)

    def index_in(self, groups: Sequence[SeedGroup], by: dict[str, Any]) -> int:
        """Return the index of the baseline's row, or refuse if there is not exactly one."""
        found = [index for index, group in enumerate(groups) if any(map(self._names, group))]
        if not found and self._named and not self._named[0].arm:
            found = self._counterparts([group[0] for group in groups], by)
        found = [index for index in found if not groups[index][0].progress] or found
        if len(found) == 1:
            return found[0]
        place = f" with {settings_text(by)}" if by else ""
        rows = [groups[index][0] for index in found or range(len(groups))]
        shown = zip(rows, settings_to_show(rows, always=[*self._values]), strict=True)
        lines = listed((f"{row.name} {settings_text(own)}" for row, own in shown), "\n  ")
        raise HeldoutError(
            f"--baseline {self._text} fits {len(found)} rows{place}. Name one of these:\n  {lines}"
            "\nIf they differ in a setting, you can also keep its best value with --best-of KEY, "
            "or compare at each of its values with --by KEY."
        )

    def _names(self, run: ScoredRun) -> bool:
        if self._named:
            return any(run.name == each.name for each in self._named)
        return all(_equals(run.setting(key), text) for key, text in self._values.items())

    def _counterparts(self, rows: Sequence[ScoredRun], by: dict[str, Any]) -> list[int]:
        """Return the rows that differ from a named run only in the keys of --by and --best-of."""
        named, keys = self._named[0], [*by, *self._options.best_of]
        # What all rows here have in common belongs to the condition, and not to an arm.
        varying = {key for each in rows for key in differing_keys(rows[0], each)}
        return [i for i, row in enumerate(rows) if not unexplained_keys(row, named, keys) & varying]


def _parse_values(text: str) -> dict[str, str]:
    """Parse one KEY=VALUE, or several with spaces between them."""
    pairs = [each.lstrip("+").partition("=") for each in re.split(r"\s+(?=\+*[\w.]+=)", text)]
    require(
        all(sign for _, sign, _ in pairs),
        f"--baseline {text} is neither one of these runs nor KEY=VALUE, such as model.layers=2.",
    )
    values = {key: value for key, _, value in pairs}
    require(
        "seed" not in values,
        "--baseline cannot be a seed, because seeds are averaged into one row. Name another "
        "setting, or a run's folder.",
    )
    return values


def _equals(value: Any, text: str) -> bool:
    """Tell whether a setting has the value that was typed, so that 1e-2 finds 0.01."""
    if type(value) in (int, float):
        with suppress(ValueError):
            return bool(value == float(text))
    if isinstance(value, str):  # a run keeps the absolute path of its text
        return text in (value, repr(value)) or value == str(Path(text).expanduser().absolute())
    return override_value(value).lower() == text.replace(" ", "").lower()


def keep_best(
    ranked: Sequence[SeedGroup], keys: Sequence[str]
) -> tuple[list[SeedGroup], list[str]]:
    """Keep each arm's best values of `keys`. Return those rows, and notes on unfair tuning.

    An arm is a set of rows that differ in nothing but these keys, and each is one of its trials.
    Without `keys` all rows stay, and the notes are on the learning rates among them.
    """
    finished = [group for group in ranked if not group[0].progress]
    if not keys:
        shown = settings_to_show([group[0] for group in finished])
        rates = sorted({key for each in shown for key in each if _LEARNING_RATE.fullmatch(key)})
        arms = _arms(finished, rates) if rates else []
        is_tuned = any(len(arm) > 1 for arm in arms)
        return list(ranked), _tuning_notes(arms, rates) if is_tuned else []
    if any(group[0].split == "test" for group in finished):
        finished.sort(key=_validation_loss)  # the test split must make no choice
    arms = _arms(finished, keys)
    best = {arm[0].name for arm in arms}
    kept = [group for group in ranked if group[0].progress or group[0].name in best]
    notes = _tuning_notes(arms, keys)
    if len(kept) < len(ranked) and ranked[0][0].split != "test":
        notes.append(
            f"Each arm's best {' and '.join(keys)} was chosen on this text, so its loss is a "
            "little optimistic. For a final result, train new seeds with the chosen values."
        )
    return kept, notes


def _validation_loss(group: SeedGroup) -> float:
    """Return the seeds' mean loss on their validation split, in nats per byte."""
    losses = []
    for each in group:
        require(
            not each.run.is_evaluation,
            f"--best-of chooses on the validation split, and {each.name} holds only test scores. "
            "Name the runs' own folders, with --split test.",
        )
        summary = each.run.summary()["validation"]
        losses.append(math.inf if summary["nats"] is None else summary["nats"] / summary["bytes"])
    return sum(losses) / len(losses)


def _is_trial_of(best: ScoredRun, trial: Job, keys: Sequence[str]) -> bool:
    return best.training_text == trial.training_text and not unexplained_keys(best, trial, keys)


def _arms(ranked: Sequence[SeedGroup], keys: Sequence[str]) -> list[list[ScoredRun]]:
    """Return the first run of each of an arm's rows, with its best row first."""
    return clustered(
        (group[0] for group in ranked),
        lambda trial, arm: trial.arm == arm[0].arm and _is_trial_of(arm[0], trial, keys),
    )


def _tuning_notes(arms: Sequence[Sequence[ScoredRun]], keys: Sequence[str]) -> list[str]:
    # A trial that diverged was tried too, so the value beside it does not lie at an edge.
    failed = [job for arm in arms[:1] for job in arm[0].unscored if job.has_failed]
    counts, edges = {}, defaultdict(list)
    for best, *others in arms:
        if all(best.setting(key) is None for key in keys):
            continue  # an n-gram has no learning rate, so it is not short of trials
        trials = [best, *others, *(job for job in failed if _is_trial_of(best, job, keys))]
        tried = {tuple(comparable(each.setting(key)) for key in keys) for each in trials}
        counts[best.label] = len(tried)
        for key in keys:
            value = best.setting(key)
            numbers = {v for each in trials if type(v := each.setting(key)) in (int, float)}
            # Nothing lies beyond a dropout or a weight decay of 0.
            if len(numbers) > 1 and value != 0 and value in (min(numbers), max(numbers)):
                side = "low" if value == min(numbers) else "high"
                edges[key, side].append(f"{key}={value} in {best.label}")
    notes = [
        f"The best {key} was the {side}est one tried ({listed(places)}). "
        f"Try {side}er values too, since one of them may change the ranking."
        for (key, side), places in edges.items()
    ]
    if len(set(counts.values())) > 1:
        each_count = listed(f"{count} for {name}" for name, count in counts.items())
        notes.append(
            f"The arms had unequal numbers of trials of {' and '.join(keys)}: {each_count}. "
            "More trials alone lower an arm's best loss, so try the same values for all."
        )
    return notes
