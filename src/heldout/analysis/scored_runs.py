"""The saved scores that `compare` and `report` set side by side, under one window if they can."""

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from heldout.runs.folder import Run, model_label
from heldout.runs.record import substantive_settings, training_of
from heldout.scoring.scores import Scores
from heldout.support.errors import log, require

Spans = tuple[int | None, int | None]  # a window and a stride


@dataclass(frozen=True)
class ScoredRun:
    run: Run
    split: str
    scores: Scores
    settings: dict[str, Any]
    seed: int | None  # None where no seed can change the model
    has_shared_window: bool = False  # chosen because the runs' own differ

    @property
    def name(self) -> str:
        return str(self.run.folder)


def load_scored_runs(paths: Sequence[str], split: str | None = None) -> list[ScoredRun]:
    runs = []
    for path in paths:
        folder = Path(path).expanduser()
        jobs = [] if Run(folder).exists else Run.under(folder)
        for job in jobs:
            if job.finished:
                runs.append(job)
            else:
                log.warning("Leaving out %s, which is unfinished.", job.folder)
        if not jobs:
            runs.append(Run.open(path))
            runs[-1].require_finished()
    require(runs, f"There is no finished run in {', '.join(paths)}.")
    return _on_shared_windows([_entry(run, split) for run in runs])


def _entry(run: Run, split: str | None) -> ScoredRun:
    split = run.meta()["split"] if run.is_evaluation else split or "validation"
    others = [] if run.has_scores(split) else list(_other_windows(run, split).values())
    require(
        split != "test" or others or run.has_scores(split),
        f"{run.folder} has no test scores. `heldout eval {run.folder} --split test` saves them.",
    )
    settings = substantive_settings(run.config())
    kind, seed = model_label(settings.pop("model._target_")), settings.pop("seed", None)
    if kind == "pretrained":
        kind += f":{run.config()['tokenizer']['name']}"
    if kind == "ngram":
        seed = None
        settings = {
            k: v for k, v in settings.items() if k.startswith(("data.", "tokenizer.", "model."))
        }
    else:
        settings |= training_of(run)
    scores = others[0] if others else run.scores(split)
    settings |= {"adapt": True} if scores.protocol.adapt else {}
    settings |= {"per": scores.protocol.per} if scores.protocol.per else {}
    settings |= {"start_token": "every"} if scores.protocol.start_token == "every window" else {}
    return ScoredRun(run, split, scores, {"model": kind} | settings, seed)


def _spans(scores: Scores) -> Spans:
    return scores.protocol.window, scores.protocol.stride


def _other_windows(run: Run, split: str) -> dict[Spans, Scores]:
    """The run's scores under protocols that differ from its own in nothing but these."""
    if run.is_evaluation:
        return {}
    own = run.summary()["validation"]["protocol"]
    return {
        _spans(each): each
        for each in map(run.scores, run.other_scores(split))
        if all(
            getattr(each.protocol, key) == own.get(key) for key in ("name", "per", "start_token")
        )
    }


def _on_shared_windows(entries: list[ScoredRun]) -> list[ScoredRun]:
    windowed = [each for each in entries if each.scores.protocol.window]
    if len({_spans(each.scores) for each in windowed}) < 2:
        return entries
    offers = {
        id(e): _other_windows(e.run, e.split) | {_spans(e.scores): e.scores} for e in windowed
    }
    if not (shared := set.intersection(*map(set, offers.values()))):
        return entries
    best = max(shared, key=lambda spans: (spans[0] or 0, -(spans[1] or 0)))  # the most context
    return [
        dataclasses.replace(each, scores=offers[id(each)][best], has_shared_window=True)
        if id(each) in offers
        else each
        for each in entries
    ]


def window_notes(entries: Sequence[ScoredRun]) -> list[str]:
    windowed = [each for each in entries if each.scores.protocol.window]
    spans = sorted({_spans(each.scores) for each in windowed})
    if any(each.has_shared_window for each in entries):
        return [
            "The runs' own windows differ, so all are compared at window {} and stride {}, which "
            "each was scored with.".format(*spans[0])
        ]
    if len(spans) < 2:
        return []
    commands = []
    for each in windowed:
        if spans[0] not in (_spans(each.scores), *_other_windows(each.run, each.split)):
            options = ["--window", str(spans[0][0]), "--stride", str(spans[0][1])]
            if each.run.is_evaluation:  # it has no model, so it is made anew
                words = [*shlex.split(each.run.meta()["command"]), *options, "--out", "NEW"]
            else:
                words = ["heldout", "eval", each.name, *options, "--split", each.split]
            commands.append(f"`{shlex.join(words).removesuffix(' --split validation')}`")
    listed = ", ".join(f"{window}/{stride}" for window, stride in spans)
    more = ", and the same for the others" * (len(commands) > 3)
    return [
        f"Windows or strides differ ({listed}), and more context alone lowers a loss. For equal "
        f"terms, run {', '.join(commands[:3])}{more}."
    ]
