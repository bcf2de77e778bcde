"""Prints results for people to read, on standard output. No text is taken as markup.

rich is imported where it is used, so that a command which prints only JSON or rows starts sooner.
"""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from heldout.analysis.commands import heldout_command
from heldout.analysis.formatting import member_table, number, protocol_details_text, source_results
from heldout.runs.folder import Run
from heldout.support.terminal import printable

if TYPE_CHECKING:
    from rich.console import Console


def console() -> "Console":
    from rich.console import Console

    # In a file or a pipe there is no edge to wrap at.
    return Console(width=None if sys.stdout.isatty() else 10_000)


def say(text: str = "") -> None:
    """Print a line, with its control characters escaped."""
    print(printable(text))


def heading(text: str) -> None:
    from rich.text import Text

    console().print(Text("\n" + printable(text), "bold"))


def table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()
) -> None:
    """Print a table. `right` holds the indices of the columns that are aligned right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        numeric = index in right
        grid.add_column(
            title, justify="right" if numeric else "left", overflow="fold", no_wrap=numeric
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    console().print(grid)


def command(*words: str | Path) -> str:
    """Return a shell command that starts heldout the same way as this process was started."""
    return heldout_command(*map(str, words))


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
    title = f"Validation on {_validation_name(run)}"
    best = min(rows, key=lambda row: row["val_loss"])
    kept_parent = record.continuation and record.continuation.kept_parent
    if kept_parent or (rows[-1]["step"] and not best["step"]):
        title += ": the model that it started from, which training did not improve"
    elif rows[-1]["step"]:
        epoch = round(best["epoch"], 2)
        title += f": the net's best checkpoint, from epoch {epoch:g} (step {best['step']})"
    lines = _main_rows(summary)
    if summary["protocol"].get("mixing") == "cross-fitted":
        lines["mixing weights"] = "cross-fitted (for each half of this text, fitted on the other)"
    _print_metrics(title, summary, lines)
    return summary


def _validation_name(run: Run) -> str:
    """Return the name of the run's validation file if it has one, or else that of its corpus."""
    path = run.config().get("data", {}).get("validation")
    return Path(path).name if path else run.record.data


def metrics(title: str, summary: Mapping[str, Any]) -> None:
    """Print all metrics of `Scores.summary` under a heading, with their protocol."""
    loss, bits = number(summary["loss"], 4), number(summary["bits_per_token"], 4)
    rows = _main_rows(summary) | {"loss": f"{loss} nats per token ({bits} bits)"}
    text = rows.pop("text")
    if per_word := number(summary["word_perplexity"]):
        rows["word perplexity"] = f"{per_word} (the perplexity per word instead of per token)"
    rows |= {"text": text, "protocol": _protocol_text(summary["protocol"])}
    _print_metrics(title, summary, rows)


def metrics_of_runs(title: str, summaries: Mapping[Run, Mapping[str, Any]]) -> None:
    """Print the main metrics of each run of a study or a sweep."""
    heading(title)
    rows = [
        [str(run.folder), number(summary["loss"], 4), number(summary["perplexity"])]
        for run, summary in summaries.items()
    ]
    table(["run", "loss", "perplexity"], rows, right=(1, 2))


def _main_rows(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the lines that end a training run. `eval` adds those for a closer look."""
    if interval := summary["perplexity_ci95"]:
        remark = f"95% interval {number(interval[0])} to {number(interval[1])}"
    elif zeros := summary["zero_probability_tokens"]:
        remark = f"{zeros:,} tokens have probability zero"
    else:
        remark = "too little text for an interval"
    unknown = ""
    if summary["unknown_tokens"]:
        unknown = "{unknown_tokens:,} tokens ({unknown_rate:.2%}) were <unk>".format(**summary)
        if summary["perplexity_known"] is not None:
            unknown += f"; without them the perplexity is {number(summary['perplexity_known'])}"
    return {
        "loss": f"{number(summary['loss'], 4)} nats per token (the natural log of the perplexity)",
        "perplexity": f"{number(summary['perplexity'])} ({remark})",
        "bits per byte": number(summary["bits_per_byte"], 4),
        "unknown": unknown,
        "text": "{tokens:,} tokens, {words:,} words, {bytes:,} bytes".format(**summary),
    }


def _protocol_text(protocol: Mapping[str, Any]) -> str:
    window = (
        f", window {protocol['window']}, stride {protocol['stride']}" if protocol["window"] else ""
    )
    recipe = ", Hugging Face recipe" if protocol["name"] == "hf" else ""
    details = protocol_details_text(protocol)
    return f"{protocol['tokenizer']} tokens{window}, {protocol['precision']}{recipe}{details}"


def _print_metrics(title: str, summary: Mapping[str, Any], rows: Mapping[str, str]) -> None:
    heading(title)
    for label, value in rows.items():
        if value:
            say(f"  {label:<16} {value}")
    if "sources" in summary:
        heading("By source")
        table(*source_results(summary))
