"""Loads the model that a command's MODEL argument and flags describe."""

import argparse

from heldout.runs.loading import adapting, load_model, run_of
from heldout.scoring.model import LanguageModel


def load_from_options(options: argparse.Namespace) -> LanguageModel:
    model = load_model(
        options.model,
        options.device,
        options.trust_code,
        options.start_token,
        start_token_text=options.start_token_text,
        special_tokens=options.special_tokens,
    )
    return adapting(model, run_of(options.model)) if options.adapt else model
