"""Checks heldout on this machine's GPUs, in under 8 minutes and with no network.

It goes on past a failure, writes one JSON file, and exits with 1 unless every check passed or did
not apply. A corpus that is not at hand is replaced by a stand-in, and the result says so.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from run_folder import RunFolder

from heldout import HeldoutError
from heldout.data.named import is_downloaded
from heldout.models.devices import use_cuda
from heldout.support.machine import output_of

ROOT = Path(__file__).resolve().parents[1]
HELDOUT = [sys.executable, "-m", "heldout"]
SECONDS_IN_ALL = 460
# Each recipe's corpus, its overrides, and its steps when shortened.
RECIPES = {
    "shakespeare-gpu": ("tinyshakespeare", ["experiment=shakespeare-gpu"], 120),
    "wikitext2-gpu": ("wikitext-2", ["experiment=wikitext2-gpu"], 100),
    "wikitext2-gpu-lstm": ("wikitext-2", ["experiment=wikitext2-gpu", "model=lstm"], 100),
}
SMALL = ["model.width=48", "model.ngram_rows=512", "batch_size=8", "sample_tokens=5"]
# Each rank draws its own dropout masks, so only runs without dropout can be compared closely.
NO_DROPOUT = [
    f"model.{key}=0"
    for key in ("dropout", "input_dropout", "ngram_dropout", "embedding_dropout", "head.dropout")
]
ON_A_CPU = ["batch_size=1", "trainer.max_steps=2", "validation.max_tokens=500", "sample_tokens=5"]

Facts = dict[str, Any]


class Failed(Exception):
    pass


class Checks:
    def __init__(self, scratch: Path, rehearsal: bool, full: bool) -> None:
        self.scratch, self.rehearsal, self.full = scratch, rehearsal, full
        self.device = "cpu" if rehearsal else "cuda"
        self.deadline = time.monotonic()  # of the check that is running
        self.peak_host_bytes = 0

    def all(self) -> dict[str, tuple[Callable[[], Facts], int]]:
        """Returns each check with its time limit in seconds, so that a hang spares the rest."""
        return {
            "demo": (self.demo, 90),
            "same-figure": (self.same_result, 60),
            "resume": (self.resume, 90),
            "two-ranks": (self.two_ranks, 90),
            **{name: (partial(self.recipe, name), 75) for name in RECIPES},
            "tests": (self.tests, 240),
        }

    def demo(self) -> Facts:
        data = self.data("tinyshakespeare")
        short = ["trainer.max_steps=20"] if self.rehearsal else []
        return self.results(self.train("demo", *data, *short, command="demo"), data)

    def same_result(self) -> Facts:
        run = self.small_run()
        found = {"saved": run.validation()["loss"]}
        for device in dict.fromkeys([self.device, "cpu"]):
            output = self.call([*HELDOUT, "eval", str(run.folder), "--json", "--device", device])
            found[device] = json.loads(output[output.index("{\n") :])["loss"]
        return close(found, 1e-4)

    def resume(self) -> Facts:
        run = RunFolder(self.scratch / "stopped")
        self.call(self.command(run, self.small()), stop_when=run.metrics)
        step = torch.load(run.folder / "checkpoints/last.ckpt", map_location="cpu")["global_step"]
        self.call([*HELDOUT, "train", f"out={run.folder}", "resume=true"])
        return self.beside_small_run(run) | {"stopped_at_step": step}

    def two_ranks(self) -> Facts:
        if not self.rehearsal and torch.cuda.device_count() < 2:
            return {"status": "skipped", "reason": "it needs two GPUs"}
        run = self.train("two", *self.small(), "trainer.strategy=ddp", "trainer.devices=2")
        return self.beside_small_run(run) | {"backend": "gloo" if self.rehearsal else "nccl"}

    def recipe(self, name: str) -> Facts:
        corpus, overrides, steps = RECIPES[name]
        data, shortened = self.data(corpus), self.rehearsal or not self.full
        length = ON_A_CPU if self.rehearsal else [f"trainer.max_steps={steps}"]
        if not self.rehearsal:  # the first steps, which warm up, are left out of the speed
            length += [f"trainer.val_check_interval={steps // 2}", "sample_tokens=5"]
        run = self.train(name, *overrides, *data, *(length if shortened else []))
        return self.results(run, data) | {"shortened": shortened}

    def tests(self) -> Facts:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
        output = self.call([*command, str(ROOT / "tests/training/test_gpu.py")])
        summary = output.strip().splitlines()[-1]
        if "passed" not in summary:
            raise Failed(f"No test ran: {summary}")
        return {"summary": summary}

    def small(self) -> list[str]:
        steps = ["trainer.max_steps=300", "trainer.val_check_interval=50"]
        return [*self.stand_in("tinyshakespeare"), *SMALL, *NO_DROPOUT, *steps]

    def small_run(self) -> RunFolder:
        run = RunFolder(self.scratch / "small")
        if (run.folder / "summary.json").exists():
            return run
        return self.train("small", *self.small(), "resume=true")

    def beside_small_run(self, run: RunFolder) -> Facts:
        """Compares a run's loss with the small run's, loosely: a GPU adds in no fixed order."""
        runs = {"loss": run, "loss_of_plain_run": self.small_run()}
        found = {name: each.validation()["loss"] for name, each in runs.items()}
        return close(found, 0.03)

    def data(self, corpus: str) -> list[str]:
        return [] if is_downloaded(corpus) and not self.rehearsal else self.stand_in(corpus)

    def stand_in(self, corpus: str) -> list[str]:
        path = self.scratch / f"{corpus}.txt"
        if corpus == "tinyshakespeare":
            paragraphs = (each for topic in topics.values() for each in topic.split("\n\n"))
            text = "\n\n".join(dict.fromkeys(paragraphs))
        else:  # as many words as WikiText-2 has, by Zipf's law
            shares = 1 / np.arange(1, 33_278)
            shape = (100 if self.rehearsal else 20_000, 50)
            lines = np.random.default_rng(0).choice(len(shares), shape, p=shares / shares.sum())
            text = "".join(" ".join(f"w{word}" for word in line) + "\n" for line in lines)
        path.write_text(text[:30_000] if self.rehearsal else text, "utf-8")
        kind = "char" if corpus == "tinyshakespeare" else "word"
        return ["data=custom", f"data.path={path}", f"tokenizer={kind}"]

    def results(self, run: RunFolder, data: list[str]) -> Facts:
        summary, meta = run.validation(), run.meta()
        speeds = [row["tokens_per_second"] for row in run.metrics()]
        speeds = speeds[1:] or speeds
        corpus = run.config()["data"]["name"]
        return {
            "data": "a stand-in, so the loss means nothing" if data else corpus,
            "steps": run.metrics()[-1]["step"],
            "precision": meta["training"]["precision"],
            "loss": summary["loss"],
            "perplexity": summary["perplexity"],
            "tokens_per_second": round(len(speeds) / sum(1 / speed for speed in speeds)),
            "peak_gpu_bytes": meta.get("peak_gpu_bytes"),
        }

    def command(self, run: RunFolder, overrides: list[str], command: str = "train") -> list[str]:
        place = [f"trainer.accelerator={self.device}", f"out={run.folder}"]
        return [*HELDOUT, command, *overrides, *place]

    def train(self, name: str, *overrides: str, command: str = "train") -> RunFolder:
        run = RunFolder(self.scratch / name)
        self.call(self.command(run, list(overrides), command))
        return run

    def call(self, command: list[str], stop_when: Callable[[], object] | None = None) -> str:
        """Runs a command and returns its output. Once `stop_when()` is true, SIGUSR1 stops it."""
        # Under srun, heldout would take each command for that step's one task, and start no ranks.
        environment = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        environment |= {"HF_HUB_OFFLINE": "1"}
        environment |= {"HELDOUT_TEST_REHEARSAL": "1" if self.rehearsal else ""}
        log, expected = self.scratch / "output.txt", 128 + signal.SIGUSR1 if stop_when else 0
        with log.open("w") as file:
            process = subprocess.Popen(
                command, stdout=file, stderr=file, env=environment, start_new_session=True
            )
        try:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                if time.monotonic() > self.deadline:
                    raise Failed(f"It ran out of time.\n{log.read_text()[-3000:]}")
                if stop_when and stop_when():
                    os.kill(process.pid, signal.SIGUSR1)
                    stop_when = None
                time.sleep(0.01)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        peak = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.peak_host_bytes = max(self.peak_host_bytes, peak)
        if (status := os.waitstatus_to_exitcode(ended[1])) != expected:
            raise Failed(f"Exit status {status}, not {expected}.\n{log.read_text()[-3000:]}")
        return log.read_text()

    def run(self, check: Callable[[], Facts], seconds: float) -> Facts:
        start, self.peak_host_bytes = time.monotonic(), 0
        self.deadline = start + seconds
        try:
            result = {"status": "passed"} | check()
        except Exception as error:  # a mistake of this script's own must not end it either
            message = str(error) if isinstance(error, Failed) else repr(error)
            result = {"status": "failed", "error": message}
        seconds = round(time.monotonic() - start, 1)
        return result | {"seconds": seconds, "peak_host_bytes": self.peak_host_bytes}


def close(found: dict[str, float], tolerance: float) -> Facts:
    if not max(found.values()) - min(found.values()) <= tolerance:
        raise Failed(f"These differ by more than {tolerance}: {found}")
    return dict(found)


def describe_machine() -> Facts:
    versions = {"python": sys.version.split()[0], "cuda": torch.version.cuda}
    versions["rocm"] = torch.version.hip
    with suppress(RuntimeError):  # a cuDNN that does not suit torch fails the LSTM's check
        versions["cudnn"] = torch.backends.cudnn.version()
    versions |= {name: metadata.version(name) for name in ("torch", "lightning")}
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    versions["driver"] = output_of(*query).partition("\n")[0] or None
    count = torch.cuda.device_count() * torch.cuda.is_available()  # it counts unusable GPUs too
    gpus = [
        {"name": gpu.name, "capability": f"{gpu.major}.{gpu.minor}", "bytes": gpu.total_memory}
        for gpu in map(torch.cuda.get_device_properties, range(count))
    ]
    return {"cards": gpus, "versions": versions}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/gpu_check.sh", description=__doc__)
    parser.add_argument("--full", action="store_true", help="whole recipes, with no time limit")
    parser.add_argument("--rehearse", action="store_true", help="the same, very short, on the CPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    with tempfile.TemporaryDirectory() as scratch:
        names = list(Checks(Path(scratch), False, False).all())
        parser.add_argument("--only", nargs="+", choices=names, default=names)
        options, start = parser.parse_args(), time.monotonic()
        report = {"rehearsal": options.rehearse, **describe_machine(), "checks": {}}
        try:
            if not options.rehearse and not use_cuda(required=True):
                raise HeldoutError("torch finds no CUDA GPU. --rehearse runs this on the CPU.")
        except HeldoutError as error:
            options.only, report["error"] = [], str(error)
            print(f"error: {error}", file=sys.stderr)

        def save(passed: bool) -> None:
            report.update(passed=passed, seconds=round(time.monotonic() - start, 1))
            options.out.parent.mkdir(parents=True, exist_ok=True)
            options.out.write_text(json.dumps(report, indent=2) + "\n")

        checks = Checks(Path(scratch), options.rehearse, options.full)
        for name in options.only:
            save(passed=False)  # in case this process is killed
            check, seconds = checks.all()[name]
            seconds = min(seconds, SECONDS_IN_ALL - (time.monotonic() - start))
            unlimited = options.full or options.rehearse
            result = report["checks"][name] = checks.run(check, 86_400 if unlimited else seconds)
            print(f"{name:20}{result['status']:9}{result['seconds']:7} s", flush=True)
            print(result.get("error", ""), end="\n" * ("error" in result), file=sys.stderr)
    statuses = {result["status"] for result in report["checks"].values()}
    save(passed=bool(statuses) and "failed" not in statuses)
    print(f"{'Passed' if report['passed'] else 'Failed'}. The results are in {options.out}")
    return 0 if report["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
