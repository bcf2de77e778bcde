"""Formats results and comparisons as text, alike for the terminal and the report."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

MEMBER_HEADER = ["member", "loss alone", "mean weight", "rise in loss without it"]
# A plain number is no formula, and an id such as -7 should come through as it is.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)(\s*[-=+@＝＋－＠]|[\t\r])")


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


def member_rows(members: Sequence[Mapping[str, Any]], loss: float) -> list[list[str]]:
    """Return the table under MEMBER_HEADER, for a mixture whose own loss is `loss`."""
    rows = []
    for each in members:
        rise = "" if each["loss_without"] is None else f"{each['loss_without'] - loss:+.4f}"
        rows.append([each["name"], number(each["loss"], 4), f"{each['weight']:.0%}", rise])
    return rows


def source_table(summary: Mapping[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a summary's sources, without the columns that do not apply."""
    rows = [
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
        }
        for name, each in summary["sources"].items()
    ]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return header, [[row[title] for title in header] for row in rows]


def scored_text_name(comparison: Mapping[str, Any]) -> str:
    """Name the text that a comparison is on, as in "the test split of ptb"."""
    split, data = comparison["split"], comparison["data"]
    return f"the text {data}" if split == "text" else f"the {split} split of {data}"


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
