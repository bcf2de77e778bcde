"""Turns a MODEL argument into a model, importing only what that kind needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout.data.tokenizer import Tokenizer
from heldout.models.mixture import MixtureModel
from heldout.runs.folder import Run
from heldout.scoring.model import LanguageModel, SpanModel
from heldout.support.errors import log, require

PRETRAINED_PREFIX = "hf:"


def run_of(name: str | Path) -> Run | None:
    """The run folder that MODEL names, or None for a pretrained model."""
    return None if str(name).startswith(PRETRAINED_PREFIX) else Run.open(name)


def load_model(name: str | Path, device: str = "auto", trust_code: bool = False) -> LanguageModel:
    run = run_of(name)
    if run is None:
        from heldout.models.pretrained import PretrainedModel

        return PretrainedModel(str(name).removeprefix(PRETRAINED_PREFIX), device, trust_code)
    require(not run.is_evaluation, f"{name} holds scores from `eval --out`, and no model.")
    tokenizer = run.tokenizer(Tokenizer.from_json)

    def load_member(description: Mapping[str, Any], weights: bytes) -> SpanModel:
        if description["kind"] == "ngram":
            from heldout.models.ngram import NgramModel

            return NgramModel.load(description, weights, tokenizer)
        from heldout.models.neural import NeuralModel

        return NeuralModel.load(description, weights, tokenizer, device, trust_code)

    def load(description: Mapping[str, Any], weights: bytes) -> LanguageModel:
        if description["kind"] == "mixture":
            return MixtureModel.load(description, weights, load_member)
        return load_member(description, weights)

    model = run.model(load)
    if not run.finished:
        log.warning("%s is unfinished. This is its best model so far.", name)
    return model
