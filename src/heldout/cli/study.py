"""`heldout study`: runs a study, and prints its tables and its findings."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from heldout.analysis.evaluation import score_test_split
from heldout.analysis.formatting import number, settings_text
from heldout.cli import printing
from heldout.cli.compare import print_tables
from heldout.cli.launcher import HydraLauncher, conditions_of
from heldout.options import StudyOptions
from heldout.runs.folder import Run
from heldout.runs.study_folder import StudyFolder
from heldout.studies.design import Study, key_of, merged
from heldout.studies.results import StudyResult, conclude
from heldout.studies.runner import make_runs
from heldout.support.errors import Stopped, log, require
from heldout.support.terminal import heldout_command


def run_study(
    arguments: Sequence[str], options: StudyOptions, embedded: bool = False
) -> StudyResult:
    """Run a study, or go on with one. If it is `embedded`, this process is the user's own."""
    study, out = _study_and_folder(arguments, options)
    conditions = conditions_of(study.across)
    folder = StudyFolder(out or Run.new(Path("runs"), "study").folder)
    try:
        cells = make_runs(study, conditions, folder, HydraLauncher(study, folder.path, embedded))
    except (Exception, Stopped, KeyboardInterrupt):
        if not out and not any(folder.path.iterdir()):
            folder.path.rmdir()
        elif folder.is_under_way and folder.study_file.read_text("utf-8") == study.to_yaml():
            log.info("To continue: %s", heldout_command("study", folder.study_file))
        raise
    if study.test:
        score_test_split(folder)
    return conclude(study, cells, folder)


def _study_and_folder(arguments: Sequence[str], options: StudyOptions) -> tuple[Study, str | None]:
    """Read the arguments, the first of which may be a study file or a study's folder."""
    out, saved = None, None
    if arguments and Path(arguments[0]).expanduser().exists():
        path, arguments = Path(arguments[0]).expanduser(), arguments[1:]
        own = StudyFolder(path if path.is_dir() else path.parent)
        file = own.study_file if path.is_dir() else path
        require(file.is_file(), f"{path} holds no study.yaml. For a new study, use out=DIR.")
        saved = Study.read(file)
        out = str(own.path) if own.exists and file == own.study_file else None
    elif arguments and arguments[0].endswith(".yaml"):
        require("=" in arguments[0], f"There is no study file {arguments[0]}.")
    overrides = []
    for each in arguments:
        if key_of(each) == "out":
            out = each.partition("=")[2]
        elif each.lower() != "resume=true":  # a study always continues what its folder holds
            overrides.append(each)
    flags: dict[str, Any] = dict(vars(options), across=list(options.across))
    flags["changes"] = list(flags.pop("change"))
    given = {key: value for key, value in flags.items() if value not in (None, [])}
    if saved:
        study = dataclasses.replace(saved, overrides=merged(saved.overrides, overrides), **given)
    else:
        study = Study(overrides, given.pop("changes", []), **given)
    return study, out


def print_study(result: StudyResult, as_json: bool) -> None:
    summary = result.summary
    if as_json:
        return printing.as_json(summary)
    if summary["trials"]:
        _print_trials(summary["trials"])
    if result.comparisons and not result.comparisons[0].by:
        printing.heading("Fresh seeds at the chosen values" if summary["trials"] else "Results")
    print_tables(result.comparisons)
    for note in summary["notes"]:
        printing.say(f"warning: {note}")
    printing.say(f"\nThe tables, the report and study.yaml are in {summary['folder']}.\n")
    for sentence in summary["findings"]:
        printing.say(sentence)


def _print_trials(trials: list[dict[str, Any]]) -> None:
    key, rows = trials[0]["key"], []
    for each in trials:
        values = [trial["value"] for trial in each["losses"]]
        losses = [trial["loss"] for trial in each["losses"] if trial["loss"] is not None]
        outcome = ["", "diverged", ""]
        if losses:
            outcome = [f"{each['best']:g}", number(min(losses), 4), f"{each['chosen']:g}"]
        arm = f"{each['name']} {settings_text(each['condition'])}".strip()
        rows.append([arm, str(len(values)), f"{min(values):g} to {max(values):g}", *outcome])
    printing.heading(f"Tuning {key} on the validation text")
    header = ["arm", "trials", "range", "best", "its loss", "chosen"]
    printing.table(header, rows, right=(1, 3, 4, 5))
    if any(each["chosen"] != each["best"] for each in trials):
        printing.say("A chosen value is estimated from the best trial and its two neighbours.")
