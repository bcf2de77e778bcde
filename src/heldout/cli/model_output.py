"""Prints what a model gives: the rows of `score`, the chart of `next`, and generated text."""

import csv
import json
import math
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from heldout.analysis.formatting import escape_formula, number
from heldout.analysis.prompts import answer, as_typed
from heldout.analysis.rows import RowScorer
from heldout.cli import printing
from heldout.data.reading.chats import Chat
from heldout.data.reading.segments import METRICS, Inputs, kept_column_name
from heldout.models.sampling import Sampler
from heldout.scoring.items import Row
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
    wants_rows = as_json or as_csv or scorer.options.keep or scorer.options.group
    if per == "token" and on_terminal and not wants_rows:
        legend = (_colour(f" {bits}+ ", bits * math.log(2)) for bits, _ in _COLOURS)
        print("bits of surprisal:", *legend, file=sys.stderr)
        for group, items in scorer.score_inputs(inputs, show_progress=False):
            texts = (items.token_rows(at, {}) for at, each in enumerate(group) if each.text)
            print(end="".join(_coloured_text(each) + "\n" for each in texts), flush=True)
        return
    if header := _csv_header(inputs) if as_csv else None:
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        with suppress(OSError):  # without a byte-order mark Excel takes a file for Latin-1
            status = os.fstat(sys.stdout.fileno())
            if stat.S_ISREG(status.st_mode) and not status.st_size:
                sys.stdout.write("\N{BYTE ORDER MARK}")
        _write_csv([header], on_terminal)
    for rows in map(iter, scorer.row_batches(inputs, show_progress=not on_terminal)):
        if header:
            _write_csv((map(row.get, header) for row in rows), on_terminal)
        else:
            while lines := to_json_lines(islice(rows, _ROWS_AT_ONCE)):
                sys.stdout.write(lines)
        sys.stdout.flush()


def _write_csv(rows: Iterable[Iterable[Any]], on_terminal: bool) -> None:
    """Write rows that a spreadsheet can open without running any cell as a formula."""

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return None if isinstance(value, float) and not math.isfinite(value) else value
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False, default=str)
        return escape_formula(printable(str(value)) if on_terminal else str(value))

    # Quoted, or a spreadsheet that splits at semicolons would find a formula inside a text.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(cell, row) for row in rows)


def _csv_header(inputs: Inputs) -> list[str]:
    per, kept = inputs.options.per, dict.fromkeys(inputs.options.keep)
    if inputs.options.keeps_all:  # any record of JSON may bring a new key
        kept = {}
        for source in inputs.sources:
            for path in filter(source.is_table, source.files):
                require(path.is_file(), "For a pipe and --csv, name the columns, as in --keep id.")
                with suppress(HeldoutError):  # a bad record is reported when its turn comes
                    for _, row in source.table(path, inputs.options).preview():
                        kept |= dict.fromkeys(row)
    location = ["file", *["document"] * (per == "document" or inputs.has_tables)]
    location += ["part"] * bool(inputs.options.separator and inputs.has_tables)
    location += ["line"] * (per != "document" and not inputs.options.group)
    results = [*["word"] * (per == "word"), *METRICS, "text"]
    return [*location, *(kept_column_name(key) for key in kept), *results]


def _coloured_text(token_rows: Iterable[Row]) -> str:
    parts, nats = [], 0.0
    for row in token_rows:
        nats += row["nats"]  # a character made of several tokens shows their sum
        if row["text"]:
            piece = _colour(printable(row["text"]).replace("\n", "↵"), nats)
            parts.append(f"\x1b[4m{piece}\x1b[0m" if row["unknown_tokens"] else piece)
            nats = 0.0
    return "".join(parts)


def _colour(piece: str, nats: float) -> str:
    reached = [colour for bits, colour in _COLOURS if nats >= bits * math.log(2)]
    return f"\x1b[30;48;5;{reached[-1]}m{piece}\x1b[0m" if reached else piece


def print_next(prompt: str, result: Mapping[str, Any], as_json: bool) -> None:
    """Print the likeliest next tokens or words as a bar chart."""
    if as_json:
        return printing.as_json(result)
    tokens, rows = result.get("words") or result["tokens"], []
    for rank, token in enumerate(tokens, 1):
        text, probability = token["text"].translate(_VISIBLE), token["probability"]
        text = "(part of a character)" if REPLACEMENT_CHARACTER in text else text
        bits, bar = 0.0 - math.log2(probability), _bar(probability / tokens[0]["probability"])
        rows.append([str(rank), text, _percent(probability), f"{bits:.2f}", bar])
    if (rest := 1 - sum(token["probability"] for token in tokens)) > 1e-5:
        rows.append(["", "all others", _percent(rest), "", ""])
    printing.heading(as_typed(prompt)[-200:].replace("\n", "↵") + "____\n")
    printing.table(["", "next", "probability", "bits", ""], rows, right=(0, 2, 3))
    if "entropy_bits" in result:
        bits = result["entropy_bits"]
        choices = f"{number(2**bits, 1)} equally likely tokens"
        printing.say(f"\nEntropy: {bits:.2f} bits, as unsure as among {choices}.")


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
    """Answer or continue each line of standard input, with the conversation so far as context."""
    answers = bool(sampler.model.tokenizer.chat_template)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if hasattr(sys.stdin, "reconfigure"):  # so that `as_typed` explains a stray byte
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        continues = "The model continues your text; it was not taught to answer. "
        log.info("%sCtrl-D ends.", "" if answers else continues)
    messages: Chat = []
    while True:
        try:
            line = as_typed(input("> " if is_interactive else ""))
        except EOFError:
            return
        if answers:
            _print_continuation("", answer(sampler, messages, line))
        else:
            _print_continuation(line, sampler.generate(line))
            sampler.append("\n")


def _print_continuation(prompt: str, pieces: Iterable[str]) -> None:
    print(printable(prompt), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print(flush=True)
