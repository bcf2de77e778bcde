"""Formats results and comparisons as text, alike for the terminal and the report."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from heldout.support.terminal import printable

if TYPE_CHECKING:
    from heldout.runs.record import Contribution

MAX_LISTED = 5
# A plain number is no formula, and an id such as -7 should come through as it is.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[-=+@＝＋－＠]|[\t\r])")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numeric: Sequence[int]  # the indices of the columns that hold numbers

    @staticmethod
    def of_numbers(records: Iterable[Mapping[str, str]]) -> "Table":
        """Return a table of a name and numbers in each row, without the columns that are empty."""
        rows = list(records)
        header = [title for title in rows[0] if any(row[title] for row in rows)]
        cells = [[row[title] for title in header] for row in rows]
        return Table(header, cells, range(1, len(header)))


def number(value: float | None, decimals: int | None = None) -> str:
    """Format a metric. Without `decimals` it gets three, or two from 100 on."""
    if value is None:
        return ""
    if not math.isfinite(value):
        return "infinite"
    if decimals is None:
        decimals = 3 if value < 100 else 2
    return f"{value:,.{decimals}f}" if abs(value) < 1e9 else f"{value:.3e}"


def protocol_details_text(protocol: Mapping[str, Any]) -> str:
    """Describe what a protocol holds beside its tokenizer, window and precision."""
    token = protocol.get("start_token_text") or ""
    token = token if token.isprintable() and token == token.strip() else repr(token)
    # Saved scores are matched by their `adapt` value, so only its printed form uses these terms.
    methods = (protocol.get("adapt") or "").replace("counts", "an n-gram cache")
    parts = {
        "mixing": f"weights {protocol.get('mixing')}",
        "adapt": f"adapting by {methods.replace('like states', 'a neural cache')}",
        "per": f"each {protocol.get('per')} alone",
        "start_token": f"start token {token}".rstrip() + f": {protocol.get('start_token')}",
        "special_tokens": "special tokens",
        "end_token": "end token after each document",
        "no_end_token": "no end token",
    }
    return "".join(f", {text}" for key, text in parts.items() if protocol.get(key))


def repeats_text(summary: Mapping[str, Any]) -> str:
    """Say how much of a scored text the model was trained on, or return "" if none."""
    if count := summary.get("repeated_tokens"):
        whole = summary["with_repeats"]
        return (
            f"{count:,} tokens ({count / whole['tokens']:.1%}) repeat training text and are left "
            f"out; with them the perplexity is {number(whole['perplexity'])}"
        )
    if count := summary.get("seen_tokens"):
        new = number(summary["without_repeats"]["perplexity"])
        rest = f"without them the perplexity is {new}" if new else "too little of the text is new"
        return f"{count:,} tokens ({count / summary['tokens']:.1%}) repeat training text; {rest}"
    return ""


def member_table(members: Sequence["Contribution"], loss: float) -> Table:
    """Return what each member adds to a mixture whose own loss is `loss`."""
    rows = []
    for each in members:
        rise = "" if each.loss_without is None else f"{each.loss_without - loss:+.4f}"
        rows.append([each.name, number(each.loss, 4), f"{each.weight:.0%}", rise])
    header = ["member", "loss alone", "mean weight", "rise in loss without it"]
    return Table(header, rows, (1, 2, 3))


def source_results(summary: Mapping[str, Any]) -> Table:
    """Return the metrics on each source of a result."""
    return Table.of_numbers(
        {
            "source": name,
            "tokens": f"{each['tokens']:,}",
            "share": f"{each['tokens'] / summary['tokens']:.1%}",
            "loss": number(each["loss"], 4),
            "perplexity": number(each["perplexity"]),
            "95% interval": " to ".join(map(number, each["perplexity_ci95"] or ()))
            or ("none" if each["zero_probability_tokens"] else "too little text"),
            "bits per byte": number(each["bits_per_byte"], 4),
            "unknown": f"{each['unknown_rate']:.2%}" if summary["unknown_tokens"] else "",
            "repeats left out": f"{each['repeated_tokens']:,}"
            if summary.get("repeated_tokens")
            else "",
        }
        for name, each in summary["sources"].items()
    )


def listed(names: Iterable[str], separator: str = ", ") -> str:
    """Join the first few distinct names, and count the rest."""
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - MAX_LISTED
    return separator.join(distinct[:MAX_LISTED]) + (f" and {more} more" if more > 0 else "")


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def settings_text(settings: Mapping[str, Any]) -> str:
    """Return settings as they would be typed on the command line."""
    return " ".join(f"{key}={override_value(value)}" for key, value in settings.items())


def override_value(value: Any) -> str:
    """Return a value in the syntax of Hydra's overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(override_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def escape_formula(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def to_csv(records: Sequence[Mapping[str, Any]], last: str | None = None) -> str:
    """Return a CSV file with a column for each key, in the order of appearance except `last`."""

    def cell(value: Any) -> Any:
        value = override_value(value) if isinstance(value, list) else value
        return escape_formula(printable(value)) if isinstance(value, str) else value

    keys = dict.fromkeys(key for each in records for key in each)
    header, text = sorted(keys, key=lambda key: key == last), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows([cell(each.get(key)) for key in header] for each in records)
    return text.getvalue()
