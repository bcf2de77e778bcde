"""Begins and finishes a run folder, for `train`, `mix`, `eval --out` and `RunWriter` alike."""

import math
import platform
import shutil
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from heldout.data.corpus import Corpus
from heldout.models.sampling import Sampler
from heldout.options import SamplingSettings
from heldout.runs import leakage
from heldout.runs.folder import Run
from heldout.runs.record import RunRecord
from heldout.scoring.model import LanguageModel
from heldout.scoring.scores import Scores
from heldout.support import machine
from heldout.support.errors import Stopped

SAMPLE_TOKENS = 300  # for the writers that have no `sample_tokens` setting
SAMPLE_TOP_P = 0.85  # the unlikeliest tokens would put a misspelling in almost every line
_PACKAGES = ("heldout", "torch", "lightning", "tokenizers", "numpy")


def begin(run: Run, corpus: Corpus, config: Mapping[str, Any]) -> None:
    """Write a training run's record, tokenizer and settings. A resumed run keeps its history."""
    record = _started(run.record if run.exists else RunRecord(status="running", kind="training"))
    record.data, record.tables = corpus.label, corpus.tables
    record.splits = {name: split.sha256 for name, split in corpus.splits.items()}
    run.write_record(record)
    run.write_tokenizer(corpus.tokenizer.to_json())
    run.write_config(config)


@contextmanager
def writing_anew(
    run: Run, record: RunRecord, config: Mapping[str, Any], command: str
) -> Iterator[None]:
    """Begin the folder of a command that cannot be resumed, and hold its lock for the block."""
    record.command, record.working_directory = command, str(Path.cwd())
    with run.locked():
        run.require_unused()
        run.write_record(_started(record))
        run.write_config(config)
        yield


def save_evaluation(
    out: Run, run: Run | None, scores: Scores, *, model: str, split: str, data: str, command: str
) -> None:
    """Write the folder of `eval --out`, which `compare` and `report` take like a run.

    `run` is the run that was scored, or None for a pretrained model.
    """
    record = RunRecord(status="running", kind="evaluation", model=model, split=split, data=data)
    if run:
        scored = run.record
        record.training = scored.training
        record.splits = {name: each for name, each in scored.splits.items() if name == "train"}
        record.auto, record.chosen = scored.auto, scored.chosen
        record.member_plans = scored.member_plans
    config = run.config() if run else {"model": {"_target_": model}}
    with writing_anew(out, record, config, command):
        out.write_scores(split, scores)
        if run:
            leakage.write_texts(out, leakage.texts_of(run))
        with out.updating() as record:
            record.status = "finished"


def mark_stopped(run: Run, error: BaseException) -> None:
    if not isinstance(error, OSError):  # a full disk would refuse the status too
        is_interrupted = isinstance(error, Stopped | KeyboardInterrupt | SystemExit)
        with run.updating() as record:
            record.status = "interrupted" if is_interrupted else "failed"


def finish(
    run: Run,
    model: LanguageModel,
    scores: Scores,
    sample_tokens: int = SAMPLE_TOKENS,
    seed: int = 0,
) -> None:
    """Write the validation scores and a sample of text, and mark the run as finished."""
    summary = run.write_scores("validation", scores)
    if run.record.training.steps_per_epoch is None:  # the model took no optimizer steps
        run.write_metrics([_only_metrics_row(summary)])
    sampling = SamplingSettings(sample_tokens, top_p=SAMPLE_TOP_P, seed=seed)
    run.write_samples("".join(Sampler(model, sampling).generate()))
    with run.updating() as record:
        record.status = "finished"
    run.delete_scores_so_far()


def _only_metrics_row(summary: Mapping[str, Any]) -> dict[str, Any]:
    row = {"epoch": 1, "step": 0, "train_loss": None, "val_loss": summary["loss"]}
    row |= {"val_perplexity": summary["perplexity"], "val_tokens": summary["tokens"]}
    row |= {"val_capped": False, "tokens_per_second": None}
    for name, source in summary.get("sources", {}).items():
        if source["loss"] is None:  # all of it repeats the training text
            continue
        row |= {f"val_{key}/{name}": source[key] for key in ("loss", "perplexity", "tokens")}
        if interval := source["perplexity_ci95"]:
            row[f"val_loss_margin/{name}"] = math.log(interval[1]) - source["loss"]
    return row


def _started(record: RunRecord) -> RunRecord:
    """Note in the record that this process now writes the run, and on what software and machine."""
    record.status, record.id = "running", record.id or uuid.uuid4().hex[:12]
    record.started = datetime.now(UTC).isoformat(timespec="seconds")
    record.versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            record.versions[package] = metadata.version(package)
    record.hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": machine.cores(),
        "memory_bytes": machine.memory_bytes(),
    }
    record.git_commit = _git_commit()
    return record


def _git_commit() -> str | None:
    """Return the commit of the checkout that heldout runs from, or None if it is installed."""
    checkout = Path(__file__).parents[3]
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40"]
    if not ((checkout / ".git").exists() and shutil.which("git")):
        return None
    done = subprocess.run([*command, "--exclude=*"], cwd=checkout, capture_output=True, text=True)
    return done.stdout.strip() or None
