"""`heldout score`: streams rows as JSON lines or CSV, or text coloured by surprisal."""

import argparse
import gc
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from heldout.analysis.rows import RowScorer, RowSettings, kept_column_name, score_inputs
from heldout.cli.model_options import load_from_options
from heldout.cli.spreadsheet import CsvWriter
from heldout.data.files.options import ReadOptions
from heldout.data.reading.inputs import Inputs
from heldout.data.reading.segments import Segmentation
from heldout.data.tables import formats
from heldout.scoring.items import METRICS, Row, ScoredItem
from heldout.support import machine
from heldout.support.errors import HeldoutError, require
from heldout.support.files import to_json_lines
from heldout.support.terminal import printable

_ROWS_AT_ONCE = 256
# The surprisal in bits at which each terminal colour begins: yellow, orange and red.
_COLOURS = [(2, 229), (4, 215), (8, 203)]


def run(options: argparse.Namespace) -> None:
    machine.keep_freed_memory()
    segmentation = Segmentation.of(
        options.per, options.separator, options.keep, options.prefix_column
    )
    inputs = Inputs.of(options.files, ReadOptions.of(options), segmentation, options.shard)
    settings = RowSettings(
        per=options.per,
        newline=not options.no_newline,
        prefix=options.prefix,
        trailing_space=options.trailing_space,
        window=options.window,
        stride=options.stride,
        batch_size=options.batch_size,
    )
    scorer = RowScorer(load_from_options(options), settings, warned=set())
    gc.set_threshold(100_000)  # rows hold no reference cycles, so collecting often wastes time
    on_terminal = sys.stdout.isatty()
    wants_rows = options.json or options.csv or options.keep
    coloured = options.per == "token" and on_terminal and not wants_rows
    if coloured:
        legend = (_colour(f" {bits}+ ", bits * math.log(2)) for bits, _ in _COLOURS)
        print("bits of surprisal:", *legend, file=sys.stderr)
    write = CsvWriter(_csv_header(inputs, options.per)).write if options.csv else _write_json
    for scored in score_inputs(scorer, inputs, show_progress=not on_terminal):
        if coloured:
            sys.stdout.write("".join(_coloured_text(item) + "\n" for _, item in scored if item))
        else:
            write(scorer.rows(scored))
        sys.stdout.flush()


def _write_json(rows: Iterator[Row]) -> None:
    while lines := to_json_lines(islice(rows, _ROWS_AT_ONCE)):
        sys.stdout.write(lines)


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
                    for _, row in formats.preview_rows(path, source.options):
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
