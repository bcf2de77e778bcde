"""Checks `study --ladder` on real runs, for docs/ladder.md. Run it with .venv/bin/python.

It measures changes whose worth is known, and then predicts each larger size from those before it.
"""

import argparse
import tempfile
from pathlib import Path

import torch

import heldout
from heldout.analysis.comparison.compare import compare_folders
from heldout.data.named import read_split
from heldout.options import CompareOptions
from heldout.scoring.scaling import MIN_SIZES, predict
from heldout.studies.ladder import sizes_of

JOB = ["model=llama", "model.context=64", "batch_size=16", "trainer.max_steps=60", "trainer=cpu"]


class Twice(heldout.Block):
    """The stock block, which does all of its work twice."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (super().forward(x) + super().forward(x)) / 2


class HalfLoss(torch.nn.Module):
    """Learns from the first half of a batch, so that the FLOPs of the other half are wasted."""

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        half = len(targets) // 2
        return torch.nn.functional.cross_entropy(logits[:half], targets[:half])


# With the baseline's seeds, `Twice` would have the same losses, and the fit would meet no noise.
WASTEFUL = [
    f"Twice: +model.block._target_={__name__}.Twice seed=100",
    f"Half: +loss._target_={__name__}.HalfLoss batch_size=32",
]


def job_in(folder: Path) -> list[str]:
    """Train on WikiText-2's 11 million characters. The runs are short, so they validate on few."""
    train, validation = folder / "train.txt", folder / "validation.txt"
    train.write_bytes(read_split("wikitext-2", "train"))
    validation.write_bytes(b"".join(read_split("wikitext-2", "validation").splitlines(True)[:200]))
    text = ["data=custom", f"data.path={train}", f"data.validation={validation}"]
    return [*JOB, *text, "sample_tokens=0", f"out={folder / 'ladder'}"]


def known_worth(folder: Path, change: str) -> None:
    summary = heldout.study(*job_in(folder), change=change, ladder="model.width=16,24,32")
    print(*summary["findings"], sep="\n")
    for each in compare_folders([summary["folder"]], None, CompareOptions()):
        [(wasteful, _)] = each.differences
        share = each.reference.cost.train_flops / wasteful.cost.train_flops
        print(f"{each.condition}: the baseline has {share:.3f} of its FLOPs", flush=True)


def prediction(folder: Path) -> None:
    summary = heldout.study(*job_in(folder), ladder="model.width=16,24,32,48,64")
    print("trials at each size:", [len(each["losses"]) for each in summary["trials"]])
    comparisons = compare_folders([summary["folder"]], None, CompareOptions())
    rows = [each.reference for each in comparisons]
    for known in range(MIN_SIZES, len(rows)):
        loss, low, high = predict(sizes_of(rows[:known]), rows[known].cost.train_flops)
        print(
            f"{comparisons[known].condition}: predicted {loss:.3f} ({low:.3f} to {high:.3f}) from "
            f"{known} sizes, which end at {rows[known - 1].loss:.3f}; found {rows[known].loss:.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder for the study, which then resumes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        for change in WASTEFUL:
            known_worth(folder, change)
        prediction(folder)


if __name__ == "__main__":
    from benchmark_ladder import main  # a run names its classes by an importable module

    main()
