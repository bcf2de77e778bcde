"""`heldout next`: prints the likeliest next tokens as a bar chart."""

import argparse
import math

from rich.table import Table
from rich.text import Text

from heldout.analysis.formatting import number
from heldout.analysis.next_tokens import next_tokens
from heldout.cli import printing
from heldout.cli.model_options import load_from_options
from heldout.data.files.text import normalise
from heldout.scoring.token_text import REPLACEMENT_CHARACTER
from heldout.support.files import to_json
from heldout.support.terminal import printable

_BAR_CELLS, _EIGHTHS = 30, " ▏▎▍▌▋▊▉"
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


def run(options: argparse.Namespace) -> None:
    prompt = normalise(options.prompt, final_newline=False)
    result = next_tokens(load_from_options(options), prompt, options.top, options.token_healing)
    if options.json:
        print(to_json(result, indent=2))
        return
    console, tokens = printing.console(), result["tokens"]
    shown = printable(prompt[-200:]).replace("\n", "↵")
    console.print(Text.assemble("\n  ", (shown, "bold"), ("____", "cyan"), "\n"))
    grid = Table(box=None, header_style="dim")
    for title in ("", "next", "probability", "bits", ""):
        grid.add_column(title, justify="left" if title == "next" else "right", no_wrap=True)
    grid.columns[-1].justify = "left"
    for rank, token in enumerate(tokens, 1):
        probability = token["probability"]
        numbers = _percent(probability), f"{0.0 - math.log2(probability):.2f}"
        bar = _bar(probability / tokens[0]["probability"])
        grid.add_row(Text(str(rank), "dim"), _token_cell(token["text"]), *numbers, bar)
    if (rest := 1 - sum(token["probability"] for token in tokens)) > 1e-5:
        grid.add_row("", "all others", _percent(rest), style="dim")
    console.print(grid)
    bits = result["entropy_bits"]
    choices = f"{number(2**bits, 1)} equally likely tokens"
    printing.say(f"\n  Entropy: {bits:.2f} bits, as unsure as among {choices}.")


def _token_cell(text: str) -> Text:
    if REPLACEMENT_CHARACTER in text:
        return Text("(part of a character)", "dim")
    if not text:  # under token healing, a token that ends where the prompt does
        return Text("(adds no text)", "dim")
    return Text(printable(text).translate(_VISIBLE), "bold")


def _percent(fraction: float) -> str:
    return f"{fraction:.1%}" if fraction >= 0.01 else f"{100 * fraction:.2g}%"


def _bar(fraction: float) -> Text:
    cells, eighths = divmod(max(1, round(fraction * _BAR_CELLS * 8)), 8)
    return Text("█" * cells + _EIGHTHS[eighths].strip(), "cyan")
