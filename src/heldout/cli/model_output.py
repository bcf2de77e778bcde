"""Prints what a model gives: the rows of `score`, the chart of `next`, and generated text."""

import codecs
import csv
import json
import math
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from heldout.analysis.formatting import escape_formula, number
from heldout.analysis.prompts import as_typed
from heldout.analysis.rows import RowScorer, kept_column_name
from heldout.cli import printing
from heldout.data.reading.segments import Inputs
from heldout.models.sampling import Sampler
from heldout.scoring.items import METRICS, Row, ScoredItem
from heldout.scoring.token_text import REPLACEMENT_CHARACTER
from heldout.support.errors import HeldoutError, log, require
from heldout.support.files import to_json, to_json_lines
from heldout.support.terminal import printable

_ROWS_AT_ONCE = 256
# The surprisal in bits at which each terminal colour begins: yellow, orange and red.
_COLOURS = [(2, 229), (4, 215), (8, 203)]
_BAR_CELLS, _EIGHTHS = 30, " ▏▎▍▌▋▊▉"
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


def print_rows(scorer: RowScorer, inputs: Inputs, as_json: bool, as_csv: bool) -> None:
    """Stream rows as JSON lines or CSV, or on a terminal show tokens coloured by surprisal."""
    per, on_terminal = scorer.options.per, sys.stdout.isatty()
    wants_rows = as_json or as_csv or scorer.options.keep
    coloured = per == "token" and on_terminal and not wants_rows
    if coloured:
        legend = (_colour(f" {bits}+ ", bits * math.log(2)) for bits, _ in _COLOURS)
        print("bits of surprisal:", *legend, file=sys.stderr)
    write = _CsvWriter(_csv_header(inputs, per)).write if as_csv else _write_json
    for scored in scorer.score_inputs(inputs, show_progress=not on_terminal):
        if coloured:
            sys.stdout.write("".join(_coloured_text(item) + "\n" for _, item in scored if item))
        else:
            write(scorer.rows(scored))
        sys.stdout.flush()


def _write_json(rows: Iterator[Row]) -> None:
    while lines := to_json_lines(islice(rows, _ROWS_AT_ONCE)):
        sys.stdout.write(lines)


class _CsvWriter:
    """Writes CSV that a spreadsheet can open without running any cell as a formula.

    The header goes to standard output at once, and rows follow as they come.
    """

    def __init__(self, header: Sequence[str]) -> None:
        self._header, self._on_terminal = header, sys.stdout.isatty()
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        with suppress(OSError):  # without a byte-order mark Excel takes a file for Latin-1
            status = os.fstat(sys.stdout.fileno())
            if stat.S_ISREG(status.st_mode) and not status.st_size:
                sys.stdout.write(codecs.BOM_UTF8.decode())
        csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(
            map(self._cell, header)
        )
        # Quoted, or a spreadsheet that splits at semicolons would find a formula inside a text.
        self._writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)

    def write(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._writer.writerow([self._cell(row.get(key)) for key in self._header])

    def _cell(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return None if isinstance(value, float) and not math.isfinite(value) else value
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return escape_formula(printable(str(value)) if self._on_terminal else str(value))


def _csv_header(inputs: Inputs, per: str) -> list[str]:
    kept = dict.fromkeys(inputs.segmentation.keep)
    if inputs.segmentation.keeps_all:  # any record of JSON may bring a new key
        kept = {}
        for source in inputs.sources:
            for path in filter(source.is_table, source.files):
                require(
                    path.is_file(),
                    "With --csv, --keep all cannot find a pipe's columns in advance. Name them, "
                    "as in --keep id,url.",
                )
                with suppress(HeldoutError):  # a bad record is reported when its turn comes
                    for _, row in source.table(path).preview():
                        kept |= dict.fromkeys(row)
    location = ["file", *["document"] * (per == "document" or inputs.has_tables)]
    location += ["part"] * bool(inputs.segmentation.separator and inputs.has_tables)
    location += ["line"] * (per != "document")
    results = [*["word"] * (per == "word"), *METRICS, "text"]
    return [*location, *(kept_column_name(key) for key in kept), *results]


def _coloured_text(item: ScoredItem) -> str:
    parts, nats = [], 0.0
    for row in item.token_rows():
        nats += row["nats"]  # a character made of several tokens shows their sum
        if row["text"]:
            piece = _colour(printable(row["text"]).replace("\n", "↵"), nats)
            parts.append(f"\x1b[4m{piece}\x1b[0m" if row["unknown_tokens"] else piece)
            nats = 0.0
    return "".join(parts)


def _colour(piece: str, nats: float) -> str:
    reached = [colour for bits, colour in _COLOURS if nats >= bits * math.log(2)]
    return f"\x1b[30;48;5;{reached[-1]}m{piece}\x1b[0m" if reached else piece


def print_next_tokens(prompt: str, result: Mapping[str, Any]) -> None:
    """Print the likeliest next tokens as a bar chart."""
    from rich.table import Table
    from rich.text import Text

    console, tokens = printing.console(), result["tokens"]
    shown = printable(as_typed(prompt)[-200:]).replace("\n", "↵")
    console.print(Text.assemble("\n  ", (shown, "bold"), ("____", "cyan"), "\n"))
    grid = Table(box=None, header_style="dim")
    for title in ("", "next", "probability", "bits", ""):
        grid.add_column(title, justify="left" if title == "next" else "right", no_wrap=True)
    grid.columns[-1].justify = "left"
    for rank, token in enumerate(tokens, 1):
        probability = token["probability"]
        numbers = _percent(probability), f"{0.0 - math.log2(probability):.2f}"
        bar = Text(_bar(probability / tokens[0]["probability"]), "cyan")
        grid.add_row(Text(str(rank), "dim"), Text(*_token_cell(token["text"])), *numbers, bar)
    if (rest := 1 - sum(token["probability"] for token in tokens)) > 1e-5:
        grid.add_row("", "all others", _percent(rest), style="dim")
    console.print(grid)
    bits = result["entropy_bits"]
    choices = f"{number(2**bits, 1)} equally likely tokens"
    printing.say(f"\n  Entropy: {bits:.2f} bits, as unsure as among {choices}.")


def _token_cell(text: str) -> tuple[str, str]:
    """Return how to show a token, and in which style."""
    if REPLACEMENT_CHARACTER in text:
        return "(part of a character)", "dim"
    if not text:  # under token healing, a token that ends where the prompt does
        return "(adds no text)", "dim"
    return printable(text).translate(_VISIBLE), "bold"


def _percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{100 * fraction:.2g}%"


def _bar(fraction: float) -> str:
    cells, eighths = divmod(max(1, round(fraction * _BAR_CELLS * 8)), 8)
    return "█" * cells + _EIGHTHS[eighths].strip()


def print_samples(prompt: str, samples: Iterable[Iterator[str]], as_json: bool) -> None:
    for count, pieces in enumerate(samples, 1):
        if as_json:
            print(to_json({"sample": count, "text": "".join(pieces)}), flush=True)
            continue
        if count > 1:
            print("---")
        _print_continuation(as_typed(prompt), pieces)


def chat(sampler: Sampler) -> None:
    """Continue each line of standard input, with the conversation so far as its context."""
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if hasattr(sys.stdin, "reconfigure"):  # so that `as_typed` explains a stray byte
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        log.info("The model continues your text; it was not taught to answer. Ctrl-D ends.")
    while True:
        try:
            line = as_typed(input("> " if is_interactive else ""))
        except EOFError:
            return
        _print_continuation(line, sampler.generate(line))
        sampler.append("\n")


def _print_continuation(prompt: str, pieces: Iterable[str]) -> None:
    print(printable(prompt), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print(flush=True)
