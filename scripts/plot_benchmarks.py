"""Draws docs/loss-against-time.png from the measurements in docs/loss-against-time.jsonl.

A row is one from `benchmark.py --keep`, or a peer's, with `"peer": true`.
"""

import json
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"


def main() -> None:
    rows = map(json.loads, (DOCS / "loss-against-time.jsonl").read_text().splitlines())
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    characters, words = figure.subplots(1, 2)
    for row in rows:
        axes = words if "wikitext" in row["name"].lower() else characters
        # The last point is the whole process, with everything that follows the last validation.
        points = [*row["curve"][:-1], (row["seconds"], row["loss"])]
        style = (
            {"color": "black", "marker": "s", "ls": "--"} if row.get("peer") else {"marker": "o"}
        )
        axes.plot(*zip(*points, strict=True), label=row["name"].partition(" seed")[0], **style)
    for axes, title in [(characters, "TinyShakespeare, characters"), (words, "WikiText-2, words")]:
        axes.set(title=title, xlabel="seconds on two CPU cores", ylabel="validation loss (nats)")
        axes.set_xlim(left=0)
        axes.grid(color="#e8e8e8")
        axes.legend(fontsize=8, loc="upper right" if axes is characters else "center right")
    figure.savefig(DOCS / "loss-against-time.png", dpi=110)


if __name__ == "__main__":
    main()
