"""Decides where the value of a setting came from, and so whether heldout may choose another."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from heldout.runs.record import flatten
from heldout.training.config.defaults import DEFAULT_NET, defaults_in, optimizer_defaults
from heldout.training.config.settings import Overrides, Settings


class Origin(Enum):
    TYPED = auto()  # on the command line
    INHERITED = auto()  # from a saved run
    CHOSEN = auto()  # by heldout, for this text or this time budget
    CONFIG_FILE = auto()  # from an experiment or a user's YAML file, if it differs from the default
    DEFAULT = auto()


def origin_of(settings: Settings, key: str, net_config: str = DEFAULT_NET) -> Origin:
    """Return where the value of a dotted key came from.

    `net_config` names the file in configs/model that holds the defaults for `model.` keys.
    """
    origins = settings.origins
    # An override such as model.head={tied:true} sets every key below it, but model=lstm does not.
    sections = tuple(f"{typed}." for typed in origins.typed if "." in typed)
    if key in origins.typed or key.startswith(sections):
        return Origin.TYPED
    if key in origins.chosen:
        return Origin.CHOSEN
    if origins.is_inherited:
        return Origin.INHERITED
    values = flatten(settings.to_config())
    if key not in values or values[key] in _default_values(settings, key, net_config):
        return Origin.DEFAULT
    return Origin.CONFIG_FILE


def left_at_default(
    settings: Settings, choices: Mapping[str, Any], net_config: str = DEFAULT_NET
) -> Overrides:
    """Return those of the `choices` that would replace nothing but a default."""
    return {
        key: value
        for key, value in choices.items()
        if origin_of(settings, key, net_config) is Origin.DEFAULT
    }


def _default_values(settings: Settings, key: str, net_config: str) -> list[Any]:
    section = key.partition(".")[0]
    if section == "optimizer":
        # optimizer=adamw has defaults of its own, and optimizer.kind=adamw keeps Muon's.
        kinds = ["muon"] if key == "optimizer.kind" else ["muon", settings.optimizer.get("kind")]
        candidates = [{section: optimizer_defaults(kind)} for kind in kinds if kind]
    elif option := {"model": net_config, "trainer": "default", "data": "custom"}.get(section):
        candidates = [{section: defaults_in(f"{section}/{option}")}]
    else:
        candidates = [defaults_in("train")]
    return [flat[key] for flat in map(flatten, candidates) if key in flat]
