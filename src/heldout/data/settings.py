"""Which text to use, and how to split it."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from heldout.data.files.finding import expand_home
from heldout.data.files.options import ReadOptions
from heldout.data.files.pipes import cached_copy
from heldout.data.reading.sources import compile_separator
from heldout.support.errors import require


@dataclass(frozen=True)
class DataSettings:
    """The `data` section of a configuration. configs/data/custom.yaml describes its keys."""

    name: Literal[
        "tinyshakespeare", "wikitext-2", "wikitext-2-raw", "ptb", "python-docs", "custom", "hub"
    ] = "custom"
    path: str | None = None
    validation: str | None = None
    test: str | None = None
    split: Sequence[float] = (0.9, 0.1)
    split_by: Literal["contiguous", "document", "line", "sentence"] = "contiguous"
    separator: str | None = None
    column: str | None = None
    encoding: str | None = None
    dataset: str | None = None
    configuration: str | None = None
    revision: str | None = None
    shuffle: bool = False
    delimiter: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    special_tokens: bool = False
    end_token: bool = False

    def __post_init__(self) -> None:
        ratios = list(self.split)
        require(
            len(ratios) in (2, 3) and min(ratios) > 0 and math.isclose(sum(ratios), 1),
            "data.split must be two or three ratios above 0 that sum to 1, such as [0.9,0.1] or "
            f"[0.8,0.1,0.1]. {ratios} sums to {sum(ratios):g}.",
        )
        require(self.name != "custom" or self.path, "data=custom needs data.path=FILE.")
        require(self.name != "hub" or self.dataset, "data=hub needs data.dataset=OWNER/NAME.")
        usable = {"split", "split_by", "separator", "column", "shuffle"}
        usable = {
            "custom": usable | {"path", "validation", "test", *vars(ReadOptions.of(self))},
            "hub": usable | {"dataset", "configuration", "revision"},
        }.get(self.name, set()) | {"special_tokens", "end_token"}
        for field in dataclasses.fields(self)[1:]:
            value = tuple(ratios) if field.name == "split" else getattr(self, field.name)
            require(
                field.name in usable or value == field.default,
                f"data.{field.name} does not apply to data={self.name}. For your own text, use "
                "data=custom data.path=FILE.",
            )
        if self.separator is not None:
            compile_separator(self.separator)
            require(self.split_by == "document", "data.separator needs data.split_by=document.")

    @property
    def label(self) -> str:
        if self.name == "python-docs":
            return "Python's documentation (pydoc_data.topics)"
        return self.dataset or (Path(self.path).name if self.path else self.name)

    def with_absolute_paths(self) -> "DataSettings":
        """Return these settings with absolute paths, and with a saved copy in place of a pipe."""

        def absolute(location: str | None) -> str | None:
            if location is None:
                return None
            if location == "-" or Path(location).is_fifo():
                return str(cached_copy(location, ReadOptions.of(self)).absolute())
            return str(expand_home(location).absolute())

        local = self.dataset is not None and expand_home(self.dataset).exists()
        return dataclasses.replace(
            self,
            path=absolute(self.path),
            validation=absolute(self.validation),
            test=absolute(self.test),
            dataset=absolute(self.dataset) if local else self.dataset,
        )
