"""Upgrades a config.yaml of format version 1 or 2 to a plan of version 3.

Those files had no `auto`: a value that equalled its default was taken to be open. They left out
the keys that did not exist yet, and held two outputs, `budget.ends` and `model.members`.
"""

from collections.abc import Mapping
from typing import Any

from heldout.data.reading.sources import LITERAL_SEPARATOR
from heldout.runs.migrations.model import upgrade_model_section
from heldout.support.schema import flatten, updated

# The keys that came later, with the values that do what runs without them did.
_LATER_KEYS: dict[str, dict[str, Any]] = {
    "data": {"shuffle": False, "delimiter": None, "header_row": None, "sheet": None}
    | {"sources": {}, "special_tokens": False, "end_token": False},
    "tokenizer": {"name": None},
    "budget": {"minutes": None},
}
_DATA_RULES = {"split_version": 1, "score_repeats": True}
_LATER_TRAINER_KEYS = (
    *("max_time", "limit_train_batches", "limit_val_batches", "check_val_every_n_epoch"),
    *("log_every_n_steps", "deterministic", "fast_dev_run"),
)
# An optimizer that was named by its class had one group, unless its section set some of these.
NO_GROUPS = dict.fromkeys(
    ("embedding_lr", "embedding_weight_decay", "other_lr", "other_weight_decay")
)
_LATER_JOB_KEYS: dict[str, Any] = {
    "choices_from": None,
    "context_mixing": False,
    "callbacks": None,
    "logger": None,
}

# What the settings that may now be `auto` were by default.
_DEFAULTS = {
    **{"batch_size": "auto", "lr_scale": 1.0, "budget.epochs": 4, "budget.steps": 4500},
    **{"trainer.val_check_interval": None, "validation.max_tokens": 1_000_000},
    **{"optimizer.lr": 0.02, "optimizer.embedding_lr": 0.015, "optimizer.other_lr": 0.02},
    **{"optimizer.epsilon": 1e-5, "optimizer.decay_share": 0.7},
    **{"optimizer.weight_decay": 0.05, "optimizer.embedding_weight_decay": 0.3},
}
_CUTOFFS = [512, 1000, 2000, 4000, 8000, 16000, 24000]
_NETS: dict[str, dict[str, Any]] = {
    "lstm": {"_target_": "heldout.nets.lstm.LSTM", "layers": 1, "width": 96, "hidden": 256}
    | {"context": 64, "ngram_rows": "auto", "dropout": 0.0, "input_dropout": 0.0}
    | {"embedding_dropout": 0.0, "weight_dropout": 0.0}
    | {"head": {"tied": False, "cutoffs": _CUTOFFS, "dropout": 0.0, "pointer": False}},
    "transformer": {"_target_": "heldout.nets.transformer.Transformer", "layers": 2, "width": 96}
    | {"heads": 3, "mlp_ratio": 3, "context": 256, "ngram_rows": "auto", "word_rows": "auto"}
    | {"dropout": 0.0, "input_dropout": 0.0, "ngram_dropout": 0.0, "embedding_dropout": 0.0}
    | {"head": {"tied": False, "cutoffs": _CUTOFFS, "dropout": 0.0, "pointer": True}},
}
_TRANSFORMER_WITHOUT_POINTER = {"context": 64, "word_rows": 0, "head.pointer": False}
_OPEN_DROPOUTS = {
    f"model.{kind}dropout" for kind in ("", "input_", "ngram_", "embedding_", "head.")
}
_OUTPUTS = ("net", "until", "budget.ends", "budget.by_steps")


def upgrade_config(config: Mapping[str, Any]) -> dict[str, Any]:
    if "format_version" in config or "model" not in config:  # no run saved one without a model
        return dict(config)
    result = _completed(config)
    target = result["model"].get("_target_", "")
    if target.endswith(".NgramModel"):  # it counted each source once, whatever its weight
        result = updated(result, {k: None for k in flatten(result) if k.endswith(".weight")})
    if "budget" in result and target.endswith((".MixtureModel", ".NgramModel")):
        # A mixture's nets were each given their own values, and an n-gram model needs none.
        [first, *_] = members = config["model"].get("members") or [{}]
        common = {k: v for k, v in first.items() if k not in _OUTPUTS and "model." not in k}
        common.pop("trainer.precision", None)
        opened = [
            *_at_default(result),
            *(key for each in members for key in each if key in _DEFAULTS),
        ]
        return updated(result, common | dict.fromkeys(opened, "auto"))
    return _without_unused_limits(result)


def _completed(config: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {"format_version": 3, **config}
    result.pop("continuing", None)
    for section, keys in _LATER_KEYS.items():
        if section in result:
            result[section] = keys | result[section]
    if "data" in result:
        result["data"] = upgrade_data_section(result["data"])
    model = {key: value for key, value in config["model"].items() if key != "members"}
    result["model"] = _model_section(model)
    if "optimizer" in result:
        result.setdefault("scheduler", {"kind": "linear"})
        result.setdefault("lr_scale", 1.0)
    if "budget" in result:  # `heldout train` wrote it, and not `mix` or a user's own Trainer
        result = _LATER_JOB_KEYS | result
        if "_target_" in result.get("optimizer", {}):
            result["optimizer"] = NO_GROUPS | result["optimizer"]
        result["trainer"] = dict.fromkeys(_LATER_TRAINER_KEYS) | result["trainer"]
        result["budget"] = {key: result["budget"][key] for key in ("epochs", "steps", "minutes")}
    return result


def upgrade_data_section(data: Mapping[str, Any]) -> dict[str, Any]:
    """Keep a run's split, and score all of its held-out text, as named corpora still do."""
    if data.get("name") in ("custom", "hub"):
        sources = {name: _read_as_then(keys) for name, keys in data.get("sources", {}).items()}
        return _DATA_RULES | _read_as_then(data) | {"sources": sources}
    return {"split_version": 2, "score_repeats": False, **data, "split": None, "split_by": "auto"}


def _read_as_then(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Keep [SEP] a pattern, and a named encoding in force for files that are UTF-8."""
    result = dict(keys)
    if LITERAL_SEPARATOR.fullmatch(keys.get("separator") or ""):
        result["separator"] = f"(?:{keys['separator']})"
    if keys.get("encoding") and not keys["encoding"].lower().startswith("utf"):
        result["encoding"] += "!"
    return result


def _model_section(section: Mapping[str, Any]) -> dict[str, Any]:
    """Name all arguments of a stock net, which the config of a mixture's member did not."""
    result = upgrade_model_section(section)
    stock = (net for net in _NETS.values() if net["_target_"] == section.get("_target_"))
    return next(stock, {}) | result


def _has_trainer_limit(config: Mapping[str, Any]) -> bool:
    trainer = config.get("trainer", {})
    return bool(trainer.get("max_epochs") or trainer.get("max_steps"))


def _without_unused_limits(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the default limits of the budget, where Lightning's own took their place."""
    if not _has_trainer_limit(config):
        return config
    unused = [key for key in _at_default(config) if key in ("budget.epochs", "budget.steps")]
    return updated(config, dict.fromkeys(unused))


def _at_default(config: Mapping[str, Any]) -> list[str]:
    defaults, values = dict(_DEFAULTS), flatten(config)
    if values.get("optimizer.kind") == "adamw":
        defaults["optimizer.lr"] = 0.003
    if values.get("model._target_", "").endswith(".Pretrained"):
        defaults["budget.epochs"] = 2
    for name, net in _NETS.items():
        if values.get("model._target_", "").lower().endswith(name):
            defaults |= flatten(net, "model.")
    if "model._target_" in defaults:
        fixed = ("_target_", "mlp_ratio", "weight_dropout", "cutoffs", "_rows")
        defaults = {key: value for key, value in defaults.items() if not key.endswith(fixed)}
    else:  # a net of one's own
        defaults |= {key: 0 for key in values if key.startswith("model.") and "dropout" in key}
    return [key for key, default in defaults.items() if key in values and values[key] == default]


def plan_outputs(config: Mapping[str, Any], meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of a run's record that were in its config.yaml, or implied by it.

    Both are given as they were stored. `meta` is empty for a config.yaml that was copied alone.
    """
    if "format_version" in config or not config.keys() >= {"budget", "model"}:
        return {}
    typed, chosen = meta.get("kept", ()), meta.get("chosen") or {}
    completed = _completed(config)
    auto = {*_at_default(completed)}
    auto |= {
        key for key in chosen if key in _DEFAULTS or key.startswith(("model.", "trainer.prec"))
    }
    if config.get("init_from"):  # the net was its parent's, and only its dropout was open
        rates = {*flatten(completed["model"], "model.")} & _OPEN_DROPOUTS
        auto = {key for key in auto if not key.startswith("model.")} | rates
    if not meta.get("choices", {}).get("experiment"):
        auto.add("batch_size")
    outputs = {"auto": sorted(auto - {*typed}), "ends": config["budget"].get("ends")}
    if not meta and config["budget"].get("by_steps"):  # which only a finished run wrote
        outputs["status"] = "finished"
    if config["model"]["_target_"].endswith(".MixtureModel"):
        # A tiny text shortened the planned context, which only meta.json says.
        used = meta.get("training", {}).get("chosen", {}).get("model.context")
        shortened = {"model.context": used} if isinstance(used, int) else {}
        members = enumerate(e | shortened if "model.context" in e else e for e in _members(config))
        outputs |= {"auto": [], "member_plans": [_member_plan(config, *each) for each in members]}
    if config.get("init_from") and not config.get("continuing"):
        # With continuing=false, the order of the batches followed from the seed alone.
        outputs["continuation"] = meta.get("continuation", {}) | {"batch_seed": 0}
    return outputs


def _members(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the automatic choices for each net, of which a limit of Lightning's allowed none."""
    members = list(config["model"].get("members") or [])
    if _has_trainer_limit(config) and not (config["budget"].get("minutes") or config["init_from"]):
        members += [{}] * (len(_net_names(config)) - len(members))
    return members


def _net_names(config: Mapping[str, Any]) -> list[str]:
    if (names := config["model"]["nets"]) != "auto":
        return list(names)
    return ["lstm"] * bool(config["budget"].get("minutes")) + ["lstm", "transformer"]


def _member_plan(
    config: Mapping[str, Any], index: int, choices: Mapping[str, Any]
) -> dict[str, Any]:
    names, given = _net_names(config), config["model"]["net"]
    name = names[index % len(names)]
    net = choices.get("net") or _NETS.get(name) or {"_target_": name, "head": {"cutoffs": _CUTOFFS}}
    if "context_mixing" not in config and name == "transformer":  # they came in one release
        net = updated(net, _TRANSFORMER_WITHOUT_POINTER)
    if config["init_from"] and "net" not in choices:  # the net is its parent's
        net = {"_target_": "", "head": {}}
    else:
        own = {key: value for key, value in given.items() if key in net}
        net = _model_section(updated(net, flatten(own)))
    if net["head"].get("pointer") == "auto":  # only transformer.yaml said so
        net = updated(net, {"head.pointer": True})
    chosen = {key: value for key, value in choices.items() if key not in _OUTPUTS}
    member = updated(_completed(config) | {"model": net}, chosen)
    if member["batch_size"] == "auto":
        member["batch_size"] = min(32, max(8, 2048 // member["model"].get("context", 64)))
    return {
        "config": _without_unused_limits(member) | {"seed": config["seed"] * 64 + index},
        "auto": sorted({*_at_default(member), *chosen}),
        "chosen": chosen,
        "ends": choices.get("budget.ends"),
        "until": choices.get("until"),
    }


def upgrade_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade the dotted settings that a checkpoint or a study saved of a config."""
    sections = ("model", "budget", "trainer", "optimizer")
    own = {k: v for k, v in settings.items() if k.partition(".")[0] in sections}
    config = updated({}, own)
    config["model"] = _model_section(config["model"])
    upgraded = {"lr_scale": 1.0, **settings} | flatten(_without_unused_limits(config))
    return {key: value for key, value in upgraded.items() if key != "continuing"}


def data_rules_of(checkpoint: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return the data settings that say by which rules a checkpoint's text was split and scored."""
    saved = checkpoint["heldout"]
    return saved.get("data_rules") if "format_version" in saved else _DATA_RULES
