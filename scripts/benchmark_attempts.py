"""Measures how often `heldout try` keeps luck, and how often it keeps a real gain.

    python scripts/benchmark_attempts.py simulate      the rule alone, on normal losses
    python scripts/benchmark_attempts.py train FOLDER  real training of a tiny net

docs/try.md has the results.
"""

import argparse
import json
import os
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import heldout
from heldout.data import named
from heldout.studies import sequential

NET = [
    *("model=llama", "+model.block._target_=salted.Block", "trainer.accelerator=cpu"),
    *("model.width=24", "model.layers=1", "model.heads=2", "model.context=16", "batch_size=16"),
    *("trainer.enable_progress_bar=false", "data=custom", "data.path=text.txt"),
]
STEPS, SEEDS = 60, 30
SALTED = """import torch
import heldout


class Block(heldout.Block):
    def __init__(self, width, **settings):
        super().__init__(width, **settings)
        torch.default_generator.manual_seed(hash((torch.initial_seed(), {salt})) % 2**32)
"""


def simulated_loop(random, gains, instability=1):
    """Return (kept, runs, whether its interval holds the truth) for each attempt of one loop.

    Each attempt has its gain over the best before it, in units of the spread between seeds.
    """
    spread, truth, others, rows = 0.01, 2.0, [], []
    best, picked_on = list(random.normal(truth, spread, sequential.BASELINE_SEEDS)), 0
    for gain in gains:
        own, mean, step, runs = [], truth - gain * spread, "train attempt", 0
        while step.startswith("train"):
            if step == "train best":
                before = sequential.Spread.pooled(own, best, others)
                while not before.explains(loss := random.normal(truth, spread), best):
                    runs += 1  # three in a row would end a call, and the user would repeat it
                best.append(loss)
            else:
                own.append(random.normal(mean, spread * instability))
            is_fresh = len(best) - picked_on >= sequential.LEAST_SEEDS
            pooled = sequential.Spread.pooled(own, best, others)
            reference = best[picked_on:] if is_fresh else best
            _, (low, high), step = sequential.look(own, reference, is_fresh, pooled)
            runs += 1
        rows.append((step == "kept", runs, low <= mean - truth <= high))
        others.append(best if step == "kept" else own)
        if step == "kept":
            best, picked_on, truth = own, len(own), mean
    return rows


def simulate(loops):
    random = np.random.default_rng(0)
    luck = np.array([simulated_loop(random, [0] * 40) for _ in range(loops // 4)], float)
    kept, runs, _ = luck.transpose(2, 0, 1)  # [loops, attempts] each
    print(
        f"{len(luck)} loops of 40 attempts with no effect: {kept.mean():.1%} kept, at "
        f"{runs.mean():.2f} runs each. At most {kept.sum(1).max():.0f} were kept in a loop, and "
        f"{(runs.mean(1) > 2.5).mean():.1%} of the loops took over 2.5 runs each."
    )
    histories = {"first attempt": [], "after a winner": [2], "after 6 with no effect": [0] * 6}
    print("gain", *(f"| {name}: kept, runs, coverage" for name in histories))
    for gain in (-3, 0, 1, 2, 3):
        print(f"{gain:4}", end="")
        for before in histories.values():
            lasts = [simulated_loop(random, [*before, gain])[-1] for _ in range(loops)]
            print(" | {:.1%}, {:.1f}, {:.1%}".format(*np.mean(lasts, 0)), end="")
        print()
    unstable = np.mean([simulated_loop(random, [0], 3)[0] for _ in range(loops)], 0)
    print(f"No effect, but three times the spread: {unstable[0]:.1%} kept.")


def attempt(folder, salt, *overrides):
    Path("salted.py").write_text(SALTED.format(salt=salt))
    result = heldout.attempt(folder, *overrides)
    print(f"{folder}: {result['sentence']} Runs: {result['runs']}.", flush=True)
    assert result["outcome"] != "failed"
    return result


def losses_of(steps):
    """Return the losses of seeds that no loop uses."""
    arguments = [*NET, f"trainer.max_steps={steps}", "sample_tokens=0"]
    seeds = range(steps * 1_000_000, steps * 1_000_000 + SEEDS)
    runs = [Path("seeds", str(seed)) for seed in seeds]
    for seed, run in zip(seeds, runs, strict=True):
        with redirect_stdout(sys.stderr):  # standard output is for the benchmark's results
            heldout.train(*arguments, f"seed={seed}", f"out={run}", "resume=true")
    return [json.loads((e / "summary.json").read_text())["validation"]["loss"] for e in runs]


def train(folder):
    text = named.read_split("tinyshakespeare", "train")
    folder.mkdir(parents=True)
    os.chdir(folder)
    Path("text.txt").write_bytes(text[:200_000])
    baseline = [*NET, f"trainer.max_steps={STEPS}"]

    attempt("luck", 0, *baseline)
    luck = [attempt("luck", salt) for salt in range(1, 41)]

    # The real gain is from as many more steps as lower the loss by three times the spread.
    before = losses_of(STEPS)
    loss, spread = statistics.fmean(before), statistics.stdev(before)
    steps = STEPS + round(3 * spread / ((loss - statistics.fmean(losses_of(STEPS + 10))) / 10))
    gain = loss - statistics.fmean(losses_of(steps))
    gains = []
    for index in range(1, 21):  # each in a new loop, which knows least about the spread
        attempt(f"gain-{index}", 0, *baseline, f"seed={index * 100_000}")
        gains.append(attempt(f"gain-{index}", index, f"trainer.max_steps={steps}"))

    print(f"{steps} steps gain {gain:.4f}, or {gain / spread:.1f} times the spread, {spread:.4f}.")
    for name, results in ("with other random numbers", luck), ("with that gain", gains):
        kept = sum(each["outcome"] == "kept" for each in results)
        runs = statistics.fmean(each["runs"] for each in results)
        print(f"Of {len(results)} attempts {name}, {kept} were kept, at {runs:.2f} runs each.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["simulate", "train"])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("runs/benchmark-attempts"))
    arguments = parser.parse_args()
    simulate(2000) if arguments.kind == "simulate" else train(arguments.folder)
