"""`heldout generate` and `heldout chat`."""

import argparse
import sys
from contextlib import suppress

from heldout.data.files.text import normalise
from heldout.models.sampling import Sampler, Sampling
from heldout.runs.loading import load_model
from heldout.support.errors import log, require_positive
from heldout.support.files import to_json
from heldout.support.terminal import printable


def generate(options: argparse.Namespace) -> None:
    require_positive("--", samples=options.samples)
    sampler, prompt = _sampler(options), normalise(options.prompt, final_newline=False)
    for number in range(1, options.samples + 1):
        sampler.forget()
        if options.json:
            sampler.read(prompt)
            print(to_json({"sample": number, "text": "".join(sampler.write())}), flush=True)
            continue
        if number > 1:
            print("---")
        _continue(sampler, prompt)


def chat(options: argparse.Namespace) -> None:
    sampler, typing = _sampler(options), sys.stdin.isatty() and sys.stdout.isatty()
    if hasattr(sys.stdin, "reconfigure"):  # so that `normalise` explains a stray byte
        sys.stdin.reconfigure(errors="surrogateescape")
    if typing:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() its line editing)
        log.info("The model continues your text; it was not taught to answer. Ctrl-D ends.")
    while True:
        try:
            line = input("> " if typing else "")
        except EOFError:
            return
        _continue(sampler, line)
        sampler.read("\n")


def _sampler(options: argparse.Namespace) -> Sampler:
    stops = [normalise(each, final_newline=False) for each in options.stop]
    settings = Sampling(
        options.tokens, options.temperature, options.top_k, options.top_p, options.seed, stops
    )
    return Sampler(
        load_model(options.model, options.device, options.trust_code, options.start_token), settings
    )


def _continue(sampler: Sampler, prompt: str) -> None:
    prompt = normalise(prompt, final_newline=False)
    sampler.read(prompt)
    print(printable(prompt), end="", flush=True)
    for piece in sampler.write():
        print(printable(piece), end="", flush=True)
    print(flush=True)
