"""`heldout score`."""

import argparse
import gc
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from heldout.analysis.rows import Scorer, Scoring, kept_name, score_inputs
from heldout.cli.spreadsheet import CsvRows
from heldout.data.files.options import ReadOptions
from heldout.data.reading.inputs import Inputs
from heldout.data.reading.segments import Segmentation
from heldout.data.tables import formats
from heldout.models.adaptive.model import AdaptiveModel
from heldout.runs.loading import load_model
from heldout.scoring.items import METRICS, Item, Row
from heldout.support import machine
from heldout.support.errors import HeldoutError, require
from heldout.support.files import to_json_lines
from heldout.support.terminal import printable

_ROWS_AT_ONCE = 256
# Bits of surprise, and the terminal colour from there up: plain, yellow, orange, red.
_COLOURS = [(2, 229), (4, 215), (8, 203)]


def run(options: argparse.Namespace) -> None:
    machine.keep_freed_memory()
    segmentation = Segmentation.of(
        options.per, options.separator, options.keep, options.prefix_column
    )
    inputs = Inputs.of(options.files, ReadOptions.of(options), segmentation, options.shard)
    model = load_model(options.model, options.device, options.trust_code, options.start_token)
    spans = options.window, options.stride, options.batch_size
    settings = Scoring(options.per, not options.no_newline, options.prefix, *spans)
    scorer = Scorer(AdaptiveModel(model) if options.adapt else model, settings, said=set())
    gc.set_threshold(100_000)  # rows are many, and hold no cycles
    on_terminal = sys.stdout.isatty()
    wants_rows = options.json or options.csv or options.keep
    coloured = options.per == "token" and on_terminal and not wants_rows
    if coloured:
        legend = (_paint(f" {bits}+ ", bits * math.log(2)) for bits, _ in _COLOURS)
        print("bits of surprise:", *legend, file=sys.stderr)
    write = CsvRows(_header(inputs, options.per)).write if options.csv else _write_json
    for scored in score_inputs(scorer, inputs, metered=not on_terminal):
        if coloured:
            sys.stdout.write("".join(_painted(item) + "\n" for _, item in scored if item))
        else:
            write(scorer.rows(scored))
        sys.stdout.flush()


def _write_json(rows: Iterator[Row]) -> None:
    while lines := to_json_lines(islice(rows, _ROWS_AT_ONCE)):
        sys.stdout.write(lines)


def _header(inputs: Inputs, per: str) -> list[str]:
    kept = dict.fromkeys(inputs.segmentation.keep)
    if inputs.segmentation.keeps_all:  # any record of JSON may bring a new key
        kept = {}
        for source in inputs.sources:
            for path in filter(source.is_table, source.files):
                require(path.is_file(), "From a pipe, --csv needs names, as in --keep id,url.")
                with suppress(HeldoutError):  # a bad record is reported when its turn comes
                    for _, row in formats.looking_ahead(path, source.options):
                        kept |= dict.fromkeys(row)
    place = ["file", *["document"] * (per == "document" or inputs.has_tables)]
    place += ["part"] * bool(inputs.segmentation.separator and inputs.has_tables)
    place += ["line"] * (per != "document")
    own = [*["word"] * (per == "word"), *METRICS, "text"]
    return [*place, *(kept_name(key) for key in kept), *own]


def _painted(item: Item) -> str:
    parts, nats = [], 0.0
    for row in item.token_rows():
        nats += row["nats"]  # a character made of several tokens shows their sum
        if row["text"]:
            piece = _paint(printable(row["text"]).replace("\n", "↵"), nats)
            parts.append(f"\x1b[4m{piece}\x1b[0m" if row["unknown_tokens"] else piece)
            nats = 0.0
    return "".join(parts)


def _paint(piece: str, nats: float) -> str:
    reached = [colour for bits, colour in _COLOURS if nats >= bits * math.log(2)]
    return f"\x1b[30;48;5;{reached[-1]}m{piece}\x1b[0m" if reached else piece
