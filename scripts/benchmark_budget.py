"""Checks the timed claims of docs/training.md and docs/benchmarks.md, on an idle machine.

`continuing` sets two minutes and two more beside four at once, and takes 8 minutes. `50` and `500`
each give a mixture 3 minutes on a stand-in text of so many megabytes, with an empty token cache.
Run it with .venv/bin/python. It exits with 1 if a claim fails.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import stand_in_text
from benchmark import measure
from run_folder import RunFolder

MAX_GAP = 0.02  # nats per token
MAX_OVERRUN = 0.1
SIZE_KEYS = ("layers", "width", "heads", "hidden", "context")


def train(name: str, overrides: list[str], folder: Path) -> tuple[RunFolder, float, str]:
    """Train in a new process. Return the run, its seconds, and what it printed."""
    run = RunFolder(folder / name)
    result, output = measure(
        name, ["train", "trainer=cpu", *overrides, f"out={run.folder}"], folder
    )
    result.loss, result.perplexity = run.validation()["loss"], run.validation()["perplexity"]
    (folder / f"{name}.log").write_text(output)
    print(result.row(), flush=True)
    return run, result.seconds, output


def continuing(overrides: list[str], folder: Path) -> bool:
    first, *_ = train("2-minutes", [*overrides, "budget.minutes=2"], folder)
    more, *_ = train("2-more", [f"init_from={first.folder}", "budget.minutes=2"], folder)
    config = first.config()
    same_net = [f"model.{key}={size}" for key, size in config["model"].items() if key in SIZE_KEYS]
    same_net.append(f"batch_size={config['batch_size']}")
    whole, *_ = train("4-minutes", [*overrides, *same_net, "budget.minutes=4"], folder)
    gap = more.validation()["loss"] - whole.validation()["loss"]
    steps = [run.metrics()[-1]["step"] for run in (first, more, whole)]
    print(f"  {' '.join(same_net)}: {steps[0]} + {steps[1]} steps against {steps[2]}")
    print(f"  two minutes and two more, minus four at once: {gap:+.4f} nats")
    return gap <= MAX_GAP


def large_text(megabytes: int, overrides: list[str], folder: Path) -> bool:
    path = stand_in_text.write(folder / "text.txt", megabytes)
    job = ["data=custom", f"data.path={path}", "model=mixture", "budget.minutes=3", *overrides]
    run, seconds, output = train(f"{megabytes}-MB", job, folder)
    path.unlink()
    print(f"  {seconds / 180 - 1:+.1%} against its budget")
    for member in run.meta().get("members", []):
        print(f"  {member['name']}: loss {member['loss']:.4f}, weight {member['weight']:.0%}")
    warnings = [line for line in output.splitlines() if line.startswith("warning: budget.minutes")]
    print(*(f"  {line}\n" for line in warnings), sep="", end="")
    return seconds <= 180 * (1 + MAX_OVERRUN) or bool(warnings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["continuing", "50", "500"])
    parser.add_argument("--set", nargs="+", default=[], help="overrides, such as tokenizer=bpe")
    parser.add_argument("--keep", type=Path, help="a new folder for the runs and their logs")
    options, failed = parser.parse_args(), []
    print(f"{'':36}{'seconds':>9}{'':11}{'peak MB':>9}{'loss':>9}{'perplexity':>12}")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            folder = (options.keep or Path(scratch)).absolute() / part
            folder.mkdir(parents=True)
            if part == "continuing":
                has_passed = continuing(options.set, folder)
            else:
                has_passed = large_text(int(part), options.set, folder)
        failed += [] if has_passed else [part]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
