"""`heldout eval`: prints the metrics of one model on one text."""

import argparse
import dataclasses
import shlex
import sys

from heldout.analysis.evaluation import EvalRequest, evaluate
from heldout.cli import printing
from heldout.data.files.options import ReadOptions
from heldout.support.files import to_json


def run(options: argparse.Namespace) -> None:
    options.read_options = ReadOptions.of(options)
    names = [each.name for each in dataclasses.fields(EvalRequest)]
    request = EvalRequest(**{name: getattr(options, name) for name in names})
    summary = evaluate(request, shlex.join(["heldout", *sys.argv[1:]]))
    if options.json:
        print(to_json(summary, indent=2))
        return
    text = request.text or f"the {request.split_name} split" + (
        f" of {request.data}" if request.data else ""
    )
    printing.metrics(f"{request.model} on {text}", summary)
