"""`heldout study`: runs a study, and prints its tables and its findings."""

import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from heldout.analysis.formatting import number, settings_text
from heldout.cli import printing
from heldout.cli.compare import print_tables
from heldout.cli.launcher import HydraLauncher, axes_of, names_in
from heldout.cli.overrides import require_value, trusts_code
from heldout.options import StudyOptions
from heldout.runs import moved
from heldout.runs.folder import Run, write_lock
from heldout.runs.saved_code import came_with, own_modules, own_modules_of
from heldout.runs.study_folder import StudyFolder
from heldout.studies.checks import check_cells, edited_files, require_same_code
from heldout.studies.design import Cell, Study, conditions_of, key_of, merged, split_change
from heldout.studies.results import StudyResult, conclude, score_final_runs
from heldout.studies.runner import Runner
from heldout.support import trust
from heldout.support.errors import log, require
from heldout.support.terminal import heldout_command
from heldout.training.environment.process_state import stopping_at_once
from heldout.training.records.input_hashes import code_in


def run_study(arguments: Sequence[str], options: StudyOptions) -> StudyResult:
    """Run a study, or go on with one."""
    request = _Request(arguments, options)
    study = request.study
    folder = StudyFolder(request.out or Run.new(Path("runs"), "study").folder)
    is_new = not folder.exists
    with stopping_at_once(), ExitStack() as stack:
        if not request.out:
            stack.callback(lambda: None if any(folder.path.iterdir()) else folder.path.rmdir())
        folder.require_unused_or_study()
        cells = study.cells(request.conditions, folder.path)
        runner = Runner(study, cells, folder)
        if runs := runner.finished_runs() if request.file else []:
            if edited := _edited(cells):
                log.info("These results are from the code in the runs. %s has changed.", edited)
            stack.enter_context(write_lock(folder.path))
        else:
            launcher = request.launcher(cells, folder)
            setups = check_cells(study, cells, folder, launcher)
            stack.enter_context(write_lock(folder.path))
            try:
                runs = runner.make_runs(setups, launcher)
            except BaseException:  # an interruption, or a job that failed
                trusted = ["trust_code=true"] if request.trust_code else []
                log.info("To continue: %s", heldout_command("study", folder.study_file, *trusted))
                raise
        with request.trusting(cells, folder.path, unless=is_new):
            score_final_runs(folder, "test" if study.test else "validation")
        folder.write_study(study.to_yaml())
        return conclude(study, runs, folder)


class _Request:
    """The command's arguments, the first of which may be a study file or a study's folder."""

    def __init__(self, arguments: Sequence[str], options: StudyOptions) -> None:
        self.file: Path | None = None
        self.out: str | None = None
        if arguments and os.path.exists(path := Path(arguments[0]).expanduser()):
            home, arguments = StudyFolder(path if path.is_dir() else path.parent), arguments[1:]
            self.file = home.study_file if path.is_dir() else path
            require(
                self.file.is_file(), f"{path} holds no study.yaml. For a new study, use out=DIR."
            )
            self.out = str(home.path) if home.exists and self.file == home.study_file else None
        elif arguments and arguments[0].endswith(".yaml"):
            require("=" in arguments[0], f"There is no study file {arguments[0]}.")
        self.trust_code, overrides = trusts_code(arguments), []
        for each in arguments:
            if key_of(each) == "out":
                self.out = None if (out := require_value(each)) == "null" else out
            # A study always continues what its folder holds.
            elif key_of(each) != "trust_code" and each.lower() != "resume=true":
                overrides.append(each)
        own = [each for change in options.change for each in split_change(change)[1]]
        self._typed = [*overrides, *own, *options.across, *options.ladder, options.config_dir or ""]
        flags: dict[str, Any] = {
            "changes" if key == "change" else key: list(value) if type(value) is tuple else value
            for key, value in vars(options).items()
        }
        given = {key: value for key, value in flags.items() if value not in (None, [])}
        if self.file:
            saved = Study.read(self.file)
            overrides = merged(saved.overrides, overrides)
            self.study = dataclasses.replace(saved, overrides=overrides, **given)
        else:
            self.study = Study(overrides, given.pop("changes", []), **given)
            is_tuning = (overrides or options.tune) and self.study.tuned_keys([])
            require(
                options.change or options.ladder or is_tuning,
                'Name what to test, as in --change "model.layers=4", or a job to tune.',
            )
        self.conditions = conditions_of(axes_of(self.study.across), axes_of(self.study.ladder))

    def trusting(
        self, cells: Sequence[Cell], folder: Path, unless: bool = False
    ) -> AbstractContextManager[None]:
        """Allow what the user has typed, and their own modules with which `cells` were begun."""
        allowed = {*self._typed, *re.findall(r"[\w.]+", " ".join(self._typed))}
        for cell in () if (unless := unless or self.trust_code) else cells:
            setup = cell.read_setup()
            allowed |= own_modules(folder, code_in(setup.inputs if setup else {}), {})
            allowed.update(*map(own_modules_of, cell.runs))
        remark = f", whose {own} differs from the one here," if (own := _edited(cells)) else ""
        return trust.only(allowed, f"The study in {folder}{remark}", unless)

    def launcher(self, cells: Sequence[Cell], folder: StudyFolder) -> HydraLauncher:
        """Check what the study's file names, before Hydra or a job acts on any of it."""
        study, places = self.study, {}
        needs_trust = self.file and not self.trust_code
        require_same_code(cells, "Edited code needs trust_code=true." if needs_trust else "")
        if self.file:
            stored = self.file.parent
            cells, places = study.cells(self.conditions, stored), self._places(stored)
            if self.trust_code and (setup := cells[0].read_setup()) and setup.directory:
                sys.path.append(setup.directory)  # its modules are there
            varied = [o for e in cells for o in (*e.arm.overrides, *e.condition.overrides)]
            names = list(names_in({*study.overrides, *varied} - {*self._typed}))
            if own := study.config_dir:
                place = Path(places.get(f"config_dir={own}", own)).expanduser()
                names += [own] if came_with(stored, place) else []
            with self.trusting(cells, stored):
                trust.require_trusted(names)
        return HydraLauncher(study, folder.path, places, self.trust_code)

    def _places(self, stored: Path) -> dict[str, str]:
        """Find the files that the stored study names. A typed path means just what it says."""
        typed, found = " ".join(self._typed), {}
        for each, (place, digest) in StudyFolder(stored).places().items():
            key, _, path = each.partition("=")
            # The path may be in quotes, in a list, or among the values of --across.
            pattern = rf"{re.escape(key)}=(\S*[,\['\"])?{re.escape(path)}($|[] ,'\"])"
            if not (re.search(pattern, typed) or (key == "config_dir" and path in self._typed)):
                found[each] = moved.find(key, path, place, digest, stored)
                if os.path.abspath(found[each]) != os.path.abspath(os.path.expanduser(path)):
                    log.info("Taking the study's %s from %s.", each, found[each])
        return found


def _edited(cells: Sequence[Cell]) -> str:
    return ", ".join(sorted({file for cell in cells for file in edited_files(cell).values()}))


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
        printing.say(f"\nThe tables, the figures and the report are in {summary['folder']}.\n")
    for sentence in summary["findings"]:
        printing.say(sentence)


def _print_trials(trials: list[dict[str, Any]]) -> None:
    rows = []
    for each in trials:
        values = [trial["value"] for trial in each["losses"]]
        losses = [trial["loss"] for trial in each["losses"] if trial["loss"] is not None]
        outcome = ["", "diverged", ""]
        if losses:
            outcome = [f"{each['best']:g}", number(min(losses), 4), f"{each['chosen']:g}"]
        arm = f"{each['name']} {settings_text(each['condition'])}".strip()
        tried = f"{min(values):g} to {max(values):g}"
        rows.append([arm, each["key"], str(len(values)), tried, *outcome])
    printing.heading("Tuning on the validation text")
    header = ["arm", "setting", "trials", "range", "best", "its loss", "chosen"]
    printing.table(header, rows, right=(2, 4, 5, 6))
    if any(each["chosen"] != each["best"] for each in trials):
        printing.say("A chosen value is estimated from the best trial and its two neighbours.")
    if {"lr_scale", "optimizer.lr"} <= {each["key"] for each in trials}:
        printing.say("A learning rate includes lr_scale: the trial's, or if chosen, the final one.")
