"""Builds the shell commands that notes and reports offer. Each one runs as it is printed."""

import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from heldout.runs.folder import Run
from heldout.support import trust
from heldout.support.terminal import heldout_command


def eval_command(run: Run, split: str, options: Sequence[str] = (), save: bool = False) -> str:
    """Return the command that scores this folder's model on its text again, with more options.

    With `save`, the command for an `eval --out` folder writes a new folder beside it.
    """
    if run.is_evaluation:
        return _recorded_command(
            run, [*options, *(["--out", unused_folder_beside(run)] if save else [])]
        )
    split_option = [] if split == "validation" else ["--split", split]
    return heldout_command("eval", str(run.folder), *options, *split_option, *_trust_code(run))


def train_command(run: Run) -> str | None:
    """Return the command that makes this run again in a new folder, if heldout made it."""
    record = run.record
    if run.is_evaluation or record.own_trainer:
        return None
    if record.command:  # `heldout mix`
        trust_code = [] if "--trust-code" in shlex.split(record.command) else _trust_code(run)
        return _recorded_command(run, [*trust_code, "--out", unused_folder_beside(run)])
    config = ["--config-path", str(run.folder.absolute()), "--config-name", "config"]
    trust_code = ["trust_code=true"] if trust.outside(trust.names_in(run.config())) else []
    return heldout_command("train", *config, "out=null", "resume=false", *trust_code)


def _recorded_command(run: Run, options: Sequence[str]) -> str:
    """Return the command that wrote this folder, without its `--out` and with these options."""
    record, replaced = run.record, {"--out", *({"--window", "--stride"} & set(options))}
    kept, words = [], iter(shlex.split(record.command or "")[1:])
    for word in words:
        if word in replaced:
            next(words, None)
        elif word.partition("=")[0] not in replaced:
            kept.append(word)
    return heldout_command(*kept, *options, directory=record.working_directory)


def unused_folder_beside(run: Run) -> str:
    """Return the folder that a command from this module gives as `--out`."""
    names = (f"{run.folder.resolve()}-{number}" for number in count(2))
    return next(name for name in names if not Path(name).exists())


def _trust_code(run: Run) -> list[str]:
    return ["--trust-code"] if trust.outside(trust.names_in(run.model_description())) else []
