"""The report's charts, as inline SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from heldout.scoring.scores import Scores

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555"]
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "heldout",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
}
_MIN_TOKENS_PER_POINT = 200


def colour(rank: int) -> str:
    return COLOURS[rank % len(COLOURS)]


@contextmanager
def _chart(output: io.StringIO, xlabel: str, ylabel: str, height: float = 3.0) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.8, height), layout="constrained")
        axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
        yield axes
        document = io.StringIO()
        figure.savefig(
            document, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
        )
    output.write(document.getvalue()[document.getvalue().index("<svg") :])


def training_chart(histories: Sequence[tuple[int, list[dict[str, Any]]]]) -> str:
    """Draw training and validation loss by epoch, from each net's rank and its metrics."""
    if not histories:
        return ""
    svg = io.StringIO()
    with _chart(svg, "epoch", "loss (nats per token)") as axes:
        for rank, rows in histories:
            epochs = [row["epoch"] for row in rows]
            best = min(rows, key=lambda row: row["val_loss"])
            # A training loss is the mean since the last validation, so it is drawn between the two.
            midpoints = np.convolve([0, *epochs], [0.5, 0.5], "valid")
            axes.plot(
                midpoints, [row["train_loss"] for row in rows], ".--", c=colour(rank), alpha=0.5
            )
            axes.plot(epochs, [row["val_loss"] for row in rows], ".-", c=colour(rank))
            axes.plot(best["epoch"], best["val_loss"], "*", c=colour(rank), markersize=14)
        axes.set_xlim(left=0)
    return svg.getvalue()


def differences_chart(comparison: Mapping[str, Any]) -> str:
    """Draw each row's difference from the best, with its interval."""
    rows = [(rank, row) for rank, row in enumerate(comparison["differences"], 1) if row["ci95"]]
    if not rows:
        return ""
    svg, height = io.StringIO(), max(3.0, 0.8 + 0.25 * len(rows))
    with _chart(svg, f"difference from run 1 ({comparison['unit']})", "run", height) as axes:
        axes.axvline(0, c=colour(0))
        for rank, row in rows:
            error = row["ci95"][1] - row["difference"]
            fill = colour(rank) if row["significant"] else "white"
            axes.errorbar(
                row["difference"],
                rank + 1,
                xerr=error,
                fmt="o",
                capsize=5,
                c=colour(rank),
                mfc=fill,
            )
        axes.set_yticks([rank + 1 for rank, _ in rows])
        axes.set_ylim(rows[-1][0] + 1.6, 1.4)
    return svg.getvalue()


def loss_by_position(scores: Scores) -> tuple[list[float], list[float]]:
    """Return context lengths and the mean loss at each, in the bins that have enough tokens."""
    window, stride = scores.protocol.window, scores.protocol.stride
    if not window or not stride or scores.protocol.name != "heldout":
        return [], []
    index = np.arange(min(len(scores.log_probs), 20_000_000))
    context = np.where(index < window, index, window - stride + (index - window) % stride) + 1
    bins = (context - 1) // max(1, stride // 16)
    counts = np.bincount(bins)
    enough = counts >= _MIN_TOKENS_PER_POINT
    x, y = (
        np.bincount(bins, each)[enough] / counts[enough]
        for each in (context, -scores.log_probs[index])
    )
    return x.tolist(), y.tolist()


def position_chart(ranked: Sequence[tuple[int, Scores]]) -> str:
    """Draw the loss against the number of tokens in the window, from each run's rank and scores."""
    lines = [(rank, *loss_by_position(scores)) for rank, scores in ranked]
    lines = [line for line in lines if len(line[1]) > 1]
    if not lines:
        return ""
    svg = io.StringIO()
    with _chart(svg, "tokens in the window", "loss (nats per token)") as axes:
        for rank, x, y in lines:
            axes.plot(x, y, ".-", c=colour(rank))
        # A floor on the range, so that noise does not fill the chart and pass for a trend.
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 0.85 * high), max(high, 1.15 * low))
    return svg.getvalue()
