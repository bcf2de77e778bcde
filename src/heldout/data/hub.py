"""Loads data sets from the Hugging Face Hub, through `datasets`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from heldout.data import web
from heldout.data.tables.records import records_of
from heldout.support.errors import HeldoutError, require

_HUB_SPLIT_NAMES = {
    "train": ("train",),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test",),
}


@dataclass(frozen=True)
class HubSplit:
    """One split of a Hub data set, as a source of text in which each record is a document."""

    dataset: Any = field(repr=False)
    name: str
    column: str | None
    is_one_text: bool = False

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(Path(each["filename"]) for each in self.dataset.cache_files)

    def parts(self) -> Iterator[Iterable[str]]:
        records = records_of(self._rows(), self._rows(), self.column, self.name)
        return ([record.text] for record in records if record.text)

    def _rows(self) -> Iterator[tuple[str, dict[str, Any]]]:
        rows = (
            dict(zip(batch, values, strict=True))
            for batch in self.dataset.iter(batch_size=256)
            for values in zip(*batch.values(), strict=True)
        )
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def is_reachable() -> bool:
    """Returns whether the Hub responds. Without this check, `load_dataset` retries for minutes."""
    offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    return not offline and web.is_reachable(os.environ.get("HF_ENDPOINT", "https://huggingface.co"))


def load(name: str, configuration: str | None, revision: str | None = None) -> Any:
    """Loads all splits of a data set from a folder, the Hub, or offline from a past download."""
    offline = not Path(name).exists() and not is_reachable()

    import datasets
    from huggingface_hub import constants

    saved_flags = datasets.config.HF_HUB_OFFLINE, constants.HF_HUB_OFFLINE
    if offline:
        datasets.config.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE = True
    try:
        return datasets.load_dataset(name, configuration, revision=revision)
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
) -> dict[str, HubSplit]:
    """Returns the splits of a data set under the names train, validation and test."""
    loaded = by_split_name(load(name, configuration, revision), name)
    return {split: HubSplit(each, f"{name} ({split})", column) for split, each in loaded.items()}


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
