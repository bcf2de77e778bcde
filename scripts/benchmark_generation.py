"""Times generation and `next --words` with a trained run, such as the demo's.

The programs take turns, each in a process of its own, and the table gives medians over the rounds.
Loading the model is not timed. Run it with .venv/bin/python, on an idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from inspect import signature

SAMPLES = 16
PROMPTS = ["ROMEO:\nWhat is the ", "My good lo", "KING RICHARD III:\nI will not", "To be, or not t"]
TYPED = "First Citizen:\nBefore we proceed any further, hear me speak. You are all resolved rather"


def measure(run: str, tokens: int, clock: Callable[[], float]) -> dict[str, float]:
    """Return the figures of the heldout that this Python imports."""
    import heldout

    def seconds(function: Callable[[], object]) -> float:
        start = clock()
        function()
        return clock() - start

    model = heldout.load(run, device="cpu")
    model.generate(tokens=20)
    samples = partial(model.samples, "", tokens=tokens, seed=0, ignore_eos=True)
    one = statistics.median(seconds(partial(samples, 1)) for _ in range(3))
    many = seconds(partial(samples, SAMPLES))
    figures = {
        "one sample, tokens a second": tokens / one,
        f"{SAMPLES} samples, tokens a second": SAMPLES * tokens / many,
        f"{SAMPLES} samples, times as long as one": many / one,
    }
    if "words" in signature(model.next).parameters:
        suggest = partial(model.next, words=True, top=5)
        suggest("")
        typing = [TYPED[:end] for end in range(len(TYPED) - 20, len(TYPED))]
        for name, prompts in ("a new prompt", PROMPTS), ("a growing prompt", typing):
            times = [seconds(partial(suggest, prompt)) for prompt in prompts]
            figures[f"five words after {name}, ms"] = 1000 * statistics.mean(times)
    return figures


def output_of(*command: object, is_other: bool = False) -> str:
    # Another checkout must import its own source.
    environment = os.environ | {"PYTHONPATH": ""} if is_other else None
    return subprocess.check_output([*map(str, command)], text=True, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder, which --other must be able to load too")
    parser.add_argument("--other", metavar="PYTHON", help="the Python of another checkout")
    parser.add_argument("--llama-bench", nargs=2, metavar=("PROGRAM", "GGUF"))
    parser.add_argument("--tokens", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        clock = time.process_time if options.cpu_time else time.perf_counter
        return print(json.dumps(measure(options.run, options.tokens, clock)))
    results = defaultdict[tuple[str, str], list[float]](list)
    for _ in range(options.rounds):
        for name, python in ("heldout", sys.executable), ("other", options.other):
            if python:
                arguments = __file__, *sys.argv[1:], "--measure"
                output = output_of(python, *arguments, is_other=name == "other")
                for figure, value in json.loads(output).items():
                    results[figure, name].append(value)
        if options.llama_bench:
            program, file = options.llama_bench
            # It times the net alone, with no sampling, for as many tokens as the demo's context.
            command = [program, "-m", file, "-p", 0, "-n", 256, "-t", "1,2", "-o", "json"]
            for row in json.loads(output_of(*command)):
                name = f"llama.cpp -t {row['n_threads']}"
                results["one sample, tokens a second", name].append(row["avg_ts"])
    for (figure, name), values in sorted(results.items()):
        spread = f"({min(values):,.1f} to {max(values):,.1f})"
        print(f"{figure:42}{name:16}{statistics.median(values):10,.1f}  {spread}")


if __name__ == "__main__":
    main()
