"""`heldout study`: runs a study, and prints its tables and its findings."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from heldout.analysis.evaluation import score_test_split
from heldout.analysis.formatting import number, settings_text
from heldout.cli import printing
from heldout.cli.compare import print_tables
from heldout.cli.launcher import HydraLauncher, conditions_of, names_in
from heldout.options import StudyOptions
from heldout.runs.code_hashes import hash_modules
from heldout.runs.folder import Run
from heldout.runs.moved import relocated
from heldout.runs.saved_code import came_with, own_modules, own_modules_of
from heldout.runs.study_folder import StudyFolder
from heldout.studies.checks import check_cells
from heldout.studies.design import Cell, Condition, Study, key_of, merged, split_change
from heldout.studies.results import StudyResult, conclude, share_windows
from heldout.studies.runner import CellRuns, finished_runs, make_runs
from heldout.support import trust
from heldout.support.errors import Stopped, log, require
from heldout.support.terminal import heldout_command
from heldout.training.inputs import code_in


def run_study(
    arguments: Sequence[str], options: StudyOptions, embedded: bool = False
) -> StudyResult:
    """Run a study, or go on with one. If it is `embedded`, this process is the user's own."""
    request = _Request(arguments, options)
    study, conditions = request.study, conditions_of(request.study.across)
    folder = StudyFolder(request.out or Run.new(Path("runs"), "study").folder)
    is_new = not folder.exists
    with ExitStack() as stack:
        try:
            folder.require_unused_or_study()
            cells = study.cells(conditions, folder.path)
            if finished := finished_runs(study, cells, folder) if request.file else []:
                _note_changed_code(finished)
                stack.enter_context(folder.locked())
            else:
                launcher = request.launcher(folder, conditions, embedded)
                setups = check_cells(study, cells, folder, launcher)
                stack.enter_context(folder.locked())
            runs = finished or make_runs(study, cells, setups, folder, launcher)
        except (Exception, Stopped, KeyboardInterrupt):
            if not request.out and not any(folder.path.iterdir()):
                folder.path.rmdir()
            elif folder.is_under_way and folder.study_file.read_text("utf-8") == study.to_yaml():
                trusted = ["trust_code=true"] if request.trust_code else []
                log.info("To continue: %s", heldout_command("study", folder.study_file, *trusted))
            raise
        with request.trusting(cells, folder.path, unless=is_new):
            if study.test:
                score_test_split(folder)
            share_windows(folder, "test" if study.test else "validation", trust_code=True)
        folder.write_study(study.to_yaml())
        return conclude(study, runs, folder)


class _Request:
    """The command's arguments, the first of which may be a study file or a study's folder."""

    def __init__(self, arguments: Sequence[str], options: StudyOptions) -> None:
        self.file: Path | None = None
        self.out: str | None = None
        if arguments and os.path.exists(path := Path(arguments[0]).expanduser()):
            own, arguments = StudyFolder(path if path.is_dir() else path.parent), arguments[1:]
            self.file = own.study_file if path.is_dir() else path
            require(
                self.file.is_file(), f"{path} holds no study.yaml. For a new study, use out=DIR."
            )
            self.out = str(own.path) if own.exists and self.file == own.study_file else None
        elif arguments and arguments[0].endswith(".yaml"):
            require("=" in arguments[0], f"There is no study file {arguments[0]}.")
        self.trust_code, overrides = False, []
        for each in arguments:
            if key_of(each) == "out":
                self.out = each.partition("=")[2]
            elif each.lower() == "trust_code=true":
                self.trust_code = True
            elif each.lower() != "resume=true":  # a study always continues what its folder holds
                overrides.append(each)
        self._typed = [*overrides, *options.change, *options.across, options.config_dir or ""]
        flags: dict[str, Any] = dict(vars(options), across=list(options.across))
        flags["changes"] = list(flags.pop("change"))
        given = {key: value for key, value in flags.items() if value not in (None, [])}
        if self.file:
            saved = Study.read(self.file)
            overrides = merged(saved.overrides, overrides)
            self.study = dataclasses.replace(saved, overrides=overrides, **given)
        else:
            self.study = Study(overrides, given.pop("changes", []), **given)

    def trusting(
        self, cells: Sequence[Cell], folder: Path, unless: bool = False
    ) -> AbstractContextManager[None]:
        """Allow what the user has typed, and their own modules with which `cells` were begun."""
        allowed = {*self._typed, *re.findall(r"[\w.]+", " ".join(self._typed))}
        for cell in () if self.trust_code or unless else cells:
            setup = cell.read_setup()
            allowed |= own_modules(folder, code_in(setup.inputs if setup else {}), {})
            allowed.update(*map(own_modules_of, cell.runs))
        return trust.only(allowed, f"The study in {folder}", unless=self.trust_code or unless)

    def launcher(
        self, folder: StudyFolder, conditions: Sequence[Condition], embedded: bool
    ) -> HydraLauncher:
        """Check what the study's file names, before Hydra or a job acts on any of it."""
        study, roots = self.study, list[Path]()
        if self.file:
            stored = self.file.parent
            cells = study.cells(conditions, stored)
            setup = cells[0].read_setup()
            roots = [Path(setup.directory)] if setup and setup.directory else []
            if self.trust_code:  # its modules are there, if this is another directory
                sys.path.extend(map(str, roots))
            roots += stored.resolve().parents
            names = list(names_in(self._stored_overrides()))
            if study.config_dir and came_with(
                stored, Path(relocated(study.config_dir, roots, "config_dir")).expanduser()
            ):
                names.append(study.config_dir)
            with self.trusting(cells, stored):
                trust.require_trusted(names)
        return HydraLauncher(study, folder.path, roots, self.trust_code, embedded)

    def _stored_overrides(self) -> Iterator[str]:
        study = self.study
        yield from (each for each in study.overrides if each not in self._typed)
        for change in {*study.changes} - {*self._typed}:
            yield from split_change(change)
        for axis in {*study.across} - {*self._typed}:
            yield from (each.overrides[0] for each in conditions_of([axis]))


def _note_changed_code(finished: Sequence[CellRuns]) -> None:
    fixed = {name: e for cell in finished for name, e in code_in(cell.setup.inputs).items()}
    if changed := [name for name, e in hash_modules(fixed).items() if fixed.get(name, e) != e]:
        log.info("These results are from the code in the runs. %s has changed.", ", ".join(changed))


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
    if result.comparisons:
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
