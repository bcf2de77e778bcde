"""`heldout try`: trains an attempt until it is kept or discarded, and a loop's fresh seeds."""

import json
import logging
import re
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

from heldout.analysis.comparison import notes
from heldout.analysis.comparison.compare import Row, row_of
from heldout.analysis.comparison.equal_terms import common_unit, on_equal_terms
from heldout.analysis.comparison.scored_runs import ScoredRun, load_scored_runs
from heldout.analysis.evaluation import share_window
from heldout.analysis.formatting import listed
from heldout.data.corpus import Corpus
from heldout.data.repeats import find_repeats
from heldout.job import Job, resolve
from heldout.runs import identity, leakage, moved
from heldout.runs.code_hashes import hash_source
from heldout.runs.folder import Run
from heldout.runs.ledger import Attempt, Ledger, own_mark
from heldout.runs.study_folder import BASELINE, FinalRun
from heldout.studies import sequential
from heldout.studies.design import DIVERGED
from heldout.studies.sequential import Spread
from heldout.support import files, importing, trust, user_code
from heldout.support.errors import Diverged, HeldoutError, log, require
from heldout.support.schema import flatten
from heldout.support.terminal import logger_restored, set_up_logging
from heldout.training.environment import process_state
from heldout.training.jobs import train
from heldout.training.records.input_hashes import Inputs, changed_inputs, inputs_of

# Each attempt has seeds of its own, so no loop can fit itself to any. The fresh ones come last.
_SEEDS_APART, _FINAL_SEEDS = 1000, range(995, 1000)
_FIXED_KEYS = ("seed", "validation.window", "validation.stride", "data.score_repeats")
_TEXTS = ("text.validation", "text.test")


class Loop:
    """Trains a ledger's attempts from their saved code."""

    def __init__(self, ledger: Ledger, trust_code: bool) -> None:
        self._ledger, self._trust_code = ledger, trust_code

    def require_trusted(self, attempt: Attempt, names: Sequence[str] = ()) -> None:
        """Refuse a stranger's attempt that names code, in its settings or among `names`."""
        is_trusted = self._trust_code or own_mark(self._content(attempt)).exists()
        with trust.only((), str(self._ledger.folder(attempt)), unless=is_trusted):
            trust.require_trusted([*names, *trust.names_in(attempt.config)])
            trust.require_trusted(["trust_code"] * attempt.config["trust_code"])
            user_code.require_trusted(self._ledger.code(attempt))

    def _content(self, attempt: Attempt) -> bytes:
        code = self._ledger.code(attempt)
        return json.dumps([attempt.all_overrides, attempt.config, code]).encode()

    def attempt(self, job: Job, note: str, overrides: list[str], merged: list[str]) -> Attempt:
        """Add an attempt to the ledger and judge it. Wrong settings are refused, with no row."""
        ledger, started = self._ledger, time.monotonic()
        best = ledger.bests[-1] if ledger.bests else None
        code = user_code.code_on_disk(trust.names_in(job.config.to_dict()))
        job, corpus = train.with_corpus(job)
        inputs = self._inputs(job, corpus, code, {})
        number = ledger.attempts[-1].number + 1 if ledger.attempts else 0
        config = job.config.to_dict()
        own = Attempt(number, note, overrides, merged, config, dict(job.groups), {**inputs})
        if best:
            own.against = best.number
            self._require_same_terms(own, best, corpus)
        ledger.add(own, code)
        self._training = own  # whose code is running
        files.write(own_mark(self._content(own)), "")
        try:
            if best:
                self._judge(own, best)
            else:
                self._record_baseline(own)
        except (Exception, SystemExit) as error:  # a user's code can raise anything
            cause = error if isinstance(error, HeldoutError) else importing.describe_error(error)
            own.error = re.sub(rf"{importing.SAVED_PREFIX}\w+[./]", "", str(cause))
            if self._training is not own:  # which says nothing of this attempt
                files.remove(ledger.folder(ledger.attempts.pop()))
                raise HeldoutError(
                    f"The best, {self._training.name}, no longer trains as it did, so nothing was "
                    f"judged. {own.error}\nPut back what its code reads, such as a data file or a "
                    "module that no import statement names. Or begin a loop in a new folder."
                ) from None
            log.error("%s", own.error)
            reason = re.split(r"\. (?=[A-Z])|\n", own.error)[0].rstrip(".")
            own.finding = f"has no result ({reason})"
        own.seconds = round(time.monotonic() - started, 1)
        ledger.write(own)
        return own

    def _inputs(self, job: Job, corpus: Corpus, code: user_code.Code, known: Inputs) -> Inputs:
        """Hash what a job depends on beside the files in `code`."""
        with nullcontext() if job.embedded else process_state.quick_imports():
            inputs = inputs_of(job.config, corpus.splits, known)
        saved = tuple(f"code.{user_code.module_name(path)}." for path in code)
        return {key: each for key, each in inputs.items() if not f"{key}.".startswith(saved)}

    def _require_same_terms(self, own: Attempt, best: Attempt, corpus: Corpus) -> None:
        self._require_repeatable(best)
        ours, theirs = flatten(own.config), flatten(best.config)
        changed = [key for key in _FIXED_KEYS if ours[key] != theirs[key]]
        changed += changed_inputs({k: v for k, v in best.inputs.items() if k in _TEXTS}, own.inputs)
        require(
            not changed,
            f"This attempt changes {listed(changed)}. The baseline fixes the seeds, the held-out "
            "text and how it is scored. Leave that change out, or begin a loop in a new folder.\n"
            "To add training text, give it as a source with split=[1,0].",
        )
        baseline = self._ledger.bests[0]
        known = leakage.texts_of(self._ledger.run(baseline, baseline.seeds[0]))
        for name in sorted(corpus.splits.keys() - {"train"}):
            text = corpus.splits[name].path.read_bytes()
            seen, old = (find_repeats(text, each) for each in (corpus.training_texts, known))
            require(
                seen is None or old is None or (seen & ~old).sum() <= 0.01 * (~old).sum(),
                f"This attempt trains on over 1% of the {name} text that is new to the baseline. "
                "Remove that from its training text, or begin a loop in a new folder.",
            )

    def _require_repeatable(self, attempt: Attempt) -> None:
        job, corpus = train.with_corpus(self._job(attempt))
        now = self._inputs(job, corpus, self._ledger.code(attempt), attempt.inputs)
        edited = [path for path, before in attempt.files_read.items() if _hash_of(path) != before]
        require(
            not (changed := changed_inputs(attempt.inputs, now) + edited),
            f"No more seeds of {attempt.name} can be trained, because this has changed: "
            f"{'; '.join(changed)}.\nPut it back, or begin a loop in a new folder. An edit to try "
            "belongs in a setting, or in a Python file that an import statement names.",
        )

    def _record_baseline(self, own: Attempt) -> None:
        for _ in range(sequential.BASELINE_SEEDS):
            self._add_seed(own, own)
        [row], _ = self._rows((own, own.seeds))
        _note_result(own, row)
        spread = Spread.of(own.losses).share * row.loss
        own.finding = f"has a loss of {row.loss:.4f}, with a spread of {spread:.4f} between seeds"
        own.outcome = "baseline"

    def _judge(self, own: Attempt, best: Attempt) -> None:
        if self._experiment(own) == self._experiment(best):
            own.difference, own.ci95, own.outcome = 0.0, [0.0, 0.0], "discarded"
            own.loss, own.bits_per_byte, own.cost = best.loss, best.bits_per_byte, best.cost
            compared = " and ".join(["settings", *self._ledger.code(own)])
            own.finding = f"has the same {compared} as {best.name}"
            return
        others = [each.losses for each in self._ledger.attempts if each not in (own, best)]
        # What fits into a time depends on the machine's load, so only this call's seeds will do.
        is_timed = best.config["budget"]["minutes"] or best.config["trainer"]["max_time"]
        stale = len(best.seeds) if is_timed else best.picked_on
        self._add_seed(own, own)
        while True:
            later = best.seeds[stale:]
            is_fresh = len(later) >= sequential.LEAST_SEEDS
            rows, unit = self._rows((own, own.seeds), (best, later if is_fresh else best.seeds))
            a, b = rows
            spread = Spread.pooled(own.losses, best.losses, others)
            of_text = sequential.text_margin(a.losses, b.losses)
            ours, theirs = (each.losses.losses.tolist() for each in rows)
            difference, (low, high), step = sequential.look(ours, theirs, is_fresh, spread, of_text)
            if step == "train best" or (is_timed and not is_fresh):
                self._add_seed(best, own, None if is_timed else spread)
            elif step == "train attempt":
                self._add_seed(own, own)
            else:
                break
        _note_result(own, a)
        own.difference, own.ci95, own.unit = difference, [low, high], unit
        own.relative_cost, own.picked_on = notes.cost_phrase(a, b), len(own.seeds)
        verdict = "better" if high < 0 else "worse" if low > 0 else "not clearly better"
        numbers = f"{difference:+.4f} {unit}; 95%: {low:+.4f} to {high:+.4f}"
        own.finding = f"is {verdict} than {best.name} ({numbers}) {own.relative_cost}".rstrip()
        if (baseline := self._ledger.bests[0]) is not best:  # small steps in cost add up
            a, b = self._rows((own, own.seeds), (baseline, baseline.seeds))[0]
            if total := notes.unequal_cost(a, b, timed=False):
                own.finding += f" (against the baseline, {total})"
        own.outcome = step

    def _experiment(self, attempt: Attempt) -> object:
        code = self._ledger.code(attempt)
        hashes = {path: hash_source(user_code.encode(text)) for path, text in code.items()}
        return identity.substantive_settings(attempt.config), attempt.inputs, hashes

    def _rows(self, *sides: tuple[Attempt, Sequence[int]]) -> tuple[list[Row], str]:
        """Return these seeds of each attempt as a row of `compare`, and the unit of the losses."""
        folders = [[self._ledger.run(each, n).folder for n in seeds] for each, seeds in sides]
        runs = on_equal_terms(self._scored_alike([each for side in folders for each in side]))
        groups = [[each for each in runs if each.run.folder in side] for side in folders]
        unit = common_unit(runs)
        return [row_of(group, unit) for group in groups], unit

    def _scored_alike(self, folders: Sequence[Path]) -> list[ScoredRun]:
        """Load these runs. An LSTM must not win by its longer window, so they get a shared one."""
        runs = load_scored_runs(folders)
        are_own = all(own_mark((each / "model.json").read_bytes()).exists() for each in folders)
        share_window(runs, trust_code=self._trust_code or are_own)
        return runs

    def _add_seed(self, attempt: Attempt, call: Attempt, spread: Spread | None = None) -> None:
        """Train the next seed of `attempt`, for the call that is judging the attempt `call`.

        The best may pass over two that diverge, or that `spread` cannot explain.
        """
        seeds = count(attempt.config["seed"] + attempt.number * _SEEDS_APART)
        for is_last in [True] if attempt is call else [False, False, True]:
            seed = next(e for e in seeds if not self._ledger.run(attempt, e).folder.exists())
            run, self._training = self._ledger.run(attempt, seed), attempt
            try:
                loss = self._train(attempt, seed, run)
                if not spread or spread.explains(loss, attempt.losses):
                    break
                files.remove(run.folder)  # so that its result reaches no table
                run.folder.mkdir()  # but the seed is spent
                raise Diverged(f"A new seed has a loss of {loss:.4f}, and not {attempt.loss:.4f}.")
            except Diverged as error:
                if is_last:
                    raise
                log.warning("Seed %d of %s does not count. %s", seed, attempt.name, error)
            finally:
                call.runs += run.exists
        attempt.losses.append(loss)
        attempt.seeds.append(seed)
        self._ledger.write(attempt)
        self._training = call

    def train_final_seeds(self) -> None:
        """Make a study of the baseline and the best, on seeds that have decided nothing."""
        ledger, planned = self._ledger, []
        arms = {BASELINE: ledger.bests[0], ledger.bests[-1].name: ledger.bests[-1]}
        for attempt in arms.values():
            self.require_trusted(attempt)
            self._require_repeatable(attempt)
        for index, seed in enumerate(arms[BASELINE].config["seed"] + each for each in _FINAL_SEEDS):
            for arm, attempt in arms.items():
                run = Run(ledger.final.path / str(attempt.number) / f"seed-{seed}")
                if not index or len(set(attempt.losses)) > 1:  # no seed changes an n-gram model
                    planned.append((FinalRun(run, arm, {}), seed))
        pending = [(e, seed) for e, seed in planned if not (e.run.finished or e.has_diverged)]
        log.info("The total gain needs %d more runs, on fresh seeds.", len(pending))
        ledger.final.write_study("min_effect: null\n")
        ledger.final.write_final_runs(final for final, _ in planned)
        for final, seed in pending:
            files.remove(final.run.folder)  # what a killed call has left
            try:
                self._train(arms[final.arm], seed, final.run)
            except Diverged:
                with final.run.updating() as record:
                    record.failure = DIVERGED
        if finished := [final.run.folder for final, _ in planned if final.run.finished]:
            self._scored_alike(finished)

    def _job(self, attempt: Attempt, **values: object) -> Job:
        """Return a job that repeats the automatic choices of the attempt's first run."""
        config = attempt.config | ({"trust_code": True} if self._trust_code else {}) | values
        for first in (self._ledger.run(attempt, seed) for seed in attempt.seeds[:1]):
            config |= {"choices_from": str(first.folder), "data": moved.data_of(first)}
        job = resolve(config, (), attempt.groups, in_files=flatten(attempt.config))
        return replace(job, inputs=attempt.inputs)

    def _train(self, attempt: Attempt, seed: int, run: Run) -> float:
        job = self._job(attempt, seed=seed, out=str(run.folder), sample_tokens=0)
        with (
            user_code.noting_reads() as read,
            user_code.using(code := self._ledger.code(attempt), as_copy=True),
            redirect_stdout(sys.stderr),  # what a user's code prints must not mix with results
            logger_restored(log),
        ):
            set_up_logging()  # a quiet handler leaves the progress bar, as a quiet logger would not
            log.handlers[0].setLevel(logging.ERROR if attempt.seeds else logging.WARNING)
            if not attempt.seeds and trust.outside(trust.names_in(job.config.model)):
                _require_given_seed(job)
            train.train(job)
        attempt.files_read = {e: _hash_of(e) for e in read - code.keys()} | attempt.files_read
        files.remove(run.checkpoint)  # a loop makes hundreds of runs, and resumes none
        files.write(own_mark((run.folder / "model.json").read_bytes()), "")
        loss: float = run.summary()["validation"]["loss"]
        if loss is None:
            raise Diverged("Its validation loss is infinite.")
        log.info("%s, seed %d: loss %.4f", attempt.name.capitalize(), seed, loss)
        return loss


def _require_given_seed(job: Job) -> None:
    """A net or a part that set the seed itself could be tuned to lucky weights."""
    refusal = HeldoutError("The net sets its own seed. Remove its call of torch.manual_seed.")
    if (config := train.check(job)[1]).model_kind == "neural":
        # torch.manual_seed makes this call however it was imported. heldout's seeding does not.
        with patch("torch.cuda.manual_seed_all", side_effect=refusal):
            config.meta_network()


def _hash_of(path: str) -> str:
    return files.sha256(Path(path)) if Path(path).is_file() else "missing"


def _note_result(attempt: Attempt, row: Row) -> None:
    attempt.loss, attempt.bits_per_byte = row.loss, row.bits_per_byte
    attempt.cost = dict(row.cost)
