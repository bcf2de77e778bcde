"""Loads the saved scores that `compare` and `report` set side by side."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.runs.folder import Run, model_label
from heldout.runs.identity import compared_settings, net_weight_hashes
from heldout.runs.record import MemberPlan, RunRecord
from heldout.runs.study_folder import StudyFolder
from heldout.scoring.protocol import ScoringProtocol
from heldout.scoring.scores import Scores
from heldout.support.errors import log, require
from heldout.support.files import sha256, to_json
from heldout.support.terminal import heldout_command

# The settings that come from how a model was scored, and not from how it was trained.
PROTOCOL_SETTINGS = (
    *("adapt", "per", "start_token", "start_token_text"),
    *("special_tokens", "end_token"),
)
_GROUP_NAMES = {"data": "data.name", "tokenizer": "tokenizer.kind"}


@dataclass(frozen=True)
class Job:
    """A run, with the settings that may set it apart from others. It need not have a result."""

    run: Run
    record: RunRecord
    model_class: str
    family: str  # net, ngram, mixture or pretrained
    settings: dict[str, Any]  # by dotted key, without the seed
    seed: int | None  # None where no seed can change the model
    _: KW_ONLY
    was_named: bool = True  # false if it was found in a folder
    arm: str | None = None  # the name that its study gives its row
    study: StudyFolder | None = None  # the study that was named, and that it was loaded from

    @staticmethod
    def of(run: Run) -> "Job":
        settings = compared_settings(run)
        target, seed = settings.pop("model._target_"), settings.pop("seed", None)
        family = "pretrained" if target.startswith(PRETRAINED_PREFIX) else "net"
        label = model_label(target)
        if label in ("ngram", "mixture") and target.startswith("heldout."):  # and not a user's net
            family = label
        if target == PRETRAINED_NET:
            label += f":{settings['tokenizer.name']}"
        if family == "ngram":
            sections, seed = ("data.", "tokenizer.", "model."), None
            settings = {key: value for key, value in settings.items() if key.startswith(sections)}
        if family == "mixture" and run.finished and not net_weight_hashes(run):
            seed = None
        return Job(run, run.record, target, family, {"model": label} | settings, seed)

    @property
    def name(self) -> str:
        return str(self.run.folder)

    @property
    def label(self) -> str:
        return self.arm or self.name

    @property
    def has_failed(self) -> bool:
        return self.record.status == "failed" or self.record.failure is not None

    @property
    def outcome(self) -> str:
        """What became of a job that has no scores."""
        return "failed" if self.has_failed else "unfinished"

    @property
    def is_pretrained(self) -> bool:
        return self.family == "pretrained" or self.model_class == PRETRAINED_NET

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
    unscored: Sequence[Job] = ()  # the jobs that were loaded with it, and have no result

    @property
    def protocol(self) -> ScoringProtocol:
        return self.scores.protocol

    @property
    def window_and_stride(self) -> tuple[int | None, int | None]:
        return self.protocol.window, self.protocol.stride

    @property
    def has_other_window(self) -> bool:
        """Whether these are a run's scores under another window or stride than its own."""
        own = self.protocol if self.run.is_evaluation or self.progress else _own_protocol(self.run)
        return (own.window, own.stride) != self.window_and_stride

    @cached_property
    def has_full_window(self) -> bool:
        """Whether the window is all that the model can see, and so was nobody's choice."""
        # A fine-tuned net can see more than it was trained on, and a recurrent one has no limit.
        # Under the hf protocol, the window also decides which tokens are skipped.
        if (
            self.model_class == PRETRAINED_NET
            or self.has_other_window
            or self.protocol.name == "hf"
        ):
            return False
        if self.family == "net":
            context = self.settings.get("model.context") or 0
            return self.window_and_stride == (context, max(1, context // 2))
        # Unless told otherwise, a pretrained model and each member of a mixture take their own.
        is_typed = re.search(" --(window|stride)[ =]", self.record.command or "")
        return not (is_typed or self.settings.get("validation.window"))

    @cached_property
    def kept_parent(self) -> bool:
        parent = None if self.progress else self.record.continuation
        return parent is not None and parent.parent_sha256 == self.run.weights_sha256()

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

    def other_scores(self) -> list[Scores]:
        """Return the scores of this text that `eval` saved in the run, with other options."""
        own = self.protocol.name, self.protocol.text_sha256
        saved = map(self.run.scores, self.run.other_scores(self.split))
        return [each for each in saved if (each.protocol.name, each.protocol.text_sha256) == own]

    def has_same_tokenizer(self, other: "ScoredRun") -> bool:
        """Whether the vocabularies are equal, and the merges and normalizers where recorded."""
        a, b = self.protocol, other.protocol
        rules = {a.tokenizer_rules_sha256, b.tokenizer_rules_sha256} - {None}
        return a.tokenizer_sha256 == b.tokenizer_sha256 and len(rules) < 2

    def has_same_tokens(self, other: "ScoredRun") -> bool:
        """Whether losses per token of the two, which scored one text, can be compared."""
        a, b = self.scores, other.scores
        # Word vocabularies that one rule built from two texts are compared on their shared words.
        rules = [
            {k: v for k, v in e.settings.items() if k.startswith("tokenizer.")}
            for e in (self, other)
        ]
        if not (
            self.has_same_tokenizer(other)
            or (a.protocol.tokenizer == "word" and rules[0] == rules[1])
        ):
            return False
        # These change which tokens are scored, and `obstacle` bars a verdict for them.
        skips = a.protocol.name == "hf" and self.window_and_stride != other.window_and_stride
        if (skips or a.protocol.per != b.protocol.per) and not (a.lossless and b.lossless):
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
    jobs = [each for folder in folders for each in _load_folder(folder, split)]
    # A sweep and one of its jobs may both be named. A lone run may be compared with itself.
    by_folder: dict[Path, Job] = {}
    for job in jobs:
        by_folder.setdefault(job.run.folder.resolve(), job)
    if len(by_folder) > 1:
        jobs = list(by_folder.values())
    unscored = [each for each in jobs if not isinstance(each, ScoredRun)]
    runs = [replace(each, unscored=unscored) for each in jobs if isinstance(each, ScoredRun)]
    reasons = " ".join(map(why_unscored, unscored))
    require(runs, f"There is no finished run in {', '.join(map(str, folders))}. {reasons}".strip())
    # An `eval --text` folder may hold a text that another folder knows to be the split.
    texts = {each.protocol.text_sha256 for each in runs if split in (None, each.split)}
    for each in runs:
        require(
            each.protocol.text_sha256 in texts,
            f"{each.name} holds no scores of the {split} split. Leave --split out, or save them "
            f"with `heldout eval RUN --split {split} --out DIR`.",
        )
    return runs


def why_unscored(job: Job) -> str:
    """Say why a job has no result, and what would give it one."""
    if job.record.failure:
        return f"{job.name} failed: {job.record.failure}."
    waiting = (
        "A running job has no test scores, and has validation scores only once it has validated on "
        "the whole text (validation.max_tokens=null). "
    )
    return (
        f"{job.name} is unfinished (status: {job.record.status}). "
        f"{waiting if _is_training(job) else ''}If it has stopped, {job.run.how_to_finish()}."
    )


def runs_and_studies_in(folder: Path) -> list[Run | StudyFolder]:
    """Return what a folder stands for: the study that it is, or what is below it. A run has []."""
    if (study := StudyFolder(folder)).exists:
        study.require_final_runs()
        return [study]
    return [] if Run(folder).exists else list(_below(folder))


def _below(folder: Path) -> Iterator[Run | StudyFolder]:
    """Look at any depth, but not inside a run or a study, whose own runs are parts of it."""
    children = (each for each in folder.glob("[!.]*") if each.is_dir())
    for child in sorted(children, key=lambda each: (len(each.name), each.name)):
        if (study := StudyFolder(child)).exists:
            yield study
        elif (run := Run(child)).exists:
            yield from [] if run.is_export else [run]
        elif not any(map(child.samefile, child.absolute().parents)):  # a link may lead back up
            yield from _below(child)


def _load_folder(folder: Path, split: str | None) -> Iterator[Job]:
    if not (found := runs_and_studies_in(folder)):
        yield _load(Run.open(folder), split)
    for each in found:
        if isinstance(each, StudyFolder):
            yield from _load_study(each, split, was_named=each.path == folder)
        elif each.has_config:
            yield replace(_load(each, split), was_named=False)
        else:
            log.warning("Leaving out %s, which has no config.yaml.", each.folder)


def _load_study(folder: StudyFolder, split: str | None, was_named: bool) -> Iterator[Job]:
    """Load a study's final runs, each with its arm and its condition."""
    comparable = {each.run.folder for each in folder.comparable_runs()}
    study = folder if was_named else None  # its baseline is not that of the runs around it
    for final in folder.final_runs():
        if final.has_diverged or final.run.folder in comparable:
            job = _load(final.run, split)
            settings = job.settings | final.condition  # a group such as `data` is none otherwise
            yield replace(job, settings=settings, arm=final.arm, was_named=was_named, study=study)


def _load(run: Run, split: str | None) -> Job:
    """Return a job with its scores, which for a running one are those of its best validation."""
    run.require_whole("Score it with `heldout eval MODEL --text FILE --out DIR`, and compare that.")
    job, progress = Job.of(run), None
    split = job.record.split or split or "validation"
    if run.finished:
        scores = _saved_scores(run, split)
    elif _is_training(job) and split != "test" and run.metrics() and (best := run.scores_so_far()):
        is_timed = run.config().get("budget", {}).get("minutes")
        steps = None if is_timed else job.record.training.steps
        scores, progress = best, Progress(run.metrics()[-1]["step"], steps)
    else:
        return job
    return ScoredRun(**vars(job), split=split, scores=scores, progress=progress).with_scores(scores)


def _is_training(job: Job) -> bool:
    return job.record.status == "running" and not job.run.is_restartable


def _own_protocol(run: Run) -> ScoringProtocol:
    return ScoringProtocol(**run.summary()["validation"]["protocol"])


def _saved_scores(run: Run, split: str) -> Scores:
    """Return the scores under the run's own protocol, or else under the nearest saved one."""
    if split != "test" or run.has_scores(split):
        return run.scores(split)
    own, saved = _own_protocol(run), [run.scores(name) for name in run.other_scores(split)]
    wanted = [(own.name, replace(own, no_end_token=each).variant) for each in (False, True)]
    near = [s for each in wanted for s in saved if (s.protocol.name, s.protocol.variant) == each]
    require(
        near,
        f"{run.folder} has no test scores. `{heldout_command('eval', run.folder)} --split test` "
        "saves them. Give that command the folder of a sweep or a study to score all of its runs.",
    )
    return near[0]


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
