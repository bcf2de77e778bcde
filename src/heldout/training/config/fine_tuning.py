"""`init_from=hf:NAME`: the settings that a pretrained model brings, and those that suit it."""

import copy
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from heldout.analysis.formatting import settings_text
from heldout.data import hf_models as files
from heldout.data.hf_models import PRETRAINED_NET, PRETRAINED_PREFIX, HfModel
from heldout.runs.record import flatten
from heldout.support.errors import log, require

# pythia-70m gains most at about this rate on a short text, and gets worse at five times it.
_RATE, _MUON_RATE = 1e-5, 1e-4
# For each key, the shipped defaults for training from nothing, and what takes their place.
_GENTLER: dict[str, tuple[tuple[Any, ...], Any]] = {
    "batch_size": ((32,), 8),
    "budget.epochs": ((4,), 2),
    "trainer.gradient_clip_val": ((None,), 1.0),
    "optimizer.kind": (("muon",), "adamw"),
    "optimizer.lr": ((0.02, 0.003), _RATE),
    "optimizer.embedding_lr": ((0.015,), _RATE),
    "optimizer.other_lr": ((0.02,), _RATE),
    "optimizer.epsilon": ((1e-5,), 1e-8),
    "optimizer.weight_decay": ((0.05,), 0.01),
    "optimizer.embedding_weight_decay": ((0.3,), 0.01),
}
FOLLOWING_RATES = ("optimizer.embedding_lr", "optimizer.other_lr")  # with AdamW, optimizer.lr
_USUAL_CONTEXT, _CONTEXT = 64, 256


def hf_model_of(init_from: object) -> HfModel | None:
    is_named = isinstance(init_from, str) and init_from.startswith(PRETRAINED_PREFIX)
    return HfModel(str(init_from).removeprefix(PRETRAINED_PREFIX)) if is_named else None


def from_pretrained(
    config: dict[str, Any], checkpoint: HfModel, typed: Collection[str]
) -> dict[str, Any]:
    """It reads the model's configuration and tokenizer, and leaves its weights for later."""
    name = settled(checkpoint.name)
    if config["model"].get("_target_") == PRETRAINED_NET:  # a run's own config.yaml
        base = config["tokenizer"]["name"]
        require(name == base, f"This configuration describes {base}. Start {name} without it.")
        return config | {"init_from": PRETRAINED_PREFIX + name}
    for key in typed:
        require(
            key == "model.context" or key.partition(".")[0] not in ("model", "tokenizer"),
            f"init_from=hf: keeps that model's net and tokenizer, so leave {key} out. Only "
            "model.context can be set.",
        )
    from heldout.nets.pretrained import without_code

    settings, tokenizer = checkpoint.config(), checkpoint.tokenizer()
    context = config["model"].get("context", _USUAL_CONTEXT)
    if context == _USUAL_CONTEXT and "model.context" not in typed:
        context = min(_CONTEXT, files.positions_of(settings) or _CONTEXT)
    model = {
        "_target_": PRETRAINED_NET,
        "context": context,
        "start_id": files.start_id_of(tokenizer),
        "start_every_window": files.expects_start_token(settings, tokenizer),
        "config": json.dumps(without_code(settings.to_dict()), default=str),
    }
    own = {"model": model, "tokenizer": {"kind": "pretrained", "name": name}}
    return with_gentle_rates(config | own | {"init_from": PRETRAINED_PREFIX + name}, typed)


def settled(name: str) -> str:
    """A folder's name, good from anywhere. One that has gone is known by its spelling."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.exists() or name.startswith(("~", ".")) else name


def with_gentle_rates(config: dict[str, Any], typed: Collection[str]) -> dict[str, Any]:
    """The usual rates would wipe out what the model knows. What the user set is kept."""
    given = flatten(config)
    choices = {
        key: value
        for key, (usual, value) in _GENTLER.items()
        if key not in typed and key in given and given[key] in usual
    }
    if "optimizer._target_" in given:
        choices = {k: v for k, v in choices.items() if not k.startswith("optimizer.")}
    if "optimizer" in typed:
        choices.pop("optimizer.kind", None)
    chosen = given | choices
    if chosen.get("optimizer.kind") == "muon" and "optimizer.lr" in choices:
        choices["optimizer.lr"] = _MUON_RATE
    elif chosen.get("optimizer.kind") == "adamw":
        choices |= {key: chosen["optimizer.lr"] for key in FOLLOWING_RATES if key in choices}
    log.info("Chosen for fine-tuning: %s", settings_text(choices))
    config = copy.deepcopy(config)
    for key, value in choices.items():
        section, _, name = key.rpartition(".")
        (config[section] if section else config)[name] = value
    return config
