"""N-gram baselines for a finished run, on the same tokens."""

import dataclasses
import logging
import shutil

from heldout.runs.folder import Run
from heldout.support.errors import log
from heldout.training.config.settings import NGRAM_PATH, Origins, Settings
from heldout.training.train import train

_NAMES = {1: "unigram", 2: "bigram", 3: "trigram"}
_HIGHEST_ORDER = 10


def train_baselines(settings: Settings, run: Run) -> dict[str, Run]:
    """Train a unigram, bigram, trigram and the best Kneser-Ney order, inside `run`'s folder."""
    kept: dict[int, Run] = {}
    lowest, level = float("inf"), log.level
    log.setLevel(logging.ERROR)  # each would repeat what the main run said of the data
    try:
        for order in range(1, _HIGHEST_ORDER + 1):
            baseline = _train(settings, run, order)
            loss = baseline.summary()["validation"]["loss"]
            if order > 3 and loss >= lowest:
                shutil.rmtree(baseline.folder)
                break
            if order > 4:
                shutil.rmtree(kept.pop(order - 1).folder)
            kept[order], lowest = baseline, min(lowest, loss)
    finally:
        log.setLevel(level)
    return {
        _NAMES.get(order, f"{order}-gram (the best order)"): each for order, each in kept.items()
    }


def _train(settings: Settings, run: Run, order: int) -> Run:
    baseline = train(
        dataclasses.replace(
            settings,
            model={"_target_": NGRAM_PATH, "order": order},
            out=str(run.baselines / f"{order}-gram"),
            resume=True,
            context_mixing=False,
            origins=Origins(),
            sample_tokens=min(200, settings.sample_tokens),
        )
    )
    assert baseline is not None
    return baseline
