"""Turns a MODEL argument into a model, importing only what that kind needs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX
from heldout.data.tokenizers.base import Tokenizer
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.data.tokenizers.pretrained import PretrainedTokenizer, single_token_id
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.mixture import MixtureModel
from heldout.models.ngram import NgramModel
from heldout.runs.folder import Run
from heldout.runs.migrations.model import accept_stored_names, stored_end_ids
from heldout.runs.migrations.words import for_scoring
from heldout.scoring.model import LanguageModel
from heldout.support.errors import HeldoutError, log, require
from heldout.support.trust import ADVICE


def run_of(name: str | Path) -> Run | None:
    """Return the run folder that MODEL names, or None for a checkpoint or a pretrained model."""
    if str(name).startswith(PRETRAINED_PREFIX):
        return None
    if (path := Path(name).expanduser()).suffix != ".ckpt" or path.is_dir():
        return Run.open(name)
    require(path.exists(), f"There is no checkpoint {name}.")
    return None


def load_model(
    name: str | Path,
    device: str = "auto",
    trust_code: bool = False,
    start_token: str = "auto",
    *,
    start_token_text: str | None = None,
    special_tokens: bool | None = False,
) -> LanguageModel:
    """Load the model of a run folder or a checkpoint, or the pretrained one that `hf:NAME` names.

    For a pretrained or fine-tuned model, `start_token_text` replaces the start token, and
    `start_token` says which windows begin with it: auto, every or first. `special_tokens` reads a
    pretrained tokenizer's markers as its special tokens, as a run that was trained so always does.
    None does so too, but lets any other tokenizer pass.
    """
    model: LanguageModel
    if run := run_of(name):
        tokenizer = for_scoring(run_tokenizer(run), run.record.splits.values())
        tokenizer = _with_options(tokenizer, name, start_token_text, special_tokens)
        model = run.model(partial(_load_saved, tokenizer, device, trust_code), map_ngrams=True)
        if not run.finished:
            log.warning("%s is unfinished. This is its best model so far.", run.folder)
    elif str(name).startswith(PRETRAINED_PREFIX):
        from heldout.models.pretrained import PretrainedModel

        source, special = str(name).removeprefix(PRETRAINED_PREFIX), special_tokens is not False
        model = PretrainedModel(source, device, trust_code, start_token_text, special)
    else:
        tokenizer, description, weights = _read_checkpoint(Path(name).expanduser(), trust_code)
        tokenizer = _with_options(tokenizer, name, start_token_text, special_tokens)
        model = _load_saved(tokenizer, device, trust_code, description, weights)
    if model.starts_every_window is None:
        require(start_token != "every", f"--start-token is for pretrained models, and not {name}.")
    elif start_token != "auto":
        model.starts_every_window = start_token == "every"  # type: ignore[union-attr]
    return model


def adapting(model: LanguageModel, run: Run | None) -> AdaptiveModel:
    """Return a loaded model with dynamic evaluation, and with context mixing if its run has it."""
    from heldout.runs import training_counts

    if not (run and training_counts.has_counts(run)):
        return AdaptiveModel(model)
    if (counts := training_counts.load(run, model.tokenizer)) is None:
        log.warning(
            "The training text of %s is %s, so it adapts without the counts of that text, and "
            "gains less.",
            *(run.folder, "not part of an export" if run.is_export else "gone or has changed"),
        )
    return AdaptiveModel(model, counts, lacks_text=counts is None)


def run_tokenizer(run: Run) -> Tokenizer:
    tokenizer = run.tokenizer(tokenizer_from_json)
    is_fine_tuned = tokenizer.start_token_text is not None
    if isinstance(tokenizer, PretrainedTokenizer) and is_fine_tuned and not tokenizer.end_ids:
        end_ids = stored_end_ids(run.config()["model"], tokenizer.special_ids)
        return tokenizer.with_conventions(end_ids=end_ids)
    return tokenizer


def _read_checkpoint(path: Path, trust_code: bool) -> tuple[Tokenizer, dict[str, Any], bytes]:
    """Return the tokenizer, description and weights of a `LanguageModule`'s model."""
    import safetensors.torch
    import torch

    from heldout.runs.migrations.checkpoint import upgrade_hyperparameters

    try:
        names = [] if trust_code else torch.serialization.get_unsafe_globals_in_checkpoint(path)
        require(not names, f"{path} holds {', '.join(names)}, which can run code.\n{ADVICE}")
        saved = torch.load(path, map_location="cpu", weights_only=not trust_code)
        stored = saved["hyper_parameters"] | upgrade_hyperparameters(saved)
        tokenizer, description = tokenizer_from_json(stored["tokenizer"]), stored["network"]
    except (HeldoutError, PermissionError, MemoryError):  # the file may well be whole
        raise
    except Exception as error:  # torch raises a different kind for each way to be damaged
        problem = f"is not a whole checkpoint of a LanguageModule ({type(error).__name__})"
        raise HeldoutError(f"{path} {problem}. Copy it again, or use its run.") from None
    state = saved["state_dict"]
    prefix = "average." if any(key.startswith("average.") for key in state) else "network."
    own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
    copies = {key: each.contiguous().clone() for key, each in own.items()}  # some may be tied
    return tokenizer, description, safetensors.torch.save(copies)


def _with_options(
    tokenizer: Tokenizer, name: str | Path, start_token_text: str | None, special: bool | None
) -> Tokenizer:
    is_valid = start_token_text is None or tokenizer.start_token_text is not None
    require(is_valid, f"--start-token-text is for pretrained models, and not {name}.")
    if not isinstance(tokenizer, PretrainedTokenizer):
        require(not special, "--special-tokens is only for pretrained tokenizers.")
        return tokenizer
    changes: dict[str, Any] = {"special_tokens": special is not False or tokenizer.special_tokens}
    if start_token_text is not None:
        changes["start_id"] = single_token_id(tokenizer, start_token_text)
    changed = tokenizer.with_conventions(**changes)
    changed.start_token_overridden = changed.start_id != tokenizer.start_id
    return changed


def _load_saved(
    tokenizer: Tokenizer, device: str, trust: bool, description: Mapping[str, Any], weights: bytes
) -> Any:
    """Build the model that a model.json describes, or one member of a mixture."""
    if description["kind"] == "mixture":
        load_member = partial(_load_saved, tokenizer, device, trust)
        return MixtureModel.load(description, weights, load_member)
    if description["kind"] == "ngram":
        return NgramModel.load(description, weights, tokenizer)
    import safetensors.torch

    from heldout.models.devices import choose_device
    from heldout.models.neural import NeuralModel, build_network

    if description["class"] == PRETRAINED_NET:  # the net puts the start token in its windows
        arguments = {**description["arguments"], "start_id": tokenizer.start_id}
        description = {**description, "arguments": arguments}
    network = build_network(description, trust).eval()
    accept_stored_names(network)
    network.load_weights(safetensors.torch.load(weights))
    model = NeuralModel(network.to(choose_device(device)), tokenizer)
    model.window, model.stride = description["window"], description["stride"]
    return model
