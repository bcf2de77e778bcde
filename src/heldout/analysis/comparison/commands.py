"""Builds the shell commands that notes and reports offer.

None of them trusts a run's code, since the run may be a stranger's. Its refusal names the flag.
"""

import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.runs.folder import Run
from heldout.support.terminal import heldout_command


def eval_command(
    scored: ScoredRun, spans: tuple[int, int] | None = None, no_end_token: bool = False
) -> str:
    """Return the command that gives these scores again, or others with a window and a stride."""
    run, is_new = scored.run, spans or no_end_token
    window, stride = spans or (scored.window_and_stride if scored.has_other_window else (0, 0))
    options = ["--window", str(window), "--stride", str(stride)] if window else []
    if no_end_token or (scored.protocol.no_end_token and not run.is_evaluation):
        options.append("--no-end-token")
    if run.is_evaluation:  # such a folder holds one result, so another goes beside it
        out = ["--out", unused_folder_beside(run)] if is_new else []
        return _recorded_command(run, [*options, *out])
    split = [] if scored.split == "validation" else ["--split", scored.split]
    return heldout_command("eval", run.folder, *options, *split)


def train_command(run: Run) -> str | None:
    """Return the command that makes this run again in a new folder, if heldout made it."""
    record = run.record
    if run.is_evaluation or record.own_trainer:
        return None
    if record.command:  # `heldout mix`
        return _recorded_command(run, ["--out", unused_folder_beside(run)])
    config = ["--config-path", str(run.folder.absolute()), "--config-name", "config"]
    return heldout_command("train", *config, "out=null", "resume=false")


def _recorded_command(run: Run, options: Sequence[str]) -> str:
    """Return the command that wrote this folder, without its `--out` and with these options."""
    record, replaced = run.record, {"--out", *({"--window", "--stride"} & set(options))}
    kept, words = [], iter(shlex.split(record.command or "")[1:])
    for word in words:
        if word in replaced:
            next(words, None)
        elif word.partition("=")[0] not in (*replaced, "--trust-code"):
            kept.append(word)
    return heldout_command(*kept, *options, directory=record.working_directory)


def unused_folder_beside(run: Run) -> str:
    """Return the folder that a command from this module gives as `--out`."""
    names = (f"{run.folder.resolve()}-{number}" for number in count(2))
    return next(name for name in names if not Path(name).exists())
