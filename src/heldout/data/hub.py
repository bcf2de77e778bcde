"""The Hugging Face Hub: whether it answers, and its data sets."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from heldout.data.reading.sources import Records
from heldout.support.errors import HeldoutError, require

_SECONDS_TO_ANSWER = 10
_HUB_SPLIT_NAMES = {
    "train": ("train",),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}


@cache
def is_reachable() -> bool:
    """Return whether the Hub answers its client. If not, the client is to use its offline mode.

    Left to find that out by itself, the client tries each missing file for 23 seconds where
    connections are refused, and for six minutes behind a firewall that drops them.
    """
    from huggingface_hub import constants, get_session

    # The client reads this only when it is imported, and a notebook may set it later.
    if os.environ.get("HF_HUB_OFFLINE", "").upper() in constants.ENV_VARS_TRUE_VALUES:
        return False
    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # its classes of errors change with the client's version
            get_session().head(constants.ENDPOINT, timeout=_SECONDS_TO_ANSWER)
            answered.set()  # even by an error such as 503, which the client retries

    # A socket's timeout leaves out the DNS look-up, and starts anew for each of a host's addresses.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_ANSWER)
    return answered.is_set()


def load(name: str, configuration: str | None, revision: str | None = None) -> Any:
    """Load all splits of a data set from a folder, the Hub, or offline from a past download."""
    offline = not Path(name).exists() and not is_reachable()

    import datasets
    from huggingface_hub import constants

    saved_flags = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    if offline:
        datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        # Its files identify its text in heldout's cache, and a data set in memory has none.
        return datasets.load_dataset(name, configuration, revision=revision, keep_in_memory=False)
    except Exception as error:  # datasets has no common base class for its errors
        cause = "the Hub cannot be reached and there is no cached copy" if offline else error
        raise HeldoutError(
            f"Could not load the data set {name}: {cause}\nCheck data.dataset, "
            "data.configuration and data.revision, or download its files and use data=custom."
        ) from None
    finally:
        datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE = saved_flags


def hub_splits(
    name: str, configuration: str | None, revision: str | None, column: str | None
) -> dict[str, Records]:
    """Return the splits of a data set under the names train, validation and test."""
    loaded = by_split_name(load(name, configuration, revision), name)
    return {
        split: Records(
            partial(_rows, dataset),
            f"{name} ({split})",
            column,
            files=tuple(Path(each["filename"]) for each in dataset.cache_files),
        )
        for split, dataset in loaded.items()
    }


def by_split_name(splits: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return a data set's splits under the names train, validation and test."""
    found = {
        split: splits[synonym]
        for split, synonyms in _HUB_SPLIT_NAMES.items()
        for synonym in reversed(synonyms)
        if synonym in splits
    }
    require("train" in found, f"{name} has no train split, only {', '.join(splits)}.")
    return found


def _rows(dataset: Any) -> Iterator[dict[str, Any]]:
    for batch in dataset.iter(batch_size=256):  # several times faster than a row at a time
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))
