"""`heldout generate` and `heldout chat`."""

import argparse
import sys
from contextlib import suppress
from dataclasses import fields

from heldout.cli.model_options import load_from_options
from heldout.data.files.text import normalise
from heldout.models.sampling import Sampler, SamplingSettings
from heldout.support.errors import log, require_positive
from heldout.support.files import to_json
from heldout.support.terminal import printable


def generate(options: argparse.Namespace) -> None:
    require_positive("--", samples=options.samples)
    sampler, prompt = _make_sampler(options), normalise(options.prompt, final_newline=False)
    for number in range(1, options.samples + 1):
        sampler.reset()
        if options.json:
            print(
                to_json({"sample": number, "text": "".join(sampler.generate(prompt))}), flush=True
            )
            continue
        if number > 1:
            print("---")
        _print_continuation(sampler, prompt)


def chat(options: argparse.Namespace) -> None:
    sampler, is_interactive = _make_sampler(options), sys.stdin.isatty() and sys.stdout.isatty()
    if hasattr(sys.stdin, "reconfigure"):  # so that `normalise` explains a stray byte
        sys.stdin.reconfigure(errors="surrogateescape")
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        log.info("The model continues your text; it was not taught to answer. Ctrl-D ends.")
    while True:
        try:
            line = input("> " if is_interactive else "")
        except EOFError:
            return
        _print_continuation(sampler, line)
        sampler.append("\n")


def _make_sampler(options: argparse.Namespace) -> Sampler:
    options.stop = [normalise(each, final_newline=False) for each in options.stop]
    settings = SamplingSettings(
        **{each.name: getattr(options, each.name) for each in fields(SamplingSettings)}
    )
    return Sampler(load_from_options(options), settings)


def _print_continuation(sampler: Sampler, prompt: str) -> None:
    prompt = normalise(prompt, final_newline=False)
    pieces = sampler.generate(prompt)
    print(printable(prompt), end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print(flush=True)
