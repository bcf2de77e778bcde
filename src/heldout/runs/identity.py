"""What makes runs seeds of one experiment, and which differences between two runs matter."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from heldout.data.hf_models import PRETRAINED_NET
from heldout.data.settings import TOKENIZING_KEYS
from heldout.runs.folder import Run
from heldout.runs.migrations.record import recover_net_weights
from heldout.runs.record import RunRecord, Training, hash_of_code
from heldout.support.files import sha256
from heldout.support.schema import flatten

# The Trainer arguments that say which devices a job runs on.
PLACEMENT = ("accelerator", "devices", "num_nodes", "strategy")
# These settings say where and how a job runs, and do not change what it learns.
_INCIDENTAL = {
    *("out", "resume", "trust_code", "checkpoint_seconds", "sample_tokens", "logger", "compile"),
    *(f"trainer.{key}" for key in PLACEMENT),
    *(f"trainer.enable_{key}" for key in ("progress_bar", "checkpointing", "model_summary")),
    *(f"trainer.{key}" for key in ("profiler", "detect_anomaly", "log_every_n_steps", "benchmark")),
    *(f"trainer.{key}" for key in ("default_root_dir", "num_sanity_val_steps", "deterministic")),
    *(f"trainer.{key}" for key in ("fast_dev_run", "inference_mode", "limit_test_batches")),
    "trainer.barebones",
    "format_version",
    "context_mixing",  # --adapt's protocol names it, and the cost shows any steps that it displaced
    "choices_from",  # the choices themselves are among the settings
}
# A mixture passes these on to its nets in another form, so its own values are the ones to compare.
_OF_THE_WHOLE_MIXTURE = ("model._target_", "seed", "init_from", "budget.minutes")
_MONITORING_CALLBACKS = ("Checkpoint", "Monitor", "ProgressBar", "ModelSummary")


def compared_settings(run: Run) -> dict[str, Any]:
    """Return, by dotted key, the settings and facts that say how a run was trained.

    Runs are seeds of one experiment if these differ only in the seed. For `model=mixture`, they
    hold the values that its nets used, in a list where the nets differ.
    """
    record = run.record
    settings, facts = substantive_settings(run.config()), _training_facts(record.training)
    if record.continuation and record.continuation.parent_sha256:
        # The hash of the parent's file stays the same if its tensors are renamed on loading.
        facts["start"] = record.continuation.parent_sha256[:12]
    if not record.member_plans:
        return settings | facts
    if "members" in facts:  # the nets' settings say all that the hashes in these labels do
        facts["members"] = "+".join(each.partition("#")[0] for each in facts["members"].split("+"))
    return settings | _members_settings(run, record) | facts


def _members_settings(run: Run, record: RunRecord) -> dict[str, Any]:
    nets = merged([substantive_settings(each.config) for each in record.member_plans])
    settings = {key: each for key, each in nets.items() if key not in _OF_THE_WHOLE_MIXTURE}
    if record.status == "finished" and record.kind == "training":
        models = (each["model"] for each in run.model_description()["members"])
        ngram: dict[str, Any] = next((m["arguments"] for m in models if m["kind"] == "ngram"), {})
        settings |= {f"model.{key}": ngram.get(key) for key in ("order", "max_tokens")}
    return settings


def chosen_settings(run: Run) -> dict[str, Any]:
    """Return the values that heldout chose for a run, or for a mixture's nets."""
    record = run.record
    return record.chosen | merged([each.chosen for each in record.member_plans])


def merged(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge the settings of a mixture's members, with a list of their values where they differ."""
    result = {}
    for key in dict.fromkeys(key for each in members for key in each):
        values = [each[key] for each in members if key in each]
        result[key] = values[0] if values.count(values[0]) == len(values) else values
    return result


def _training_facts(training: Training) -> dict[str, Any]:
    resumes = (
        f"(step {each.step}, {', '.join(describe_changes(each.changes))})"
        for each in training.resumes
    )
    facts = {"code": training.code, "start": training.start, "members": training.members}
    facts |= flatten(training.code_files, "code.")
    facts |= {"trainer.precision": training.precision, "resumed": "; ".join(resumes)}
    return {key: value for key, value in facts.items() if value}


def net_weight_hashes(run: Run) -> list[str]:
    """Return a short hash of the weights of each net in a run, which may be a mixture."""
    training = run.record.training
    if training.members:
        return recover_net_weights(run) if training.net_weights is None else training.net_weights
    return [] if training.ngrams else [run.weights_sha256()[:12]]


def only_monitors(callback: str) -> bool:
    """Tell whether the callback class with this path is known not to affect training."""
    ours = callback.startswith("heldout.")  # heldout's callbacks are covered by other settings
    return ours or (callback.startswith("lightning.") and callback.endswith(_MONITORING_CALLBACKS))


def affects_training(key: str) -> bool:
    return not {key.partition(".")[0], ".".join(key.split(".")[:2])} & _INCIDENTAL


def substantive_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return, by dotted key, the settings that can change what is learned."""
    callbacks = {
        name: keys
        for name, keys in (config.get("callbacks") or {}).items()
        if keys and not only_monitors(keys["_target_"])
    }
    model = dict(config["model"])
    if model["_target_"] == PRETRAINED_NET:  # too long to show
        model["config"] = sha256(model["config"].encode())[:8]
    flat = flatten({**config, "callbacks": callbacks, "model": model})
    return {key: value for key, value in flat.items() if affects_training(key)}


def source_weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sources' weights among dotted settings. No hash of the text shows them."""
    return {
        key: value
        for key, value in settings.items()
        if key.startswith("data.sources.") and key.endswith(".weight") and value is not None
    }


def training_fingerprint(
    config: Mapping[str, Any], code_files: Mapping[str, str], splits: Mapping[str, str]
) -> dict[str, Any]:
    """Return the settings, code hashes and text hashes that are compared when a run resumes."""
    settings = substantive_settings(json.loads(json.dumps(config)))
    settings = {
        key: value
        for key, value in settings.items()
        if not key.startswith("data.") or (value and key.endswith(TOKENIZING_KEYS))
    } | source_weights(settings)
    texts = {f"text.{name}": splits[name][:8] for name in ("train", "validation") if name in splits}
    return settings | {"code": hash_of_code(code_files)} | flatten(code_files, "code.") | texts


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return [old, new] for each key that differs between two training fingerprints."""
    return {
        key: [before.get(key), now.get(key)]
        for key in {**before, **now}
        if before.get(key) != now.get(key)
        and (not key.startswith("code.") or key in before.keys() & now.keys())
    }


def invalidates_validation(changed: Mapping[str, Any]) -> bool:
    """Tell whether these changes make earlier validation losses incomparable with later ones."""
    limits = ("trainer.limit_val_batches", "trainer.overfit_batches")
    return any(key.startswith(("text.validation", "validation.", *limits)) for key in changed)


def describe_changes(changed: Mapping[str, list[Any]]) -> list[str]:
    return [f"{key}: {before} -> {now}" for key, (before, now) in changed.items()]
