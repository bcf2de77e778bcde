"""Lays out comparisons as tables, and writes them as Markdown, CSV and LaTeX."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from heldout.analysis.comparison.costs import non_embedding_parameters
from heldout.analysis.comparison.ranking import Comparison
from heldout.analysis.formatting import (
    escape_formula,
    number,
    override_value,
    scored_text_name,
    settings_text,
)
from heldout.runs.cost import COST_KEYS
from heldout.support.terminal import printable

Result = Mapping[str, Any]  # a comparison, a row or a difference, as `compare --json` prints it

_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as options of the \\ before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numeric: Sequence[int]  # the indices of the columns that hold numbers


def caption(comparison: Comparison) -> str:
    return f"Scored on {scored_text_name(comparison.result)}."


def all_tables(result: Result) -> list[Table]:
    return [each for each in (loss_table(result), source_table(result), cost_table(result)) if each]


def loss_table(result: Result) -> Table:
    rows = [
        [
            row["name"] + _remark(row),
            settings_text(row["settings"]),
            _value_text(row),
            number(row["perplexity"]),
            _difference_text(difference),
            _verdict(result, difference),
        ]
        for row, difference in _rows_with_differences(result)
    ]
    header = ["run", "settings", result["unit"], "perplexity", "difference [95%]", "verdict"]
    return Table(header, rows, (2, 3, 4))


def source_table(result: Result) -> Table | None:
    """Return each row's loss and difference on each source, if the text has several."""
    rows = []
    for source in result["runs"][0]["sources"]:
        for row, difference in _rows_with_differences(result):
            own = difference["sources"][source] if difference else {}
            verdict = own.get("verdict", "baseline" if result["baseline"] else "")
            value = _value_text(row["sources"][source])
            rows.append([source, row["name"], value, _difference_text(own), verdict])
    header = ["source", "run", result["unit"], "difference [95%]", "verdict"]
    return Table(header, rows, (2, 3)) if rows else None


def cost_table(result: Result) -> Table | None:
    """Return what each row cost to train, without the columns that no row knows."""
    runs = result["runs"]
    columns = {
        "parameters": [_count(row["parameters"]) for row in runs],
        "non-embedding": [_count(non_embedding_parameters(row)) for row in runs],
        "tokens": [_count(row["train_tokens"]) for row in runs],
        "FLOPs": [f"{row['train_flops']:.2e}" if row["train_flops"] else "" for row in runs],
        "seconds": [number(row["train_seconds"], 1) for row in runs],
    }
    known = {title: cells for title, cells in columns.items() if any(cells)}
    rows = [[row["name"], *cells] for row, *cells in zip(runs, *known.values(), strict=True)]
    return Table(["run", *known], rows, range(1, len(known) + 1)) if known else None


def markdown(comparisons: Sequence[Comparison]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(text))

    paragraphs = []
    for comparison in comparisons:
        if comparison.by:
            paragraphs.append(f"### {escaped(settings_text(comparison.by))}")
        for header, rows, numeric in all_tables(comparison.result):
            rule = ["---:" if index in numeric else "---" for index in range(len(header))]
            body = [[c if i in numeric else escaped(c) for i, c in enumerate(row)] for row in rows]
            paragraphs.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *body]))
        for note in [caption(comparison), *comparison.result["notes"]]:
            # A note holds the user's names, and at the odd indices its commands as code spans.
            parts = enumerate(re.split(r"(`[^`\n]+`)", note))
            paragraphs.append("".join((printable if i % 2 else escaped)(p) for i, p in parts))
    return "\n\n".join(paragraphs) + "\n"


def latex(comparisons: Sequence[Comparison]) -> str:
    """Return booktabs tables, with the captions and the notes as comments."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(char, char) for char in _one_line(text))

    def as_math(cell: str) -> str:
        text = re.sub(r"e\+?(\d+)", lambda m: rf" \times 10^{{{int(m[1])}}}", cell)
        text = re.sub(r"(?<=\d),(?=\d)", "{,}", text).replace(" [", r"\ [").replace("±", r"\pm")
        text = re.sub(r"[kMB]$", r"\\mathrm{\g<0>}", text).replace("infinite", r"\infty")
        return f"${text}$" if text else ""

    blocks = []
    for comparison in comparisons:
        comments = [settings_text(comparison.by), caption(comparison), *comparison.result["notes"]]
        blocks.append("\n".join(f"% {_one_line(each)}" for each in comments if each))
        for header, rows, numeric in all_tables(_without_code_hashes(comparison.result)):
            alignment = "".join("r" if i in numeric else "l" for i in range(len(header)))
            lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
            if comparison.by:
                title = escaped(settings_text(comparison.by))
                lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{{title}}} \\")
            lines += [" & ".join(map(escaped, header)) + r" \\", r"\midrule"]
            for row in rows:
                cells = (as_math(c) if i in numeric else escaped(c) for i, c in enumerate(row))
                lines.append(" & ".join(cells) + r" \\")
            blocks.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}"]))
    return "\n\n".join(blocks) + "\n"


def _without_code_hashes(result: Result) -> Result:
    """Return a comparison for a paper, whose readers cannot look a hash up."""

    def shown(settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if key.partition(".")[0] != "code"}

    runs = [{**row, "settings": shown(row["settings"])} for row in result["runs"]]
    return {**result, "runs": runs}


def csv_text(comparisons: Sequence[Comparison]) -> str:
    """Return one table for all comparisons, in which each setting that differs has a column."""
    keys = [key for each in comparisons for key in each.by]
    keys += [key for each in comparisons for row in each.result["runs"] for key in row["settings"]]
    records = []
    for comparison in comparisons:
        result = comparison.result
        rows = zip(comparison.groups, _rows_with_differences(result), strict=True)
        for group, (row, difference) in rows:
            settings = {key: group[0].setting(key) for key in keys}
            settings |= comparison.by | row["settings"]
            record = _csv_record(result, row, difference)
            records.append(record | {k: v for k, v in settings.items() if k not in record})
    # Scripts may count on the positions of the first columns, and on the split being the last.
    header = [*dict.fromkeys(key for each in records for key in each if key != "split"), "split"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_csv_cell, header))
    writer.writerows([_csv_cell(each.get(key)) for key in header] for each in records)
    return text.getvalue()


def _csv_record(result: Result, row: Result, difference: Result) -> dict[str, Any]:
    def difference_cells(own: Result) -> dict[str, Any]:
        low, high = own.get("ci95") or (None, None)
        cells = {"difference": own.get("difference"), "ci95_low": low, "ci95_high": high}
        return cells | {"significant": own.get("significant"), "verdict": _verdict(result, own)}

    record = {
        "name": row["name"],
        "runs": len(row["members"]),
        "settings": settings_text(row["settings"]),
        "unit": result["unit"],
        **{key: row[key] for key in ("value", "spread", "loss", "perplexity", "bits_per_byte")},
        **difference_cells(difference),
        **{key: row[key] for key in COST_KEYS},
        "running": bool(row["running"]),
        "split": result["split"],
    }
    for source, cells in row["sources"].items():
        cells = cells | (difference_cells(difference["sources"][source]) if difference else {})
        record |= {f"sources.{source}.{key}": value for key, value in cells.items()}
    return record


def _csv_cell(value: Any) -> Any:
    value = override_value(value) if isinstance(value, list) else value
    return escape_formula(printable(value)) if isinstance(value, str) else value


def _rows_with_differences(result: Result) -> list[tuple[Result, Result]]:
    """Pair each row with its difference, which is empty for the baseline or else the best."""
    names, differences = [row["name"] for row in result["runs"]], [*result["differences"]]
    differences.insert(names.index(result["baseline"]) if result["baseline"] else 0, {})
    return list(zip(result["runs"], differences, strict=True))


def _verdict(result: Result, difference: Result) -> str:
    return str(difference.get("verdict", "baseline" if result["baseline"] else "lowest loss"))


def _remark(row: Result) -> str:
    remarks = [f"{len(row['members'])} seeds"] if len(row["members"]) > 1 else []
    if progress := row["running"]:
        total = f" of {progress['steps']}" if progress["steps"] else ""
        remarks.append(f"running, step {progress['step']}{total}")
    return f" ({', '.join(remarks)})" if remarks else ""


def _value_text(row: Result) -> str:
    return number(row["value"], 4) + ("" if row["spread"] is None else f" ± {row['spread']:.4f}")


def _difference_text(difference: Result) -> str:
    if not (difference and math.isfinite(difference["difference"])):
        return ""
    interval = " [{:+.4f}, {:+.4f}]".format(*difference["ci95"]) if difference["ci95"] else ""
    return f"{difference['difference']:+.4f}{interval}"


def _count(value: int | None) -> str:
    """Format a count with three digits, as in 85.2k or 1.23M."""
    if value is None:
        return ""
    rounded = float(f"{value:.3g}")
    for size, suffix in [(1e9, "B"), (1e6, "M"), (1e3, "k")]:
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return str(value)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")
