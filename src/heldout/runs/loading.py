"""Turns a MODEL argument into a model, importing only what that kind needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.models.mixture import MixtureModel
from heldout.runs.folder import Run
from heldout.scoring.model import LanguageModel, SpanModel
from heldout.support.errors import log, require


def run_of(name: str | Path) -> Run | None:
    """The run folder that MODEL names, or None for a pretrained model."""
    return None if str(name).startswith(PRETRAINED_PREFIX) else Run.open(name)


def load_model(
    name: str | Path, device: str = "auto", trust_code: bool = False, start_token: str = "auto"
) -> LanguageModel:
    """`start_token` says in which windows a pretrained model has it: auto, every or first."""
    require(
        start_token in ("auto", "every", "first"),
        f"start_token is auto, every or first, not {start_token!r}.",
    )
    model = _load(name, device, trust_code)
    if getattr(model, "starts_every_window", None) is None:
        require(start_token != "every", f"--start-token is for pretrained models, and not {name}.")
    elif start_token != "auto":
        model.starts_every_window = start_token == "every"  # type: ignore[union-attr]
    return model


def _load(name: str | Path, device: str, trust_code: bool) -> LanguageModel:
    run = run_of(name)
    if run is None:
        from heldout.models.pretrained import PretrainedModel

        return PretrainedModel(str(name).removeprefix(PRETRAINED_PREFIX), device, trust_code)
    require(not run.is_evaluation, f"{name} holds scores from `eval --out`, and no model.")
    tokenizer = run.tokenizer(tokenizer_from_json)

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
