"""Loads the saved scores that `compare` and `report` set side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from heldout.analysis.commands import eval_command
from heldout.analysis.formatting import listed
from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.runs.folder import Run, model_label
from heldout.runs.identity import compared_settings, net_weight_hashes
from heldout.runs.record import MemberPlan, RunRecord
from heldout.runs.study_folder import StudyFolder
from heldout.scoring.scores import Scores, ScoringProtocol, possible_token_counts
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import sha256, to_json

WindowAndStride = tuple[int | None, int | None]
ModelFamily = Literal["net", "ngram", "mixture", "pretrained"]

# The settings that come from how a model was scored, and not from how it was trained.
PROTOCOL_SETTINGS = (
    *("adapt", "per", "start_token", "start_token_text"),
    *("special_tokens", "end_token"),
)
_FAMILIES: dict[str, ModelFamily] = {"ngram": "ngram", "mixture": "mixture"}
_GROUP_NAMES = {"data": "data.name", "tokenizer": "tokenizer.kind"}


class _UnfinishedError(HeldoutError):
    """A sweep can be compared without a job that has no scores yet."""


@dataclass(frozen=True)
class Job:
    """A run, with the settings that may set it apart from others. It need not have a result."""

    run: Run
    record: RunRecord
    model_class: str
    family: ModelFamily
    settings: dict[str, Any]  # by dotted key, without the seed
    seed: int | None  # None where no seed can change the model

    @staticmethod
    def of(run: Run) -> "Job":
        settings = compared_settings(run)
        target, seed = settings.pop("model._target_"), settings.pop("seed", None)
        family, label = _family(target), model_label(target)
        if target == PRETRAINED_NET:
            label += f":{settings['tokenizer.name']}"
        if family == "ngram":
            sections, seed = ("data.", "tokenizer.", "model."), None
            settings = {key: value for key, value in settings.items() if key.startswith(sections)}
        return Job(run, run.record, target, family, {"model": label} | settings, seed)

    @property
    def name(self) -> str:
        return str(self.run.folder)

    @property
    def training_text(self) -> str | None:
        """The hash of the text that the model was trained on, if that is known."""
        return self.record.splits.get("train")

    @property
    def auto(self) -> set[str]:
        """The keys whose values heldout filled in, for this run or for a mixture's nets."""
        plans: list[RunRecord | MemberPlan] = [self.record, *self.record.member_plans]
        return {key for each in plans for key in (*each.auto, *each.chosen)}

    def setting(self, key: str) -> Any:
        """Return the value of a dotted key or of a config group such as `data`, or else None."""
        groups = {} if self.family == "ngram" else self.record.choices
        named = {group: self.settings.get(name) for group, name in _GROUP_NAMES.items()}
        own = {"seed": self.seed, "model._target_": self.model_class}
        return (groups | named | own | self.settings).get(key)


class Progress(NamedTuple):
    step: int  # of the last validation
    steps: int | None  # None if the clock decides when training ends

    def __str__(self) -> str:
        return f"step {self.step} of {self.steps}" if self.steps else f"step {self.step}"


@dataclass(frozen=True)
class ScoredRun(Job):
    """A run with its scores on one text."""

    split: str  # "validation", "test", or "text" for `eval --text`
    scores: Scores
    progress: Progress | None = None  # of a running job, whose scores are its best so far
    uses_shared_window: bool = False  # true if `scores` were picked because the windows differed
    failed_jobs: Sequence[Job] = ()  # those of the sweep that this run was loaded from
    study: StudyFolder | None = None  # the study that it was loaded from
    arm: str | None = None  # the name that its study gives its row

    @property
    def label(self) -> str:
        return self.arm or self.name

    @property
    def protocol(self) -> ScoringProtocol:
        return self.scores.protocol

    @property
    def window_and_stride(self) -> WindowAndStride:
        return self.protocol.window, self.protocol.stride

    @cached_property
    def randomness(self) -> set[str]:
        """The seed and hashes of the result and any member nets. Independent runs share none."""
        # Two real seeds can keep the same model, if neither improves on its initial weights.
        train_losses = to_json([row["train_loss"] for row in self.run.metrics()])
        result = sha256(self.scores.log_probs.tobytes() + train_losses.encode())
        # The config of `heldout mix` has nothing in this section but the class.
        is_from_mix = self.family == "mixture" and len(self.run.config()["model"]) == 1
        return {f"seed {self.seed}", result, *(net_weight_hashes(self.run) if is_from_mix else [])}

    def with_scores(self, scores: Scores) -> "ScoredRun":
        return replace(self, scores=scores, settings=self.settings | _protocol_settings(scores))

    def eval_command(self, options: Sequence[str] = (), save: bool = False) -> str:
        """Return the command that scores this text again, with more options."""
        if self.protocol.no_end_token and not self.run.is_evaluation:
            options = [*options, "--no-end-token"]
        return eval_command(self.run, self.split, options, save)

    def saved_by_window(self) -> dict[WindowAndStride, Scores]:
        """Return the run's saved scores whose protocol differs from this one only in these two."""
        saved = scores_by_window(self.run, self.split, self.protocol.no_end_token)
        return saved | {self.window_and_stride: self.scores}

    def has_same_tokenizer(self, other: "ScoredRun") -> bool:
        """Whether the vocabularies are equal, and the merges and normalizers where recorded."""
        a, b = self.protocol, other.protocol
        rules = {a.tokenizer_rules_sha256, b.tokenizer_rules_sha256} - {None}
        return a.tokenizer_sha256 == b.tokenizer_sha256 and len(rules) < 2

    def has_same_tokens(self, other: "ScoredRun") -> bool:
        """Whether losses per token of the two, which scored one text, can be compared."""
        a, b = self.scores, other.scores
        if not self.has_same_tokenizer(other):
            return False
        if a.protocol.name == "hf":  # it skips tokens, and how many depends on the window
            return bool(possible_token_counts(a) & possible_token_counts(b))
        if a.protocol.per != b.protocol.per and not (a.lossless and b.lossless):
            return True
        # Options such as --special-tokens make one tokenizer cut a text differently.
        return (len(a.log_probs), a.lossless) == (len(b.log_probs), b.lossless)


def load_scored_runs(
    paths: Sequence[str | Path], split: str | None = None, baseline: str | None = None
) -> list[ScoredRun]:
    """Load runs, sweeps, studies and `eval --out` folders, and `baseline` if it names another."""
    require(paths, "Name the runs to compare, or a sweep's folder.")
    require(
        not any(isinstance(path, list | tuple) for path in paths),
        "Give each folder as an argument of its own, as in compare(*folders).",
    )
    folders = [Path(path).expanduser() for path in paths]
    if baseline and (path := Path(baseline).expanduser()).is_dir():
        named = {each.resolve() for each in folders}
        if named.isdisjoint({path.resolve(), path.resolve().parent}):
            folders.append(path)
    runs = [each for folder in folders for each in _load_folder(folder, split)]
    require(runs, f"There is no finished run in {', '.join(map(str, folders))}.")
    # A sweep and one of its jobs may both be named. A lone run may be compared with itself.
    by_folder: dict[Path, ScoredRun] = {}
    for each in runs:
        by_folder.setdefault(each.run.folder.resolve(), each)
    if len(by_folder) > 1:
        runs = list(by_folder.values())
    # An `eval --text` folder may hold a text that another folder knows to be the split.
    texts = {each.protocol.text_sha256 for each in runs if split in (None, each.split)}
    for each in runs:
        require(
            each.protocol.text_sha256 in texts,
            f"{each.name} holds no scores of the {split} split. Leave --split out, or save them "
            f"with `heldout eval RUN --split {split} --out DIR`.",
        )
    return runs


def scores_by_window(
    run: Run, split: str, no_end_token: bool = False
) -> dict[WindowAndStride, Scores]:
    """Return the saved scores whose protocol differs from the run's own only in these two."""
    if run.is_evaluation or not run.finished:
        return {}
    own = ScoringProtocol(**run.summary()["validation"]["protocol"], no_end_token=no_end_token)
    return {
        (scores.protocol.window, scores.protocol.stride): scores
        for scores in map(run.scores, run.other_scores(split))
        if (scores.protocol.name, scores.protocol.variant) == (own.name, own.variant)
    }


def _load_folder(folder: Path, split: str | None) -> list[ScoredRun]:
    if (study := StudyFolder(folder)).exists:
        return _load_study(study, split)
    if Run(folder).exists or not (jobs := Run.all_in(folder)):
        return [_load(Run.open(folder), split)]
    failed = [Job.of(run) for run in jobs if run.record.status == "failed" and run.has_config]
    found = (_load_or_warn(run, split) for run in jobs)
    return [replace(each, failed_jobs=failed) for each in found if each]


def _load_study(study: StudyFolder, split: str | None) -> list[ScoredRun]:
    """Load a study's final runs, each with its arm and its condition."""
    study.require_final_runs()
    if diverged := [str(each.run.folder) for each in study.final_runs() if each.has_diverged]:
        log.warning("These diverged, so their other seeds are left out too: %s.", listed(diverged))
    loaded = []
    for final in study.comparable_runs():
        if own := _load_or_warn(final.run, split):
            settings = own.settings | final.condition  # a group such as `data` is none otherwise
            loaded.append(replace(own, study=study, arm=final.arm, settings=settings))
    return loaded


def _load_or_warn(run: Run, split: str | None) -> ScoredRun | None:
    try:
        return _load(run, split)
    except _UnfinishedError as error:
        log.warning("Leaving out %s", error)
        return None


def _load(run: Run, split: str | None) -> ScoredRun:
    """Return a finished run, or a running one with the scores of its best validation so far."""
    split, progress = run.record.split or split or "validation", None
    is_training = run.record.status == "running" and not run.is_restartable
    if run.finished:
        scores = _saved_scores(run, split)
    elif is_training and split != "test" and run.metrics() and (so_far := run.scores_so_far()):
        is_timed = run.config().get("budget", {}).get("minutes")
        steps = None if is_timed else run.record.training.steps
        scores, progress = so_far, Progress(run.metrics()[-1]["step"], steps)
    else:
        waiting = (
            "A running job has no test scores, and has validation scores only once it has "
            "validated on the whole text (validation.max_tokens=null). "
        )
        raise _UnfinishedError(
            f"{run.folder}: it is unfinished (status: {run.record.status}). "
            f"{waiting if is_training else ''}If it has stopped, {run.how_to_finish()}."
        )
    loaded = ScoredRun(**vars(Job.of(run)), split=split, scores=scores, progress=progress)
    return loaded.with_scores(scores)


def _saved_scores(run: Run, split: str) -> Scores:
    """Return the scores under the run's own protocol, or else under the nearest saved one."""
    if split != "test" or run.has_scores(split):
        return run.scores(split)
    saved = scores_by_window(run, split) or scores_by_window(run, split, no_end_token=True)
    require(
        saved,
        f"{run.folder} has no test scores. `{eval_command(run, split)}` saves them. Give that "
        "command the folder of a sweep or a study to score all of its runs.",
    )
    return next(iter(saved.values()))


def _family(target: str) -> ModelFamily:
    if target.startswith(PRETRAINED_PREFIX):
        return "pretrained"
    # A user's own net may have any name, NgramModel included.
    return _FAMILIES.get(model_label(target), "net") if target.startswith("heldout.") else "net"


def _protocol_settings(scores: Scores) -> dict[str, Any]:
    """Return those of PROTOCOL_SETTINGS that apply to these scores."""
    protocol = scores.protocol
    values = {
        "adapt": bool(protocol.adapt),
        "per": protocol.per,
        "start_token": protocol.start_token == "every window" and "every",
        "start_token_text": protocol.start_token_overridden and protocol.start_token_text,
        "special_tokens": protocol.special_tokens,
    }
    settings: dict[str, Any] = {key: value for key, value in values.items() if value}
    if protocol.end_token or protocol.no_end_token:
        settings["end_token"] = protocol.end_token
    return settings
