"""The commands, settings and hashes with which a reader can check the report's results."""

from collections.abc import Sequence
from dataclasses import dataclass

from heldout.analysis import commands
from heldout.analysis.comparison.options import CompareOptions
from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.formatting import protocol_details_text, settings_text
from heldout.analysis.report.rows import Row
from heldout.runs.study_folder import StudyFolder
from heldout.scoring.scores import ScoringProtocol


@dataclass(frozen=True)
class Provenance:
    row: Row
    name: str
    settings: str
    protocol: ScoringProtocol
    conditions: str  # the rest of the protocol, in words
    commands: list[str]  # to score the run again, and to train it again
    resumed: str | None  # how the run changed on resuming, which its training command leaves out


def provenance_of(row: Row, scored_run: ScoredRun) -> Provenance:
    run, protocol = scored_run.run, scored_run.scores.protocol
    window = ["--window", str(protocol.window), "--stride", str(protocol.stride)]
    options = window if protocol.window and not run.is_evaluation else []
    eval_command = None if scored_run.is_running else scored_run.eval_command(options)
    train_command = commands.train_command(run)
    return Provenance(
        row=row,
        name=scored_run.name,
        settings=settings_text(row.result["settings"]),
        protocol=protocol,
        conditions=protocol_details_text(protocol.to_dict()),
        commands=[each for each in (eval_command, train_command) if each],
        resumed=scored_run.settings.get("resumed") if train_command else None,
    )


def compare_command(runs: Sequence[ScoredRun], options: CompareOptions) -> str | None:
    """Return the command that prints the report's tables."""
    if len(runs) < 2:
        return None
    split = ["--split", "test"] if any(each.split == "test" for each in runs) else []
    names = dict.fromkeys(map(_name_to_type, runs))
    return commands.heldout_command("compare", *names, *options.arguments(), *split)


def _name_to_type(run: ScoredRun) -> str:
    """Return a run's folder, or that of its study, which alone knows the arms and conditions."""
    parents = run.run.folder.parents if run.study_options else ()
    return next((str(each) for each in parents if StudyFolder(each).exists), run.name)
