"""Reads the defaults from the YAML files in configs/, so that Python needs no copy of them."""

import copy
from functools import cache
from pathlib import Path
from typing import Any

DEFAULT_NET = "transformer"  # its file supplies the context and the head where a net has none
DEFAULT_DATA = "tinyshakespeare"


def config_folder() -> Path:
    """Return the folder of YAML files: the copy in an installed wheel, or else the checkout's."""
    package = Path(__file__).resolve().parents[2]
    return package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"


def defaults_in(name: str) -> dict[str, Any]:
    """Return the settings of one file, such as "train" or "optimizer/adamw"."""
    return copy.deepcopy(_read(config_folder() / f"{name}.yaml"))


def optimizer_defaults(kind: str = "muon") -> dict[str, Any]:
    """Return the whole `optimizer` section, part of which is in train.yaml."""
    return dict(defaults_in("train")["optimizer"]) | defaults_in(f"optimizer/{kind}")


@cache
def _read(path: Path) -> dict[str, Any]:
    from omegaconf import OmegaConf  # PyYAML alone would read 3e-4 as a string

    content: Any = OmegaConf.to_container(OmegaConf.load(path))
    inherited: dict[str, Any] = {}
    for base in content.pop("defaults", []):
        if isinstance(base, str) and base != "_self_":  # another file of the same group
            inherited |= _read(path.with_stem(base))
    return inherited | dict(content)
