"""Turns the configuration that Hydra composed into the settings of a job.

Each of these sources overrides those before it:

1. The defaults in configs/.
2. heldout's automatic choices, which replace defaults alone (see origins.py). Those for fine-tuning
   are made here. Those that depend on the text are made when a job is planned, in budget/.
3. An experiment, or a user's own YAML file.
4. A saved run: all settings of one that resumes, or the net and tokenizer of `init_from`.
5. Overrides on the command line, which the code calls "typed".

There are three exceptions. A value in a YAML file that equals the default counts as a default.
budget.minutes replaces a YAML file's budget.epochs and budget.steps. And for a tiny text,
budget/sizing.py lowers batch_size and model.context, whatever their source.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from heldout.data.hf_models import PRETRAINED_NET
from heldout.runs.folder import Run
from heldout.runs.record import flatten
from heldout.training.config import fine_tuning, saved
from heldout.training.config.choices_from import with_choices_of
from heldout.training.config.inherited_split import with_split_of
from heldout.training.config.length import changes_length, without_planned_steps
from heldout.training.config.settings import Invocation, Origins, Settings, model_kind


def resolve(
    config: dict[str, Any],
    typed: Sequence[str],
    invocation: Invocation,
    is_saved_config: bool = False,
) -> Settings:
    """Merge Hydra's configuration with any saved run's, and return the checked settings.

    `typed` holds the keys of the command-line overrides. `is_saved_config` is true for any
    --config-name but `train`, which is taken to be a run's config.yaml.
    """
    if run := saved.resumed_run(config.get("out"), config.get("resume")):
        return _resolve_resumed(run, config, typed, invocation)

    data = config.get("data", {})
    if data.get("sources") and data["name"] == "tinyshakespeare" and "data" not in typed:
        config = config | {"data": data | {"name": "custom"}}  # sources replace the default corpus
    if config.get("init_from"):
        # Every value in a saved config is deliberate, and so has to agree with the starting model.
        deliberate = list(flatten(config)) if is_saved_config else typed
        config = saved.starting_from(config, deliberate)
        if not fine_tuning.hf_model_of(config["init_from"]):
            config = with_split_of(Run.open(config["init_from"]), config, deliberate)
    if changes_length(typed):
        config = without_planned_steps(config)
    is_inherited = is_saved_config and _holds_its_choices(config)
    settings = _checked(config, invocation, Origins(frozenset(typed), is_inherited))
    is_fine_tuning = settings.init_from and settings.model["_target_"] == PRETRAINED_NET
    if is_fine_tuning and not is_saved_config:
        settings = fine_tuning.with_fine_tuning_defaults(settings)
    if settings.choices_from and not is_inherited:
        settings = with_choices_of(Run.open(settings.choices_from), settings)
    return settings


def _resolve_resumed(
    run: Run, composed: dict[str, Any], typed: Sequence[str], invocation: Invocation
) -> Settings:
    config, groups = saved.resumed_config(run, composed, typed, invocation.groups)
    meta = run.meta()
    origins = Origins(
        typed=frozenset([*typed, *meta.get("kept", [])]),
        is_inherited=_holds_its_choices(config),
        chosen={key: value for key, value in meta.get("chosen", {}).items() if key not in typed},
    )
    return _checked(config, dataclasses.replace(invocation, groups=groups), origins)


def _holds_its_choices(saved_config: dict[str, Any]) -> bool:
    """A mixture's config.yaml holds the defaults, and its nets' choices are in `model.members`."""
    return model_kind(saved_config.get("model", {})) != "mixture"


def _checked(config: dict[str, Any], invocation: Invocation, origins: Origins) -> Settings:
    loggers = saved.loggers_by_name(config.get("logger"))
    return Settings.of(config | {"logger": loggers}, invocation, origins)
