"""The largest value of every numeric setting and flag, checked before anything is allocated.

Each is far above real use. Whether a net within them fits this machine is checked elsewhere.
"""

from collections.abc import Mapping
from typing import Any

from heldout.support.errors import HeldoutError

ANY_OTHER = 10**10
LIMITS = {
    1000: ("model.layers", "model.mlp_ratio", "trainer.devices"),
    10**5: (
        *("model.width", "model.hidden", "model.heads"),
        *("trainer.num_nodes", "trainer.accumulate_grad_batches"),
    ),
    10**6: (
        *("sample_tokens", "budget.minutes", "budget.epochs", "trainer.max_epochs"),
        *("trainer.min_epochs", "data.header_row", "--header-row", "--samples"),
    ),
    10**7: ("model.context", "batch_size", "--batch-size", "tokenizer.vocab_size"),
    10**9: (
        *("model.ngram_rows", "model.word_rows", "--tokens"),
        *("budget.steps", "trainer.max_steps", "trainer.min_steps"),
    ),
    2**32 - 1: ("seed",),
    2**64: ("--seed",),
}
_BY_KEY = {key: limit for limit, keys in LIMITS.items() for key in keys}


def require_within_limits(value: Any, key: str = "") -> None:
    """Refuse a number above its key's limit, also within a list or a group of settings."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            require_within_limits(item, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list | tuple):
        for item in value:
            require_within_limits(item, key)
    elif type(value) in (int, float):
        limit = _BY_KEY.get(key.replace("model.net.", "model."), ANY_OTHER)
        # Arguments of other people's classes have meanings of their own, infinity among them.
        is_foreign = key.startswith(("callbacks.", "logger."))
        if not abs(value) <= limit and not is_foreign:
            raise HeldoutError(f"{key} must be a number up to {limit:,}, not {value}.")
