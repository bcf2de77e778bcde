"""`init_from=hf:NAME`: the settings that a pretrained model brings, and defaults that suit it."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from heldout.analysis.formatting import settings_text
from heldout.data import hf_models
from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX, HfModel
from heldout.support.errors import log, require
from heldout.training.config.defaults import DEFAULT_NET, defaults_in
from heldout.training.config.origins import left_at_default
from heldout.training.config.settings import Settings

# pythia-70m gains most at about this learning rate on a short text, and gets worse at 5 times it.
_ADAMW_LEARNING_RATE, _MUON_LEARNING_RATE = 1e-5, 1e-4
_CONTEXT = 256
_JOB_DEFAULTS = {
    "batch_size": 8,
    "budget.epochs": 2,
    "trainer.gradient_clip_val": 1.0,
}
_OPTIMIZER_DEFAULTS = {
    "optimizer.epsilon": 1e-8,
    "optimizer.weight_decay": 0.01,
    "optimizer.embedding_weight_decay": 0.01,
}
# In fine-tuning with AdamW, these follow optimizer.lr unless they are set.
OTHER_LEARNING_RATES = ("optimizer.embedding_lr", "optimizer.other_lr")


def hf_model_of(init_from: object) -> HfModel | None:
    """Return the pretrained model that `init_from` names, or None if it names a run or nothing."""
    is_named = isinstance(init_from, str) and init_from.startswith(PRETRAINED_PREFIX)
    return HfModel(str(init_from).removeprefix(PRETRAINED_PREFIX)) if is_named else None


def absolute_if_folder(name: str) -> str:
    """Make a model's folder absolute, and leave a name on the Hub as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.exists() or name.startswith(("~", ".")) else name


def starting_from_hf(
    config: dict[str, Any], hf_model: HfModel, typed: Collection[str]
) -> dict[str, Any]:
    """Return `config` with the pretrained model's net and tokenizer. No weights are read yet."""
    name = absolute_if_folder(hf_model.name)
    config = config | {"init_from": PRETRAINED_PREFIX + name}
    if (
        config["model"].get("_target_") == PRETRAINED_NET
    ):  # this is the config.yaml of a fine-tuned run
        base = config["tokenizer"]["name"]
        require(
            name == base,
            f"This configuration is from fine-tuning {base}. To fine-tune {name}, start without "
            "that config.yaml.",
        )
        return config
    for key in typed:
        require(
            key == "model.context" or key.partition(".")[0] not in ("model", "tokenizer"),
            f"init_from=hf: keeps that model's net and tokenizer, so leave {key} out. Only "
            "model.context can be set.",
        )
    from heldout.nets.pretrained import portable_config

    hf_config, tokenizer = hf_model.config(), hf_model.tokenizer()
    default_context = defaults_in(f"model/{DEFAULT_NET}")["context"]
    context = config["model"].get("context", default_context)
    if context == default_context and "model.context" not in typed:
        context = min(_CONTEXT, hf_models.context_limit_of(hf_config) or _CONTEXT)
    model = {
        "_target_": PRETRAINED_NET,
        "context": context,
        "start_id": hf_models.start_id_of(tokenizer),
        "start_every_window": hf_models.expects_start_token(hf_config, tokenizer),
        "config": json.dumps(portable_config(hf_config.to_dict()), default=str),
    }
    return config | {"model": model, "tokenizer": {"kind": "pretrained", "name": name}}


def with_fine_tuning_defaults(settings: Settings) -> Settings:
    """Replace the defaults for training from scratch, which would wipe out what the model knows."""
    choices = left_at_default(settings, _JOB_DEFAULTS)
    if hf_model_of(settings.init_from):  # a fine-tuned run passes on its own setting
        choices |= left_at_default(settings, {"data.end_token": True})
    if "_target_" not in settings.optimizer:
        if "optimizer" not in settings.origins.typed:
            choices |= left_at_default(settings, {"optimizer.kind": "adamw"})
        uses_muon = choices.get("optimizer.kind", settings.optimizer["kind"]) == "muon"
        suited = _MUON_LEARNING_RATE if uses_muon else _ADAMW_LEARNING_RATE
        choices |= left_at_default(settings, {"optimizer.lr": suited})
        learning_rate = choices.get("optimizer.lr", settings.optimizer["lr"])
        others = dict.fromkeys(
            OTHER_LEARNING_RATES, _ADAMW_LEARNING_RATE if uses_muon else learning_rate
        )
        choices |= left_at_default(settings, others | _OPTIMIZER_DEFAULTS)
    if choices:
        log.info("Chosen for fine-tuning: %s", settings_text(choices))
    if "optimizer.kind" in choices:  # so that optimizer=adamw, typed on resuming, changes nothing
        groups = {**settings.invocation.groups, "optimizer": choices["optimizer.kind"]}
        settings = settings.with_values({"invocation.groups": groups})
    return settings.with_choices(choices)
