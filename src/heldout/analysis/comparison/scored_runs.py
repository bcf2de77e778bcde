"""Loads the saved scores that `compare` and `report` set side by side."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from heldout.analysis.commands import eval_command, heldout_command
from heldout.analysis.comparison.options import CompareOptions
from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.runs.folder import Run, model_label
from heldout.runs.record import substantive_settings, training_of
from heldout.runs.study_folder import BASELINE, StudyFolder
from heldout.scoring.scores import Scores, ScoringProtocol, possible_token_counts
from heldout.support.errors import HeldoutError, log, require

WindowAndStride = tuple[int | None, int | None]
ModelFamily = Literal["net", "ngram", "mixture", "pretrained"]

# The settings that come from how a model was scored, and not from how it was trained.
PROTOCOL_SETTINGS = (
    *("adapt", "per", "start_token", "start_token_text"),
    *("special_tokens", "end_token"),
)
_FAMILIES: dict[str, ModelFamily] = {"ngram": "ngram", "mixture": "mixture"}
_GROUP_NAMES = {"data": "data.name", "tokenizer": "tokenizer.kind"}


class Progress(NamedTuple):
    step: int  # of the last validation
    steps: int | None  # None if the clock decides when training ends


class FailedJob(NamedTuple):
    run: Run
    settings: dict[str, Any]


@dataclass(frozen=True)
class ScoredRun:
    """A folder's scores on one text, with the settings that may set it apart from other runs."""

    run: Run
    split: str  # "validation", "test", or "text" for `eval --text`
    scores: Scores
    family: ModelFamily
    settings: dict[str, Any]  # by dotted key, without the seed
    seed: int | None  # None where no seed can change the model
    uses_shared_window: bool = False  # true if `scores` were picked because the windows differed
    arm: str | None = None  # the name that a study gives this run's row
    progress: Progress | None = None  # of a job that is still running
    failed_jobs: Sequence[FailedJob] = ()  # those of the sweep that this run was loaded from
    study_options: CompareOptions | None = None  # the defaults for the runs of a study's folder

    @property
    def name(self) -> str:
        return str(self.run.folder)

    @property
    def label(self) -> str:
        return self.arm or self.name

    @property
    def is_running(self) -> bool:
        """Whether training goes on. `scores` are then those of the best model so far."""
        return self.progress is not None

    def setting(self, key: str) -> Any:
        """Return the value of a dotted key or of a config group such as `data`, or else None."""
        if key in self.settings:
            return self.settings[key]
        if key == "seed":
            return self.seed
        if key == "model._target_":
            return self.run.config()["model"]["_target_"]
        if named := _GROUP_NAMES.get(key):
            return self.settings.get(named)
        return None if self.family == "ngram" else self.run.meta().get("choices", {}).get(key)

    def eval_command(self, options: Sequence[str] = (), save: bool = False) -> str:
        """Return the command that scores this text again, with more options."""
        if self.scores.protocol.no_end_token and not self.run.is_evaluation:
            options = [*options, "--no-end-token"]
        return eval_command(self.run, self.split, options, save)

    def saved_by_window(self) -> dict[WindowAndStride, Scores]:
        """Return the run's saved scores whose protocol differs from this one only in these two."""
        saved = scores_by_window(self.run, self.split, self.scores.protocol.no_end_token)
        return saved | {window_and_stride(self.scores): self.scores}

    def has_same_tokenizer(self, other: "ScoredRun") -> bool:
        """Whether the vocabularies are equal, and the merges and normalizers where recorded."""
        a, b = self.scores.protocol, other.scores.protocol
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
        # Older scores have no hash of the merges and the normalizer, which show in these.
        return (len(a.log_probs), a.lossless) == (len(b.log_probs), b.lossless)


def load_scored_runs(paths: Sequence[str], split: str | None = None) -> list[ScoredRun]:
    """Load runs, sweeps and `eval --out` folders."""
    scored_runs = [each for path in paths for each in _load_path(path, split)]
    require(scored_runs, f"There is no finished run in {', '.join(paths)}.")
    # A sweep and one of its jobs may both be named. A lone run may be compared with itself.
    by_folder: dict[Path, ScoredRun] = {}
    for each in scored_runs:
        by_folder.setdefault(each.run.folder.resolve(), each)
    if len(by_folder) > 1:
        scored_runs = list(by_folder.values())
    if split:
        _require_split(scored_runs, split)
    return scored_runs


def _load_path(path: str, split: str | None) -> list[ScoredRun]:
    folder = Path(path).expanduser()
    if (study := StudyFolder(folder)).exists:
        return _load_study(study, split)
    if Run(folder).exists or not (jobs := Run.all_in(folder)):
        run = Run.open(path)
        if running := _load_running(run, split):
            return [running]
        require(not _is_training(run), f"{run.folder} {_why_no_scores(run, split)}")
        run.require_finished()
        return [_load(run, split)]
    loaded, failed = [], []
    for job in jobs:
        if running := _load_running(job, split):
            loaded.append(running)
        elif job.finished:
            loaded.append(_load(job, split))
        elif _is_training(job):
            log.warning("Leaving out %s, which %s", job.folder, _why_no_scores(job, split))
        else:
            log.warning("Leaving out %s, which is unfinished.", job.folder)
            if job.meta()["status"] == "failed" and job.has_config:
                failed.append(FailedJob(job, _training_settings(job)[1]))
    return [dataclasses.replace(each, failed_jobs=failed) for each in loaded]


def _load_study(study: StudyFolder, split: str | None) -> list[ScoredRun]:
    """Load a study's final runs, each with its arm and its condition."""
    study.require_final_runs()
    finals, loaded = study.comparable_runs(), []
    for each in study.final_runs():
        if each.has_diverged:
            log.warning(
                "%s diverged, so the other seeds with its settings are left out too.",
                each.run.folder,
            )
    for each in finals:
        if split == "test" and each.run.finished and not each.run.has_scores(split):
            command = heldout_command("eval", str(study.path), "--split", "test")
            raise HeldoutError(f"{each.run.folder} has no test scores. `{command}` saves them all.")
        own = _load(each.run, split) if each.run.finished else _load_running(each.run, split)
        if own is None:
            log.warning("Leaving out %s, which is unfinished.", each.run.folder)
            continue
        options = CompareOptions(BASELINE, [*each.condition], min_effect=study.min_effect())
        settings = own.settings | each.condition  # a group such as `data` is no setting otherwise
        loaded.append(
            dataclasses.replace(own, arm=each.arm, settings=settings, study_options=options)
        )
    return loaded


def _is_training(run: Run) -> bool:
    return run.meta()["status"] == "running" and not run.is_restartable


def _load_running(run: Run, split: str | None) -> ScoredRun | None:
    if split == "test" or not _is_training(run):
        return None
    rows, scores = run.metrics(), run.scores_so_far()
    if not (rows and scores):
        return None
    steps = (
        None
        if run.config().get("budget", {}).get("minutes")
        else run.meta()["training"].get("steps")
    )
    return dataclasses.replace(
        _scored_run(run, "validation", scores), progress=Progress(rows[-1]["step"], steps)
    )


def _why_no_scores(run: Run, split: str | None) -> str:
    rows, state = run.metrics(), "is unfinished (status: running)"
    if split == "test":
        reason = "and so has no test scores"
    elif rows and rows[-1]["val_capped"]:
        reason = (
            f"and validates on only a part of the text (loss {rows[-1]['val_loss']:.4f} at step "
            f"{rows[-1]['step']}). A job with validation.max_tokens=null can be compared as it runs"
        )
    else:
        reason = "and has saved no validation scores yet"
    return f"{state}, {reason}. Wait for it, or if it was killed, {run.how_to_finish()}."


def _load(run: Run, split: str | None) -> ScoredRun:
    split = run.meta()["split"] if run.is_evaluation else split or "validation"
    others: list[Scores] = []
    if not run.has_scores(split):
        others += scores_by_window(run, split).values()
        others += scores_by_window(run, split, no_end_token=True).values()
    if split == "test" and not (others or run.has_scores(split)):
        command = eval_command(run, split)
        raise HeldoutError(f"{run.folder} has no test scores. `{command}` saves them.")
    return _scored_run(run, split, others[0] if others else run.scores(split))


def _scored_run(run: Run, split: str, scores: Scores) -> ScoredRun:
    family, settings, seed = _training_settings(run)
    return ScoredRun(run, split, scores, family, settings | protocol_settings(scores), seed)


def _training_settings(run: Run) -> tuple[ModelFamily, dict[str, Any], int | None]:
    """Return a run's kind of model, its settings, and its seed if that matters."""
    settings = substantive_settings(run.config())
    target, seed = settings.pop("model._target_"), settings.pop("seed", None)
    family, label = _family(target), model_label(target)
    if target == PRETRAINED_NET:
        label += f":{run.config()['tokenizer']['name']}"
    if family == "ngram":
        seed = None
        settings = {
            k: v for k, v in settings.items() if k.startswith(("data.", "tokenizer.", "model."))
        }
    else:
        settings |= training_of(run)
    if "members" in settings:  # older mixtures list them in the order in which they were named
        settings["members"] = "+".join(sorted(settings["members"].split("+")))
    return family, {"model": label} | settings, seed


def _family(target: str) -> ModelFamily:
    if target.startswith(PRETRAINED_PREFIX):
        return "pretrained"
    # A user's own net may have any name, NgramModel included.
    return _FAMILIES.get(model_label(target), "net") if target.startswith("heldout.") else "net"


def protocol_settings(scores: Scores) -> dict[str, Any]:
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


def _require_split(scored_runs: Sequence[ScoredRun], split: str) -> None:
    """Refuse an `eval --out` folder unless it, or another folder, shows its text to be `split`."""
    texts = {each.scores.protocol.text_sha256 for each in scored_runs if each.split == split}
    for each in scored_runs:
        held = "a text given with --text" if each.split == "text" else f"the {each.split} split"
        require(
            each.scores.protocol.text_sha256 in texts,
            f"{each.name} holds scores of {held}, not of the {split} split. Leave --split out, or "
            f"save that split's scores with `heldout eval RUN --split {split} --out DIR`.",
        )


def window_and_stride(scores: Scores) -> WindowAndStride:
    return scores.protocol.window, scores.protocol.stride


def scores_by_window(
    run: Run, split: str, no_end_token: bool = False
) -> dict[WindowAndStride, Scores]:
    """Return the saved scores whose protocol differs from the run's own only in these two."""
    if run.is_evaluation or not run.finished:
        return {}
    own = ScoringProtocol(**run.summary()["validation"]["protocol"], no_end_token=no_end_token)
    return {
        window_and_stride(scores): scores
        for scores in map(run.scores, run.other_scores(split))
        if (scores.protocol.name, scores.protocol.variant) == (own.name, own.variant)
    }
