"""The command `heldout mix`."""

import argparse
import shlex
import sys

from heldout.cli import printing
from heldout.training.jobs.mix_runs import mix


def run(options: argparse.Namespace) -> None:
    command = shlex.join(["heldout", *sys.argv[1:]])
    result = mix(options.runs, options.out, options.device, options.trust_code, command)
    printing.run_result(result)
    printing.say(f"  {'saved in':<16} {result.folder}")
