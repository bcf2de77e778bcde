"""Checks verdicts on changes whose true effect is known, for docs/benchmarks.md.

Run it with .venv/bin/python.
Only `overhead` and `against_lstm` need an idle machine.
"""

import argparse
import itertools
import math
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import torch

import heldout
from heldout.analysis.comparison.compare import compare_runs
from heldout.analysis.comparison.scored_runs import load_scored_runs
from heldout.data.named import read_split
from heldout.options import CompareOptions
from heldout.runs.folder import Run

SPRINT = ["experiment=shakespeare-sprint", "trainer=cpu"]
PLAIN = ["model.context=64", "model.word_rows=0", "model.head.pointer=false"]
# The ablations of docs/benchmarks.md: each baseline, and the changes that take something from it.
ABLATIONS = {
    "A": (
        SPRINT,
        ["model.ngram_rows=0", "optimizer.embedding_lr=0.002", "optimizer.decay_share=0.1"],
    ),
    "B": (
        [*PLAIN, "trainer=cpu", "batch_size=16", "trainer.max_steps=600"],
        ["optimizer=adamw", "model.token_shift=false"],
    ),
    "C": (
        ["experiment=wikitext2-sprint", "trainer=cpu", "trainer.max_steps=200"],
        ["optimizer.epsilon=1e-10", "model.head.tied=false", "model.head.bias=false"],
    ),
}


class SameMLP(heldout.MLP):
    """The stock MLP, with other random numbers for its initial weights."""

    def __init__(self, width: int, mlp_ratio: int) -> None:
        torch.rand(1)
        super().__init__(width, mlp_ratio)


class FasterAdamW(torch.optim.AdamW):
    """AdamW that takes 30 times the learning rate that it is given."""

    def step(self, closure=None):
        given = [group["lr"] for group in self.param_groups]
        for group in self.param_groups:
            group["lr"] *= 30
        loss = super().step(closure)
        for group, learning_rate in zip(self.param_groups, given, strict=True):
            group["lr"] = learning_rate
        return loss


def short_text(folder: Path, size: int = 200_000, corpus: str = "tinyshakespeare") -> list[str]:
    """Return the overrides for the start of a corpus's training text."""
    path = folder / f"{corpus}-{size}.txt"
    path.write_bytes(read_split(corpus, "train")[:size])
    return ["data=custom", f"data.path={path}", "data.split_by=contiguous"]


def small_job(folder: Path) -> list[str]:
    """Return a job of about a second."""
    return [*SPRINT, *short_text(folder), "batch_size=24", "sample_tokens=0"]


def show(label: str, summary: dict) -> None:
    for result, sentence in zip(summary["results"], summary["findings"], strict=True):
        print(f"{label}: {result['verdict']}, {result['tuned']}\n  {sentence}", flush=True)


def null(folder: Path) -> None:
    """Half of the changes keep the seeds, which are then paired. The others take new seeds."""
    verdicts = Counter()
    for index in range(20):
        seed = 100 * index
        change = f"seed={seed + 50}" if index % 2 else f"+model.mlp._target_={__name__}.SameMLP"
        out = f"out={folder}/null-{index}"
        summary = heldout.study(*small_job(folder), f"seed={seed}", out, change=change)
        show(f"null {index}", summary)
        verdicts[summary["results"][0]["verdict"]] += 1
    print(dict(verdicts))


def one_seed(folder: Path) -> None:
    """Count the verdicts between single runs that differ only in their seed."""
    text, lstm = short_text(folder), "model=lstm model.width=32 model.hidden=64"
    tiny, few = "model.width=32 model.layers=1 model.context=64", "batch_size=8"
    # Each set has its text, its other overrides, its steps and its number of seeds.
    calibration = {
        "sprint": ([], "experiment=shakespeare-sprint", None, 8),
        "tiny-8": (text, tiny, 8, 8),
        "tiny": (text, tiny, 60, 8),
        "tiny-600": ([], f"{tiny} {few}", 600, 6),
        "tiny-3000": ([], f"{tiny} {few}", 3000, 5),
        "adamw-200": (text, f"{tiny} {few} optimizer=adamw", 200, 6),
        "tiny-lstm": (text, lstm, 60, 8),
        "lstm-400": (text, f"{lstm} {few}", 400, 6),
        "tiny-bpe": (text, f"{tiny} tokenizer=bpe", 60, 6),
        "bpe-400": (text, f"{tiny} {few} tokenizer=bpe", 400, 6),
        "tiny-word": (text, "model.width=32 model.layers=1 model.context=32 tokenizer=word", 60, 6),
        "default-60": (text, "", 60, 6),
        "default-short": (short_text(folder, 60_000), "", None, 5),
    }
    wiki = short_text(folder, 300_000, "wikitext-2")
    check = {  # these had no part in choosing the allowance
        "wiki-tiny": (wiki, f"{tiny} {few}", 200, 8),
        "wiki-lstm": (wiki, "model=lstm", 100, 6),
        "wiki-word": (wiki, "tokenizer=word", 60, 6),
        "wiki-bpe-lstm": (wiki, f"{lstm} {few} tokenizer=bpe", 200, 6),
        "demo": ([], "experiment=demo", None, 5),
    }
    for name, (data, overrides, steps, seeds) in (calibration | check).items():
        job = [*data, *overrides.split(), "trainer=cpu", "sample_tokens=0", "resume=true"]
        job += [f"trainer.max_steps={steps}"] if steps else []
        runs = [folder / name / str(seed) for seed in range(seeds)]
        for run in (each for each in runs if not Run(each).finished):
            heldout.train(*job, f"seed={run.name}", f"out={run}")
        found = []
        for pair in itertools.combinations(load_scored_runs(runs), 2):
            arms = [replace(each, arm=each.name) for each in pair]  # or they would be one row
            found += [each for _, each in compare_runs(arms, CompareOptions())[0].differences]
        noise = math.sqrt(fmean(each.value**2 for each in found))
        margin = fmean(each.interval[1] - each.value for each in found)
        verdicts = f"{sum(each.is_significant for each in found)} of {len(found)}"
        print(f"{name}: {verdicts}; noise {noise:.4f}; margin {margin:.4f}", flush=True)


def learning_rate(folder: Path) -> None:
    (folder / "optimizer").mkdir(exist_ok=True)
    (folder / "optimizer/plain.yaml").write_text("_target_: torch.optim.AdamW\nlr: 0.01\n")
    job = ["trainer=cpu", "optimizer=plain", "model.width=48", "model.layers=1", "budget.steps=100"]
    job += PLAIN
    for tune in ("none", "lr_scale"):
        summary = heldout.study(
            *(*job, f"out={folder}/learning-rate"),
            change=f"optimizer._target_={__name__}.FasterAdamW",
            tune=tune,
            config_dir=folder,
        )
        show(f"--tune {tune}", summary)


def gain(folder: Path) -> None:
    job = [*SPRINT, "model.ngram_rows=0", f"out={folder}/gain"]
    show("gain", heldout.study(*job, change="model.ngram_rows=32768"))


def ablations(folder: Path) -> None:
    for name, (job, changes) in ABLATIONS.items():
        show(name, heldout.study(*job, f"out={folder}/ablations-{name}", change=changes))


def against_lstm(folder: Path) -> None:
    for tokenizer in ("char", "bpe"):
        job = ["budget.minutes=0.5", "trainer=cpu", f"tokenizer={tokenizer}", "sample_tokens=0"]
        out = f"out={folder}/lstm-{tokenizer}"
        show(tokenizer, heldout.study(*job, out, change="model=lstm", tune="none"))


def transformer_parts(folder: Path) -> None:
    """A net without a part is faster, and gets as many more steps as fit in the same time."""
    job = ["experiment=demo", "budget.steps=500", "trainer.val_check_interval=1.0", "trainer=cpu"]
    changes = ["model.head.pointer=false budget.steps=610", "model.word_rows=0 budget.steps=530"]
    show("parts", heldout.study(*job, f"out={folder}/parts", change=changes, tune="none"))


def word_regularisation(folder: Path) -> None:
    """The text is short, so that the net reads it several times and can overfit."""
    job = [*short_text(folder), "tokenizer=word", "budget.epochs=8", "model.width=64"]
    job += ["model.heads=2", "trainer=cpu", f"out={folder}/words"]
    penalties = "optimizer.activation_penalty=0.05 optimizer.temporal_penalty=0.05"
    show("words", heldout.study(*job, change=["optimizer.average=0.98", penalties], tune="none"))


def overhead(folder: Path) -> None:
    """Time studies of one-step jobs. All that a further job adds then counts as overhead."""
    job, seconds = [*small_job(folder), "budget.steps=1"], []
    for index, seeds in enumerate([1, 2, 12]):  # the first study pays for the imports
        start, out = time.perf_counter(), folder / f"overhead-{index}"
        heldout.study(*job, f"out={out}", change="model.width=16", tune="none", seeds=seeds)
        seconds.append(time.perf_counter() - start)
        assert len(list(out.glob("baseline/default/seed-*"))) == seeds
    print(f"{(seconds[2] - seconds[1]) / 20:.2f} s for each further job")


def main() -> None:
    equal_time = against_lstm, transformer_parts, word_regularisation
    known = null, one_seed, learning_rate, gain, ablations, overhead, *equal_time
    benchmarks = {each.__name__: each for each in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=benchmarks)
    parser.add_argument("--keep", type=Path, help="a folder for the studies, which then resume")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            benchmarks[name](folder)


if __name__ == "__main__":
    from benchmark_study import main  # a run names its classes by an importable module

    main()
