"""Writes comparisons as JSON, and as tables for a terminal, Markdown and CSV."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from heldout.analysis.comparison.compare import Comparison, Difference, Row
from heldout.analysis.comparison.grouping import without_hashes
from heldout.analysis.comparison.notes import all_notes, non_embedding_parameters
from heldout.analysis.comparison.paper import Entry, paper_table
from heldout.analysis.formatting import Table, number, one_line, settings_text, to_csv
from heldout.scoring.statistics import SeedLosses
from heldout.support.terminal import printable


def as_json(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Return what `heldout compare --json` prints."""
    if not any(each.by for each in comparisons):
        return _comparison_json(comparisons[0])
    return {"groups": [{"by": each.by} | _comparison_json(each) for each in comparisons]}


def _comparison_json(comparison: Comparison) -> dict[str, Any]:
    reference, scores = comparison.reference.name, comparison.reference.first.scores
    return {
        "unit": comparison.unit,
        "split": comparison.split,
        "data": comparison.data,
        "left_out": 1 - scores.counted_bytes / len(scores.text),
        "baseline": reference if comparison.has_baseline else None,
        "runs": [_row_json(row) for row in comparison.rows],
        "differences": [
            {"a": row.name, "b": reference} | difference_json(difference)
            for row, difference in comparison.differences
        ],
        "unscored": [
            {"name": job.name, "settings": settings, "status": job.outcome}
            for job, settings in comparison.unscored
        ],
        "notes": all_notes(comparison),
    }


def _row_json(row: Row) -> dict[str, Any]:
    first = row.first
    return {
        "name": row.name,
        "members": [each.name for each in row.runs],
        "seeds": [each.seed for each in row.runs if each.seed is not None],
        "settings": row.settings,
        **_metrics(row),
        **dict(row.cost),
        "train_seconds_range": None if row.cost.train_seconds is None else [*row.seconds_range],
        "arm": first.arm,
        "running": first.progress and first.progress._asdict(),
        "sources": {name: _value_and_spread(each) for name, each in row.source_losses.items()},
    }


def _metrics(row: Row) -> dict[str, Any]:
    usual = {"loss": row.loss, "perplexity": row.perplexity, "bits_per_byte": row.bits_per_byte}
    return _value_and_spread(row.losses) | usual


def _value_and_spread(losses: SeedLosses) -> dict[str, Any]:
    return {"value": losses.mean, "spread": losses.spread}


def difference_json(whole: Difference) -> dict[str, Any]:
    def fields(difference: Difference) -> dict[str, Any]:
        needs_more_text = difference.seeds_needed == math.inf
        return {
            "difference": difference.value,
            "ci95": difference.interval and list(difference.interval),
            "significant": difference.is_significant,
            "counts_seeds": difference.counts_seeds,
            "verdict": difference.verdict,
            "obstacle": difference.obstacle,
            "paired_seeds": difference.paired_seeds,
            "seeds_needed": None if needs_more_text else difference.seeds_needed,
            "needs_more_text": needs_more_text,
        }

    return fields(whole) | {"sources": {name: fields(each) for name, each in whole.sources.items()}}


def caption(comparison: Comparison) -> str:
    return f"Scored on {comparison.text_name}."


def all_tables(comparison: Comparison) -> list[Table]:
    tables = loss_table(comparison), source_table(comparison), cost_table(comparison)
    return [each for each in tables if each]


def loss_table(comparison: Comparison) -> Table:
    def described(name: str, settings: dict[str, Any]) -> str:
        text = settings_text(settings)
        lines = textwrap.wrap(text, 28, break_long_words=False, break_on_hyphens=False)
        return "\n  ".join([name, *lines])

    def own_settings(row: Row) -> dict[str, Any]:  # an arm's name stands for them
        return {} if row.first.arm else comparison.telling_settings(row, with_hashes=True)

    rows = [
        [
            described(row.name + _remark(row), own_settings(row)),
            _loss_text(row.losses),
            number(row.perplexity),
            _difference_text(row.difference),
            _verdict(comparison, row.difference),
        ]
        for row in comparison.rows
    ]
    for job, own in comparison.unscored:
        rows.append([described(job.name, without_hashes(own)), "", "", "", job.outcome])
    header = ["run", comparison.unit, "perplexity", "difference [95%]", "verdict"]
    return Table(header, rows, (1, 2, 3))


def source_table(comparison: Comparison) -> Table | None:
    """Return each row's loss and difference on each source, if the text has several."""
    rows = []
    for source in comparison.reference.source_losses:
        for row in comparison.rows:
            own = row.difference.sources[source] if row.difference else None
            # The row that is best on the whole text need not be so on this source.
            verdict = _verdict(comparison, own) if own or comparison.has_baseline else ""
            loss = _loss_text(row.source_losses[source])
            rows.append([source, row.name, loss, _difference_text(own), verdict])
    header = ["source", "run", comparison.unit, "difference [95%]", "verdict"]
    return Table(header, rows, (2, 3)) if rows else None


def cost_table(comparison: Comparison) -> Table | None:
    """Return what each row cost to train, if any row knows that."""
    table = Table.of_numbers(
        {
            "run": row.name,
            "parameters": _count(row.cost.parameters),
            "non-embedding": _count(non_embedding_parameters(row.cost)),
            "tokens": _count(row.cost.train_tokens),
            "FLOPs": f"{row.cost.train_flops:.2e}" if row.cost.train_flops else "",
            "seconds": number(row.cost.train_seconds, 1),
        }
        for row in comparison.rows
    )
    return table if table.numeric else None


def markdown(comparisons: Sequence[Comparison]) -> str:
    """Return the table of arms by conditions, and then each comparison's other tables and notes."""

    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", one_line(text))

    def entry(each: Entry) -> str:
        text = f"**{each.text}**" if each.is_bold else each.text
        return text + (each.margin and f" ± {each.margin}") + each.mark

    def cell(entries: Sequence[Entry]) -> str:
        return " ".join(f"({entry(e)})" if i else entry(e) for i, e in enumerate(entries))

    def written(header: list[str], rows: list[list[str]], numeric: Sequence[int]) -> str:
        rule = ["---:" if index in numeric else "---" for index in range(len(header))]
        body = [[c if i in numeric else escaped(c) for i, c in enumerate(row)] for row in rows]
        return "\n".join(f"| {' | '.join(row)} |" for row in [[*map(escaped, header)], rule, *body])

    title, columns, arms, legend = paper_table(comparisons)
    rows = [[name, *map(cell, cells)] for name, cells in arms.items()]
    paragraphs = [written([title, *columns], rows, range(1, len(columns) + 1)), escaped(legend)]
    for comparison in comparisons:
        paragraphs.append(f"### {escaped(comparison.condition) or 'Details'}")
        paragraphs += [written(*each) for each in all_tables(comparison)]
        for note in [caption(comparison), *all_notes(comparison)]:
            # A note holds the user's names, and at the odd indices its commands as code spans.
            parts = enumerate(re.split(r"(`[^`\n]+`)", note))
            paragraphs.append("".join((printable if i % 2 else escaped)(p) for i, p in parts))
    return "\n\n".join(paragraphs) + "\n"


def csv_text(comparisons: Sequence[Comparison]) -> str:
    """Return one table for all comparisons, in which each setting that differs has a column."""
    keys = [key for each in comparisons for key in each.by]
    keys += [key for each in comparisons for row in each.rows for key in row.settings]
    records = []
    for comparison in comparisons:
        for row in comparison.rows:
            settings = {key: row.first.setting(key) for key in keys} | comparison.by | row.settings
            record = _csv_record(comparison, row)
            records.append(record | {k: v for k, v in settings.items() if k not in record})
        for job, settings in comparison.unscored:
            record = {
                "name": job.label,
                "settings": settings_text(settings),
                "verdict": job.outcome,
            }
            records.append(record | comparison.by | {"split": comparison.split})
    # Scripts may count on the positions of the first columns, and on the split being the last.
    return to_csv(records, last="split")


def _csv_record(comparison: Comparison, row: Row) -> dict[str, Any]:
    def difference_cells(own: Difference | None) -> dict[str, Any]:
        low, high = (own and own.interval) or (None, None)
        return {
            "difference": own and own.value,
            "ci95_low": low,
            "ci95_high": high,
            "significant": own and own.is_significant,
            "verdict": _verdict(comparison, own),
        }

    record = {
        "name": row.name,
        "runs": len(row.runs),
        "settings": settings_text(row.settings),
        "unit": comparison.unit,
        **_metrics(row),
        **difference_cells(row.difference),
        **dict(row.cost),
        "running": bool(row.first.progress),
        "split": comparison.split,
    }
    for source, losses in row.source_losses.items():
        cells = _value_and_spread(losses)
        cells |= difference_cells(row.difference.sources[source]) if row.difference else {}
        record |= {f"sources.{source}.{key}": value for key, value in cells.items()}
    return record


def _verdict(comparison: Comparison, difference: Difference | None) -> str:
    if difference:
        return difference.verdict
    return "baseline" if comparison.has_baseline else "lowest loss"


def _remark(row: Row) -> str:
    remarks = [f"{len(row.runs)} seeds"] if len(row.runs) > 1 else []
    remarks += [f"running, {row.first.progress}"] if row.first.progress else []
    return f" ({', '.join(remarks)})" if remarks else ""


def _loss_text(losses: SeedLosses) -> str:
    return number(losses.mean, 4) + ("" if losses.spread is None else f" ± {losses.spread:.4f}")


def _difference_text(difference: Difference | None) -> str:
    if not (difference and math.isfinite(difference.value)):
        return ""
    interval = " [{:+.4f}, {:+.4f}]".format(*difference.interval) if difference.interval else ""
    return f"{difference.value:+.4f}{interval}"


def _count(value: int | None) -> str:
    """Format a count with three digits, as in 85.2k or 1.23M."""
    if value is None:
        return ""
    rounded = float(f"{value:.3g}")
    for size, suffix in [(1e9, "B"), (1e6, "M"), (1e3, "k")]:
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return str(value)
