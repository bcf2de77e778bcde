"""`heldout eval`: prints the metrics of a model, or of a study's or sweep's runs, on one text."""

import argparse
import dataclasses
import shlex
import sys
from typing import Any

from heldout.analysis.evaluation import EvalRequest, evaluate
from heldout.analysis.formatting import number
from heldout.analysis.joint_evaluation import evaluate_together, runs_in
from heldout.cli import printing
from heldout.data.files.options import ReadOptions
from heldout.runs.folder import Run
from heldout.support.errors import log
from heldout.support.files import to_json


def run(options: argparse.Namespace) -> None:
    options.read_options = ReadOptions.of(options)
    names = [each.name for each in dataclasses.fields(EvalRequest)]
    request = EvalRequest(**{name: getattr(options, name) for name in names})
    command = shlex.join(["heldout", *sys.argv[1:]])
    if runs := runs_in(request.model):
        _print_all(request, dict(evaluate_together(request, runs, command)), options.json)
        return
    summary = evaluate(request, command)
    if options.json:
        print(to_json(summary, indent=2))
        return
    printing.metrics(_title(request), summary)


def _title(request: EvalRequest) -> str:
    split = f"the {request.split_name} split" + (f" of {request.data}" if request.data else "")
    return f"{request.model} on {request.text or split}"


def _print_all(request: EvalRequest, results: dict[Run, dict[str, Any]], as_json: bool) -> None:
    """Print the metrics of each run of a study or a sweep."""
    if as_json:
        runs = [{"run": str(run.folder)} | summary for run, summary in results.items()]
        print(to_json({"runs": runs}, indent=2))
        return
    printing.heading(_title(request))
    rows = [
        [str(run.folder), number(summary["loss"], 4), number(summary["perplexity"])]
        for run, summary in results.items()
    ]
    printing.table(["run", "loss", "perplexity"], rows, right=(1, 2))
    if request.out:
        log.info("To compare them: %s", printing.command("compare", request.out))
    elif request.split == "test" and not (request.text or request.data or request.adapt):
        compare = printing.command("compare", request.model, "--split", "test")
        log.info("To compare them: %s", compare)
