"""`heldout score`."""

import argparse
import math
import sys
from collections.abc import Iterable, Iterator

from heldout.data import sources, text
from heldout.models.adapting import AdaptingModel
from heldout.runs.loading import load_model
from heldout.scoring.items import Item, score_items
from heldout.scoring.scorer import choose_window
from heldout.support.errors import log, require
from heldout.support.files import to_json
from heldout.support.terminal import printable

# Enough lines to batch by length, and few enough that the first rows come soon.
_GROUP_CHARACTERS = 1 << 16
# Bits of surprise, and the terminal colour from there up: plain, yellow, orange, red.
_COLOURS = [(2, 229), (4, 215), (8, 203)]


def run(options: argparse.Namespace) -> None:
    require(options.per == "document" or not options.separator, "--separator needs --per document.")
    source = sources.Files(sources.find_files(options.file), options.column, options.encoding)
    model = load_model(options.model, options.device, options.trust_code)
    model = AdaptingModel(model) if options.adapt else model
    choose_window(model, options.window, options.stride)
    coloured = options.per == "token" and sys.stdout.isatty() and not options.json
    if coloured:
        legend = (_paint(f" {bits}+ ", bits * math.log(2)) for bits, _ in _COLOURS)
        print("bits of surprise:", *legend, file=sys.stderr)
    key = "document" if options.per == "document" else "line"
    count = unknown = 0
    for group in _groups(source, options):
        for item in score_items(model, group, options.window, options.stride, options.batch_size):
            count += 1
            unknown += item.ids.tolist().count(model.tokenizer.unknown_id)
            if coloured:
                print(_painted(item))
            else:
                for row in item.token_rows() if options.per == "token" else [item.row()]:
                    sys.stdout.write(to_json({key: count} | row) + "\n")
        sys.stdout.flush()
    if unknown:
        log.info("%s words were unknown to this model, and were scored as <unk>.", f"{unknown:,}")


def _groups(source: sources.Files, options: argparse.Namespace) -> Iterator[list[str]]:
    if options.per == "document":
        return _grouped(sources.documents(source, options.separator))
    batches = text.line_batches(sources.chunks_of(source))
    if source.files == (text.STDIN,) and source.is_one_text:  # answer without waiting for more
        return (group for batch in batches for group in _grouped(batch))
    return _grouped(line for batch in batches for line in batch)


def _grouped(texts: Iterable[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for each in texts:
        group.append(each)
        size += len(each)
        if size >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    yield group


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
