"""Decides which runs are independent seeds of one experiment, and so share a row of a comparison.

Names are no evidence of that: a file can be moved, a run copied, a mixture made twice.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.numpy

from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.runs.folder import Run
from heldout.runs.record import source_weights
from heldout.support.errors import HeldoutError
from heldout.support.files import sha256, to_json

SeedGroup = list[ScoredRun]

# These say where a text was. The hashes of the splits say what it was.
_LOCATIONS = ("data.path", "data.validation", "data.test", "data.dataset")
# With the text, its weights, the tokenizer and the seed, these decide each step's tokens.
_BATCH_KEYS = ("batch_size", "model.context", "trainer.accumulate_grad_batches")


class _Candidate:
    """A run, with what is needed to tell whether it is another seed of an experiment."""

    def __init__(self, scored_run: ScoredRun) -> None:
        self.scored_run, self._splits = scored_run, scored_run.run.meta()["splits"]
        settings = {k: v for k, v in scored_run.settings.items() if k not in _LOCATIONS}
        if "start" in settings:  # a hash of the weights that init_from named
            settings.pop("init_from", None)
        used = scored_run.scores.protocol
        scoring = used.window, used.stride, used.precision, used.mixing, used.variant
        row = scored_run.arm, scored_run.progress
        self._experiment = settings, scoring, self._splits.get("train"), row

    def has_same_experiment(self, other: "_Candidate") -> bool:
        ours, theirs = self.scored_run, other.scored_run
        if "validation" in self._splits and "validation" in other._splits:
            validation = [each._splits["validation"] for each in (self, other)]
        else:  # an `eval --out` folder does not record that hash
            validation = [each.settings.get("data.validation") for each in (ours, theirs)]
        return (
            self._experiment == other._experiment
            and validation[0] == validation[1]
            and ours.has_same_tokens(theirs)
        )

    def is_new_seed_beside(self, other: "_Candidate") -> bool:
        return self.has_same_experiment(other) and not self._randomness & other._randomness

    @cached_property
    def _randomness(self) -> set[str]:
        """The seed and hashes of the result and any member nets. Independent runs share none."""
        run, scores = self.scored_run.run, self.scored_run.scores
        # Two real seeds can keep the same model, if neither improves on its initial weights.
        train_losses = to_json([row["train_loss"] for row in run.metrics()])
        result = sha256(scores.log_probs.tobytes() + train_losses.encode())
        # The config of `heldout mix` has nothing in this section but the class.
        is_from_mix = self.scored_run.family == "mixture" and len(run.config()["model"]) == 1
        return {f"seed {self.scored_run.seed}", result, *(_mixed_nets(run) if is_from_mix else [])}


def group_by_seed(scored_runs: Sequence[ScoredRun]) -> list[SeedGroup]:
    """Group the runs. One that would repeat a seed of its group begins another group."""
    groups: list[list[_Candidate]] = []
    for candidate in map(_Candidate, scored_runs):
        fitting = (group for group in groups if all(map(candidate.is_new_seed_beside, group)))
        if group := next(fitting, None):
            group.append(candidate)
        else:
            groups.append([candidate])
    return [[candidate.scored_run for candidate in group] for group in groups]


def repeated_seeds(groups: Sequence[SeedGroup]) -> list[tuple[ScoredRun, ScoredRun]]:
    """Return the pairs of runs that lead separate groups only because they are not independent."""
    firsts = [_Candidate(group[0]) for group in groups if group[0].seed is not None]
    pairs = []
    for index, candidate in enumerate(firsts):
        if earlier := next(filter(candidate.has_same_experiment, firsts[:index]), None):
            pairs.append((earlier.scored_run, candidate.scored_run))
    return pairs


def shares_seeds(a: SeedGroup, b: SeedGroup) -> bool:
    """Tell whether two rows can be paired: they have the same seeds, and so the same batches."""
    if len(a) < 2 or {each.seed for each in a} != {each.seed for each in b}:
        return False
    ours, theirs = a[0], b[0]
    return (
        ours.family == theirs.family == "net"
        and ours.has_same_tokenizer(theirs)
        and ours.run.meta()["splits"].get("train") == theirs.run.meta()["splits"].get("train")
        and all(ours.settings.get(key) == theirs.settings.get(key) for key in _BATCH_KEYS)
        and source_weights(ours.settings) == source_weights(theirs.settings)
    )


def net_weight_hashes(run: Run) -> list[str]:
    """Return a short hash of the weights of each net in a run, which may be a mixture."""
    if "net_weights" in run.meta()["training"]:
        return list(run.meta()["training"]["net_weights"])
    kind = run.model_description()["kind"]
    if kind != "mixture":
        return [run.weights_sha256()[:12]] if kind == "neural" else []

    def hash_members(description: Mapping[str, Any], weights: bytes) -> list[str]:
        arrays = safetensors.numpy.load(weights)
        return [
            sha256(arrays[f"member.{index}"].tobytes())[:12]
            for index, member in enumerate(description["members"])
            if member["model"]["kind"] == "neural"
        ]

    return run.model(hash_members)


def _mixed_nets(run: Run) -> list[str]:
    meta = run.meta()
    if not run.is_evaluation or "net_weights" in meta["training"]:
        return net_weight_hashes(run)
    with suppress(HeldoutError, OSError):  # an older mixture has them only in its own folder
        mixture = Run.open(Path(meta.get("working_directory", "."), meta["model"]))
        if mixture.meta()["training"] == meta["training"]:
            return net_weight_hashes(mixture)
    return ["unknown nets"]
