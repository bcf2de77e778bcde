"""Reruns heldout's side of docs/benchmarks.md. Run it with .venv/bin/python on an idle machine.

Each row is one whole process, started with an empty token cache.
"""

import argparse
import json
import os
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from run_folder import RunFolder

from heldout.data.cache import cache_root
from heldout.data.named import CORPORA, locate, read_split

ON_CPU = ["shakespeare-sprint", "shakespeare-cpu", "shakespeare-lstm"]
ON_CPU += ["wikitext2-sprint", "wikitext2-cpu"]
TRAINING = {name: f"train experiment={name} trainer=cpu" for name in ON_CPU} | {
    "demo": "demo trainer=cpu",
    "shakespeare-transformer": "train budget.minutes=2 trainer=cpu",
    "shakespeare-mixture": "train model=mixture budget.minutes=3 trainer=cpu",
    "ptb-mixture": "train data=ptb model=mixture budget.minutes=8 trainer=cpu",
    "wikitext2-mixture": "train data=wikitext-2 model=mixture budget.minutes=12 trainer=cpu",
    "kneser-ney": "train data=wikitext-2 model=ngram model.order=5",
    "shakespeare-gpu": "train experiment=shakespeare-gpu trainer=gpu",
    "wikitext2-gpu": "train experiment=wikitext2-gpu trainer=gpu",
    "wikitext2-gpu-lstm": "train experiment=wikitext2-gpu model=lstm trainer=gpu",
}
GROUPS = {
    "cpu": ["help", "kneser-ney", "distilgpt2", "demo", "shakespeare-transformer", *ON_CPU],
    "mixtures": ["shakespeare-mixture", "ptb-mixture", "wikitext2-mixture"],
    "scoring": ["score-ngram", "score-distilgpt2"],
    "gpu": [name for name in TRAINING if "gpu" in name],
    "data": ["data-10", "data-100", "data-1000"],  # megabytes
}
# Enough text for about 20 windows of distilgpt2.
PRETRAINED_CHARACTERS = 50_000
PRETRAINED_LINES = 400


@dataclass
class Result:
    name: str
    seconds: float
    peak_mb: float
    tokens_per_second: float | None = None
    loss: float | None = None
    perplexity: float | None = None
    curve: list[tuple[float, float]] = field(default_factory=list)  # seconds, validation loss

    def row(self) -> str:
        speed = f"{self.tokens_per_second:,.0f}" if self.tokens_per_second else ""
        results = f"{self.loss:9.4f}{self.perplexity:12.3f}" if self.loss else ""
        return f"{self.name:36}{self.seconds:9.2f}{speed:>11}{self.peak_mb:9.0f}{results}"


def peak_mb(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure(name: str, arguments: list[str], scratch: Path) -> tuple[Result, str]:
    environment = os.environ | {"HELDOUT_CACHE": str(scratch / "cache")}
    command, start = [sys.executable, "-m", "heldout", *arguments], time.perf_counter()
    curve, lines = [], []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            lines.append(line)
            if match := re.search(r"validation loss (\d\S*)", line):
                curve.append((round(time.perf_counter() - start, 2), float(match[1])))
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed:\n{''.join(lines[-20:])}")
    return Result(name, time.perf_counter() - start, peak_mb(usage), curve=curve), "".join(lines)


def train(name: str, seed: int, scratch: Path, keep: Path | None) -> list[Result]:
    run = RunFolder((keep or scratch) / name / str(seed))
    arguments = [*TRAINING[name].split(), f"seed={seed}", f"out={run.folder}"]
    result, _ = measure(f"{name} seed={seed}", arguments, scratch)
    summary = run.validation()
    result.loss, result.perplexity = summary["loss"], summary["perplexity"]
    if speeds := [row["tokens_per_second"] for row in run.metrics() if row["tokens_per_second"]]:
        result.tokens_per_second = len(speeds) / sum(1 / speed for speed in speeds)
    if name not in GROUPS["mixtures"]:
        return [result]
    result.curve = []  # its lines are those of the members
    arguments = ["eval", str(run.folder), "--adapt", "--device", "cpu"]
    return [result, evaluate(f"{result.name} --adapt", arguments, scratch)]


def evaluate(name: str, arguments: list[str], scratch: Path) -> Result:
    result, output = measure(name, [*arguments, "--json"], scratch)
    summary = json.loads(output[output.index("{\n") :])
    result.loss, result.perplexity = summary["loss"], summary["perplexity"]
    result.tokens_per_second = summary["tokens"] / result.seconds
    return result


def pretrained(scratch: Path) -> Result:
    text = read_split("wikitext-2-raw", "test").decode()[:PRETRAINED_CHARACTERS]
    (scratch / "text.txt").write_bytes(text.encode())
    arguments = ["eval", "hf:distilbert/distilgpt2", "--text", str(scratch / "text.txt")]
    return evaluate("distilgpt2", [*arguments, "--device", "cpu"], scratch)


def score(name: str, model: str, content: bytes, copies: int, scratch: Path) -> Result:
    """Times `heldout score`. Its rows go to a file, since a child's peak memory includes ours."""
    with (scratch / "lines.txt").open("wb") as file:
        file.writelines([content] * copies)
    command = [sys.executable, "-m", "heldout", "score", model, file.name, "--device", "cpu"]
    start = time.perf_counter()
    with (scratch / "rows").open("w") as rows, subprocess.Popen(command, stdout=rows) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed.")
    seconds = time.perf_counter() - start
    with (scratch / "rows").open() as rows:
        tokens = sum(json.loads(row)["tokens"] for row in rows)
    return Result(name, seconds, peak_mb(usage), tokens / seconds)


def score_lines(name: str, scratch: Path) -> list[Result]:
    if name == "score-distilgpt2":
        text = read_split("wikitext-2-raw", "test").decode()
        lines = [each.strip() + " .\n" for each in text.split(" . ") if "\n" not in each]
        content = "".join(lines[:PRETRAINED_LINES]).encode()
        return [score(name, "hf:distilbert/distilgpt2", content, 1, scratch)]
    run = str(scratch / "run")
    measure(name, [*TRAINING["kneser-ney"].split(), f"out={run}"], scratch)
    content = b"".join(read_split("wikitext-2", split) for split in ("test", "validation"))
    return [score(f"{name} x{copies}", run, content, copies, scratch) for copies in (9, 90)]


def prepare_data(megabytes: int, scratch: Path) -> list[Result]:
    """Times data preparation on WikiText-2's words, shuffled so that no passage repeats."""
    words, draw = read_split("wikitext-2", "train").split(), random.Random(0)
    with (scratch / "text.txt").open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(b" ".join(draw.choices(words, k=40)) + b"\n")
    del words
    arguments, results = ["data", "data=custom", f"data.path={file.name}"], []
    for index, tokenizer in enumerate(["char", "word", "bpe"]):
        for note in ("", " again"):
            name = f"data {megabytes} MB {tokenizer}{note}"
            command = [*arguments, f"tokenizer={tokenizer}"]
            results.append(measure(name, command, scratch / str(index))[0])
    return results


def run_one(name: str, seed: int, keep: Path | None) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if name in TRAINING:
            return train(name, seed, scratch, keep)
        if name.startswith("score-"):
            return score_lines(name, scratch)
        if name.startswith("data-"):
            return prepare_data(int(name.removeprefix("data-")), scratch)
        return [pretrained(scratch) if name == "distilgpt2" else measure(name, ["-h"], scratch)[0]]


def main() -> None:
    known = [name for names in GROUPS.values() for name in names]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[*GROUPS, *known])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--keep", type=Path, help="a folder for the runs and for results.jsonl")
    options = parser.parse_args()
    if "HELDOUT_DATA" not in os.environ:  # downloads are not part of the time
        for corpus in ("tinyshakespeare", "wikitext-2"):
            for split in CORPORA[corpus]:
                locate(corpus, split)
        os.environ["HELDOUT_DATA"] = str(cache_root() / "corpora")
    print(f"{'':36}{'seconds':>9}{'tokens/s':>11}{'peak MB':>9}{'loss':>9}{'perplexity':>12}")
    for name in (name for each in options.names for name in GROUPS.get(each, [each])):
        for seed in options.seeds if name in TRAINING else [0]:
            for result in run_one(name, seed, options.keep):
                print(result.row(), flush=True)
                if options.keep:
                    options.keep.mkdir(parents=True, exist_ok=True)
                    with (options.keep / "results.jsonl").open("a") as file:
                        file.write(json.dumps(asdict(result)) + "\n")


if __name__ == "__main__":
    main()
