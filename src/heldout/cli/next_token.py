"""`heldout next`."""

import argparse
import math

from rich.table import Table
from rich.text import Text

from heldout.analysis.formatting import number
from heldout.cli import printing
from heldout.data.files.text import normalise
from heldout.models.sampling import next_tokens
from heldout.runs.loading import load_model
from heldout.support.files import to_json
from heldout.support.terminal import printable

_BAR_CELLS, _EIGHTHS = 30, " ▏▎▍▌▋▊▉"
_VISIBLE = str.maketrans({" ": "␣", "\n": "↵", "\t": "⇥"})


def run(options: argparse.Namespace) -> None:
    prompt = normalise(options.prompt, final_newline=False)
    model = load_model(options.model, options.device, options.trust_code, options.start_token)
    result = next_tokens(model, prompt, options.top)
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
        share, text = token["probability"], printable(token["text"]).translate(_VISIBLE)
        name = Text("(part of a character)", "dim") if "\ufffd" in text else Text(text, "bold")
        figures = _percent(share), f"{0.0 - math.log2(share):.2f}"
        grid.add_row(Text(str(rank), "dim"), name, *figures, _bar(share / tokens[0]["probability"]))
    if (rest := 1 - sum(token["probability"] for token in tokens)) > 1e-5:
        grid.add_row("", "all others", _percent(rest), style="dim")
    console.print(grid)
    bits = result["entropy_bits"]
    choices = f"{number(2**bits, 1)} equally likely tokens"
    printing.say(f"\n  Entropy: {bits:.2f} bits, as unsure as among {choices}.")


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.01 else f"{100 * share:.2g}%"


def _bar(share: float) -> Text:
    cells, eighths = divmod(max(1, round(share * _BAR_CELLS * 8)), 8)
    return Text("█" * cells + _EIGHTHS[eighths].strip(), "cyan")
