"""Upgrades the models of format versions 1 and 2: their descriptions, settings and weights.

A stored model relied on the constructors' defaults of its time for whatever it does not name.
"""

import json
import re
from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

_HEAD = {"tied": False, "cutoffs": [], "dropout": 0.0, "pointer": False, "bias": True}
# The defaults of `Transformer` that have changed since.
_TRANSFORMER_DEFAULTS = {"context": 64, "word_rows": 0}
# The arguments that a class gained after its first release, with the values that it had before.
_LATER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "Transformer": {"attention_dropout": 0.0, "ngram_dropout": 0.0, "input_dropout": 0.0}
    | {"token_shift": True}
    | _TRANSFORMER_DEFAULTS,
    "NgramModel": {"max_tokens": None},
}
_MOVED_PARTS = {
    "heldout.nets.parts.Attention": "heldout.nets.layers.Attention",
    "heldout.nets.parts.MLP": "heldout.nets.layers.MLP",
}
# The stock layers belonged to a transformer's block itself. Their order is unchanged, and with it
# that of an optimizer's state.
_RENAMED_LAYERS = {
    "attention_mix": "attention_norm",
    "mlp_mix": "mlp_norm",
    "query_key": "attention.query_key",
    "value": "attention.value",
    "attention_out": "attention.out",
    "mlp_in": "mlp.up",
    "mlp_out": "mlp.down",
}
_LAYER = re.compile(r"\w+(?=\.\w+$)")  # as in net.blocks.0.LAYER.weight


def upgrade_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a model.json, or the network in a checkpoint. A current one stays as it is."""
    result = dict(description)
    if result["kind"] == "mixture":
        result["members"] = [
            each | {"model": upgrade_description(each["model"])} for each in result["members"]
        ]
        if ends := result.pop("source_ends", None):  # each source was cut in the middle
            halves = [cut for a, b in pairwise([0, *ends]) for cut in ((a + b) // 2, b)]
            result["cuts"] = halves[:-1] if len(ends) < ends[-1] else []
    elif result["kind"] == "neural" and "format_version" not in result:
        result["format_version"] = 3
        result["arguments"] = _upgrade_arguments(result["class"], result["arguments"])
        has_own_head = result["class"].endswith("pretrained.Pretrained")
        result["head"] = _HEAD | {"bias": not has_own_head} | result["head"]
    return result


def upgrade_model_section(section: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the `model` section of a config.yaml of version 1 or 2, which the caller knows."""
    target = section.get("_target_", "hf:")
    if target.startswith("hf:") or target.endswith((".MixtureModel", "pretrained.Pretrained")):
        return dict(section)
    result = _upgrade_arguments(target, section)
    if target != "heldout.models.ngram.NgramModel":
        result["head"] = _HEAD | (section.get("head") or {})
    return result


def _upgrade_arguments(target: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(arguments)
    if target.startswith("heldout."):
        for key, value in _LATER_ARGUMENTS.get(target.rpartition(".")[2], {}).items():
            result.setdefault(key, value)
    elif not result.keys() >= _TRANSFORMER_DEFAULTS.keys():
        # A user's class may be built on `Transformer`, and may not take these keys. Only importing
        # it would tell. For any other class this setting has no effect.
        result.setdefault("transformer_defaults", dict(_TRANSFORMER_DEFAULTS))
    for key in ("attention", "mlp"):
        if isinstance(part := result.get(key), Mapping) and part.get("_target_") in _MOVED_PARTS:
            result[key] = {**part, "_target_": _MOVED_PARTS[part["_target_"]]}
    return result


def accept_stored_names(network: "nn.Module") -> None:
    """Let a `Network`, and any copy of it, load weights under the names that they were stored with.

    Since only loaded tensors are renamed, the stored bytes and all hashes of them stay as they are.
    """
    network.register_load_state_dict_pre_hook(_rename_weights)


def _rename_weights(network: "nn.Module", weights: dict[str, Any], prefix: str, *_: Any) -> None:
    # Going by the network's own names leaves alone a user's layer that is called `value`, say.
    wanted = network.state_dict(prefix=prefix).keys()
    for name in weights.keys() - wanted:
        renamed = _LAYER.sub(lambda layer: _RENAMED_LAYERS.get(layer[0], layer[0]), name)
        if renamed in wanted:
            weights[renamed] = weights.pop(name)


def stored_end_ids(section: Mapping[str, Any], special_ids: Collection[int]) -> tuple[int, ...]:
    """Return a fine-tuned run's end tokens from its `model` section, where its tokenizer has none.

    The first fine-tuned runs kept them only in the base model's config.json.
    """
    config = json.loads(section.get("config", "{}"))
    ids: list[Any] = []
    for part in config, config.get("text_config") or {}:
        value = part.get("eos_token_id")
        ids += value if isinstance(value, list) else [value]
    return tuple(each for each in ids if each in special_ids)
