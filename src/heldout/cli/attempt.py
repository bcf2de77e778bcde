"""`heldout try`, and what `compare` and `eval` take in the place of its folder."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.analysis.formatting import to_csv
from heldout.cli import printing
from heldout.options import CompareOptions, EvalOptions
from heldout.runs.folder import Run, write_lock
from heldout.runs.ledger import Attempt, Ledger, own_mark
from heldout.support import files
from heldout.support.errors import log, require

if TYPE_CHECKING:
    from heldout.analysis.evaluation import EvalRequest

_COLUMNS = ("note", "overrides", "against", "difference", "ci95", "unit", "runs", "seconds")


def run_attempt(folder: str, arguments: Sequence[str], note: str) -> dict[str, Any]:
    """Make one attempt, and return what `try --json` prints."""
    from heldout.cli.launcher import HydraLauncher, names_in
    from heldout.cli.overrides import trusts_code
    from heldout.studies.attempts import Loop
    from heldout.studies.design import Study, key_of, merged
    from heldout.training.environment.process_state import stopping_at_once

    given = [each for each in arguments if key_of(each) != "trust_code"]
    trust_code, path = trusts_code(arguments), Path(folder).expanduser()
    require("=" not in folder or path.is_dir(), f"Name the loop's folder first, before {folder}.")
    if not Ledger(path).attempts:
        require(given or not note, f"{folder} has no baseline yet. Give its overrides first.")
        Run(path).require_unused()
    with stopping_at_once(), write_lock(path):
        ledger = Ledger(path)
        loop, inherited = Loop(ledger, trust_code), []
        # A first call that failed is repeated, unless this one says anew what the baseline is.
        for earlier in ledger.bests[-1:] or ([] if given else ledger.attempts[-1:]):
            inherited = earlier.all_overrides
            loop.require_trusted(earlier, [*names_in(inherited)])
        undone = {key_of(each) for each in given if each[:1] == "~"} & {*map(key_of, inherited)}
        overrides = [each for each in merged(inherited, given) if key_of(each) not in undone]
        launcher = HydraLauncher(Study(overrides, []), path, {}, trust_code)
        require(launcher.is_local, "`heldout try` trains where it is started. Start it with srun.")
        try:
            attempt = loop.attempt(launcher.job(overrides), note, given, overrides)
        finally:
            if rows := [_as_csv(_row(ledger, each)) for each in ledger.attempts]:
                files.write(ledger.table, to_csv(rows))
    best = _describe_best(ledger, ledger.bests[-1]) if ledger.bests else None
    return _row(ledger, attempt) | {"error": attempt.error, "best": best}


def _row(ledger: Ledger, attempt: Attempt) -> dict[str, Any]:
    values, diff = asdict(attempt), ledger.diff_file(attempt)
    return {
        "attempt": attempt.number,
        "outcome": attempt.outcome,
        **{key: values[key] for key in (*_COLUMNS, "loss", "bits_per_byte", "relative_cost")},
        "diff": diff and str(diff),
        "sentence": attempt.sentence,
        "cost": attempt.cost,
    }


def _as_csv(row: dict[str, Any]) -> dict[str, Any]:
    cells, (low, high) = dict[str, Any](), row["ci95"] or (None, None)
    spread_out = {"ci95": {"ci95_low": low, "ci95_high": high}, "cost": row["cost"]}
    for key, value in (row | {"overrides": shlex.join(row["overrides"])}).items():
        cells |= spread_out.get(key, {key: value})
    return cells


def _describe_best(ledger: Ledger, best: Attempt) -> dict[str, Any]:
    return {
        "attempt": best.number,
        "loss": best.loss,
        "overrides": best.all_overrides,
        "code": str(ledger.folder(best) / "code") if ledger.code(best) else None,
        "run": str(ledger.run(best, best.seeds[0]).folder),
    }


def print_attempt(result: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return printing.as_json(result)
    if best := result["best"]:
        place = f"Its code is in {best['code']}" if best["code"] else f"Its run is {best['run']}"
        differs = result["diff"] and best["attempt"] != result["attempt"]
        place += ", and your files differ from it" * bool(differs and best["code"])
        printing.say(f"The best is attempt {best['attempt']}. {place}.")
        printing.say(f"  {shlex.join(best['overrides']) or 'It has no overrides.'}")
    else:
        printing.say("There is no baseline yet. Call again with all of its overrides, or none.")
    printing.say(result["sentence"])


def is_loop(path: object) -> bool:
    return isinstance(path, str | Path) and bool(Ledger(path).attempts)


def with_fresh_seeds(path: str | Path, split: str | None, trust_code: bool) -> str | Path:
    """Return the folder with a loop's total gain, after training what it lacks, or else `path`."""
    if not is_loop(path):
        return path
    ledger = Ledger(path)
    baseline, best = ledger.baseline_and_best()
    require(
        split != "test" or "text.test" in baseline.inputs,
        f"{path} has no test split. A loop gets one in its first call, from a corpus such as "
        "data=wikitext-2, or for your own text with data.split=[0.8,0.1,0.1] or data.test=FILE.",
    )
    if best is baseline:
        log.info("No attempt has been kept, so there is no gain. These are the baseline's results.")
    elif not ledger.has_total:
        from heldout.studies.attempts import Loop

        with write_lock(ledger.final.path):
            Loop(ledger, trust_code).train_final_seeds()
    return ledger.results


def evaluate_loop(request: "EvalRequest", title: str, as_json: bool) -> None:
    """Score a loop's fresh seeds, and on a split of its own text print the total gain too."""
    from heldout.analysis.comparison import tables
    from heldout.analysis.comparison.compare import compare_folders
    from heldout.analysis.evaluation import evaluate_together, runs_in
    from heldout.cli.compare import print_tables

    options, loading = request.options, request.loading
    split = None if options.data else options.split
    folder = str(with_fresh_seeds(request.model, split, loading.trust_code))
    runs = runs_in(folder) or []
    if all(own_mark((each.folder / "model.json").read_bytes()).exists() for each in runs):
        loading = replace(loading, trust_code=True)
    results = evaluate_together(replace(request, model=folder, loading=loading), runs)
    is_own_text = options == EvalOptions(split=split, batch_size=options.batch_size)
    has_gain = is_own_text and not request.adapt  # the runs have saved those scores
    gain = compare_folders([folder], split, CompareOptions()) if has_gain else []
    if as_json:
        return printing.as_json({"runs": results, "gain": tables.as_json(gain) if gain else None})
    printing.metrics_of_runs(title, results)
    print_tables(gain)
