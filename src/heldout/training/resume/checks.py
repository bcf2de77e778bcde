"""What a `LanguageModule` checks and adjusts when it comes back from a checkpoint."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from heldout.data.tokenizers.base import Tokenizer
from heldout.nets.base import Net
from heldout.support.errors import require
from heldout.training.optim.schedules import Schedule

# Importing these runs no code but heldout's own.
_SHIPPED = ("heldout.nets.transformer.Transformer", "heldout.nets.lstm.LSTM")


def require_trusted(net: str, sections: Mapping[str, Any], trust_code: bool) -> None:
    """A checkpoint may name only classes that its reader has imported already."""
    for target in () if trust_code else (net, *_targets(sections)):
        module, _, name = target.rpartition(".")
        found = getattr(sys.modules.get(module), name, None)
        require(
            target in _SHIPPED
            or (isinstance(found, type) and issubclass(found, Net | Optimizer | LRScheduler)),
            f"This checkpoint names {target}, and loading it would run that code. If you trust "
            "it, import it first, or pass trust_code=True.",
        )


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and "_target_" in value:
        yield value["_target_"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _targets(item)


def require_same_tokenizer(saved_sha256: str | None, tokenizer: Tokenizer) -> None:
    require(
        saved_sha256 in (None, tokenizer.sha256),
        "This checkpoint was trained with another tokenizer, so its ids mean other things. Use "
        "LanguageModule.load_from_checkpoint(path), and give the DataModule module.tokenizer.",
    )


def take_new_rates(checkpoint: dict[str, Any], optimizer: Optimizer, schedule: Schedule) -> None:
    """Keep only the saved running moments. Lightning would bring back the old rates with them."""
    if "optimizer_states" not in checkpoint:  # Lightning explains that it holds weights only
        return
    saved, recipe = checkpoint["optimizer_states"][0], checkpoint["heldout"]["recipe"]
    if recipe:
        before = recipe["optimizer"].get("_target_", "MuonAdamW").rpartition(".")[2]
        require(
            before == type(optimizer).__name__,
            f"This checkpoint holds the state of {before}, which {type(optimizer).__name__} "
            "cannot go on from. Use the same optimizer, or start a new fit from its weights.",
        )
    schedule.wind_to(checkpoint["global_step"], checkpoint["heldout"]["position"]["epoch"])
    groups = optimizer.state_dict()["param_groups"]
    require(
        [each["params"] for each in saved.get("param_groups", groups)]
        == [each["params"] for each in groups],
        "The optimizer's groups of parameters differ from the checkpoint's. Leave embedding_lr, "
        "embedding_weight_decay and other_lr set or unset, as they were.",
    )
    saved["param_groups"] = groups
    checkpoint["lr_schedulers"] = [schedule.scheduler.state_dict()]
