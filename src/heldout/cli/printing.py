"""Prints results for people to read, on standard output. No text is taken as markup.

rich is imported where it is used, so that a command which prints only JSON or rows starts sooner.
"""

import sys
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from heldout.analysis.formatting import (
    member_table,
    number,
    protocol_details_text,
    repeats_text,
    source_results,
)
from heldout.runs.folder import Run
from heldout.support.files import to_json
from heldout.support.terminal import printable

_TABLE_WIDTH = 100


def as_json(result: Any) -> None:
    print(to_json(result, indent=2))


def say(text: str = "") -> None:
    """Print a line, with its control characters escaped."""
    print(printable(text))


def heading(text: str) -> None:
    from rich.console import Console

    Console().out("\n" + printable(text), style="bold", highlight=False)


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()
) -> None:
    """Print a table. `right` holds the indices of the columns that are aligned right."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[Text(printable(cell)) for cell in row] for row in rows]
    widths = [
        max((line.cell_len for row in cells for line in row[index].split()), default=0)
        for index in range(len(header))
    ]
    is_wide = sum(map(max, widths, map(len, header))) + 2 * len(header) > _TABLE_WIDTH
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        # Text folds to fit. Numbers never do, so their titles give way.
        if index in right and is_wide:
            title = textwrap.fill(title, max(1, widths[index]), break_long_words=False)
        justify: Any = "right" if index in right else "left"
        grid.add_column(title, justify=justify, overflow="fold", no_wrap=index in right)
    for row in cells:
        grid.add_row(*row)
    width = min(Console().width, _TABLE_WIDTH) if sys.stdout.isatty() else _TABLE_WIDTH
    Console(width=width).print(grid)


def saved_run(run: Run) -> None:
    if "sources" in run_result(run):
        say()  # the next line is no row of their table
    say(f"  {'saved in':<16} {run.folder}")


def run_result(run: Run) -> dict[str, Any]:
    """Print the validation metrics of a finished run, and return them."""
    summary, rows, record = run.scores("validation").summary(), run.metrics(), run.record
    if record.members:
        heading("What each member adds")
        table(*member_table(record.members, summary["loss"]))
    earlier = record.continuation and record.continuation.parent_validation
    if earlier and not earlier.is_own_validation:
        heading(f"The parent's validation text, from {earlier.data}")
        for label, loss in [("loss before", earlier.before), ("loss after", earlier.after)]:
            say(f"  {label:<16} {number(loss, 4)} nats per token")
    file = run.config().get("data", {}).get("validation")
    title = f"Validation on {Path(file).name if file else record.data}"
    best = min(rows, key=lambda row: row["val_loss"])
    kept_parent = record.continuation and record.continuation.kept_parent
    if kept_parent or (rows[-1]["step"] and not best["step"]):
        title += ": the model that it started from, which training did not improve"
    elif rows[-1]["step"]:
        epoch = round(best["epoch"], 2)
        title += f": the net's best checkpoint, from epoch {epoch:g} (step {best['step']})"
    metrics(title, summary, brief=True)
    return summary


def metrics(title: str, summary: Mapping[str, Any], brief: bool = False) -> None:
    """Print `Scores.summary` under a heading. The `brief` form ends a training run."""
    protocol = summary["protocol"]
    bits = f"{number(summary['bits_per_token'], 4)} bits"
    remark = "the natural log of the perplexity" if brief else bits
    rows = {
        "loss": f"{number(summary['loss'], 4)} nats per token ({remark})",
        "perplexity": f"{number(summary['perplexity'])} ({_interval_text(summary)})",
        "bits per byte": number(summary["bits_per_byte"], 4),
    }
    if summary["unknown_tokens"]:
        unknown = "{unknown_tokens:,} tokens ({unknown_rate:.2%}) were <unk>".format(**summary)
        known = number(summary["perplexity_known"])
        rows["unknown"] = f"{unknown}; without them the perplexity is {known}" if known else unknown
    if not brief and (per_word := number(summary["word_perplexity"])):
        rows["word perplexity"] = f"{per_word} (the perplexity per word instead of per token)"
    rows["text"] = "{tokens:,} tokens, {words:,} words, {bytes:,} bytes".format(**summary)
    rows["repeats"] = repeats_text(summary)
    if not brief:
        rows["protocol"] = _protocol_text(protocol)
    elif protocol.get("mixing") == "cross-fitted":
        rows["mixing weights"] = "cross-fitted (for each half of this text, fitted on the other)"
    heading(title)
    for label, value in rows.items():
        if value:
            say(f"  {label:<16} {value}")
    if "sources" in summary:
        heading("By source")
        table(*source_results(summary))


def metrics_of_runs(title: str, summaries: Iterable[Mapping[str, Any]]) -> None:
    """Print the main metrics of each run of a study or a sweep."""
    heading(title)
    rows = [[r["run"], number(r["loss"], 4), number(r["perplexity"])] for r in summaries]
    table(["run", "loss", "perplexity"], rows, right=(1, 2))


def _interval_text(summary: Mapping[str, Any]) -> str:
    if interval := summary["perplexity_ci95"]:
        return f"95% interval {number(interval[0])} to {number(interval[1])}"
    if zeros := summary["zero_probability_tokens"]:
        return f"{zeros:,} tokens have probability zero"
    return "too little text for an interval"


def _protocol_text(protocol: Mapping[str, Any]) -> str:
    window = ", window {window}, stride {stride}".format(**protocol) if protocol["window"] else ""
    recipe = ", Hugging Face recipe" if protocol["name"] == "hf" else ""
    details = protocol_details_text(protocol)
    return f"{protocol['tokenizer']} tokens{window}, {protocol['precision']}{recipe}{details}"
