"""`heldout eval`."""

import argparse
import dataclasses
import shlex
import sys

from heldout.analysis.evaluation import Request, evaluate
from heldout.cli import printing
from heldout.data.files.options import ReadOptions
from heldout.support.files import to_json


def run(options: argparse.Namespace) -> None:
    options.reading = ReadOptions.of(options)
    request = Request(**{f.name: getattr(options, f.name) for f in dataclasses.fields(Request)})
    summary = evaluate(request, shlex.join(["heldout", *sys.argv[1:]]))
    if options.json:
        print(to_json(summary, indent=2))
        return
    text = request.text or f"the {request.split_name} split" + (
        f" of {request.data}" if request.data else ""
    )
    printing.metrics(f"{request.model} on {text}", summary)
