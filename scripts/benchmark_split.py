"""Checks that the validation loss is that of new text of the same kind, for docs/benchmarks.md.

Each draw trains on a random half of a corpus's documents, with the default split, and then scores
the other half. Repeats of the training text count in neither result.
"""

import argparse
import io
import json
import math
import os
import random
import re
import statistics
import sys
import sysconfig
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from run_folder import RunFolder

from heldout.cli.main import run as heldout
from heldout.data.named import read_split

MAX_MEAN_ERROR, MIN_COVERAGE = 0.05, 0.85


def code() -> list[str]:
    """The modules at the top of Python's library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [path.read_text("utf-8") for path in modules]


def articles() -> list[str]:
    """The first 200 articles of WikiText-2."""
    text = read_split("wikitext-2", "train").decode()
    return re.split(r"(?<=\n)(?= \n = [^=\n][^\n]* = \n \n)", text)[:200]


def records() -> list[str]:
    """The speeches of TinyShakespeare, which are a few lines each."""
    return read_split("tinyshakespeare", "train").decode().split("\n\n")


CORPORA = {each.__name__: each for each in (code, articles, records)}


def run(*arguments: str) -> str:
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as messages:
        status = heldout(list(arguments))
    if status:
        sys.exit(messages.getvalue())
    return output.getvalue()


def draw(documents: list[str], seed: int, overrides: list[str]) -> tuple[Any, Any]:
    """Return the results on the validation text and on the new half."""
    shuffled = random.Random(seed).sample(documents, len(documents))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HELDOUT_CACHE"] = f"{folder}/cache"
        for name, half in ("known", shuffled[::2]), ("new", shuffled[1::2]):
            rows = (json.dumps({"text": each}) + "\n" for each in sorted(half))
            Path(folder, f"{name}.jsonl").write_text("".join(rows))
        data = ["data=custom", f"data.path={folder}/known.jsonl", f"data.test={folder}/new.jsonl"]
        run("train", *data, *overrides, "sample_tokens=0", f"out={folder}/run")
        new = json.loads(run("eval", f"{folder}/run", "--split", "test", "--json"))
        return RunFolder(Path(folder, "run")).validation(), new


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", choices=CORPORA)
    parser.add_argument("--draws", type=int, default=40)
    parser.add_argument("--set", nargs="+", default=["model=ngram"], help="overrides of train")
    parser.add_argument(
        "--rehash", action="store_true", help="end documents with the draw's number"
    )
    options, failed = parser.parse_args(), []
    corpora = {name: CORPORA[name]() for name in options.corpora}
    for name, documents in corpora.items():
        errors, covered = [], 0
        for seed in range(options.draws):
            # The same documents have the lowest hashes in every draw, unless their text changes.
            tagged = [f"{each}{seed}" for each in documents] if options.rehash else documents
            validation, new = draw(tagged, seed, options.set)
            low, high = map(math.log, validation["perplexity_ci95"])
            errors.append(validation["loss"] - new["loss"])
            covered += low <= new["loss"] <= high
            interval = f"{validation['loss']:.3f} [{low:.3f}, {high:.3f}]"
            print(f"  {name} {seed}: validation {interval}, new {new['loss']:.3f}", flush=True)
        mean, absolute = statistics.fmean(errors), statistics.fmean(map(abs, errors))
        print(
            f"{name}: {len(documents)} documents, mean error {mean:+.3f} nats, mean absolute error "
            f"{absolute:.3f}, and {covered} of {options.draws} intervals cover the new half's loss"
        )
        if abs(mean) > MAX_MEAN_ERROR or covered < MIN_COVERAGE * options.draws:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
