"""What a `LanguageModule` checks before it loads a checkpoint."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from heldout.data.tokenizers.base import Tokenizer
from heldout.support.errors import HeldoutError, require
from heldout.support.user_code import changed_files

# Importing these runs no code but heldout's own.
_SHIPPED = ("heldout.nets.transformer.Transformer", "heldout.nets.lstm.LSTM")


def require_trusted(
    network: Mapping[str, Any], sections: Mapping[str, Any], trust_code: bool
) -> None:
    """Refuse a checkpoint that names a class which the user has not imported already."""
    targets = network["class"], *_targets(network["arguments"]), *_targets(sections)
    for target in () if trust_code else targets:
        module, _, name = target.rpartition(".")
        found = getattr(sys.modules.get(module), name, None)
        require(
            target in _SHIPPED
            or (isinstance(found, type) and issubclass(found, Module | Optimizer | LRScheduler)),
            f"This checkpoint names {target}, and loading it would run that code. If you trust "
            "it, import it first, or pass trust_code=True.",
        )
    if not trust_code and (changed := changed_files(network.get("code", {}))):
        raise HeldoutError(
            f"This checkpoint was trained with another version of {', '.join(changed)}. Pass "
            "trust_code=True to run its own copy of that code, or network= to use yours."
        )


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_target_" in value:
        yield value["_target_"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets(item)


def require_same_tokenizer(saved: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    require(
        saved.get("tokenizer_sha256") in (None, tokenizer.sha256)
        and saved.get("tokenizer_rules_sha256") in (None, tokenizer.rules_sha256),
        "This checkpoint was trained with another tokenizer, so its ids mean other things. Use "
        "LanguageModule.load_from_checkpoint(path), and give the DataModule module.tokenizer.",
    )
