"""The options that say how to read a file, and their spelling in error messages."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from heldout.support.errors import require

_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|"}
ONE_COLUMN = "none"  # the delimiter of a table that has a single column


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None  # counted from 1, as in a spreadsheet; 0 means no header
    sheet: str | None = None

    def __post_init__(self) -> None:
        given = self.literal_delimiter
        require(
            given in (None, ONE_COLUMN)
            or (given and given[1:] in ("", " ") and given[0] not in '"\r\n'),
            f"The delimiter is one character, or comma, semicolon, tab, bar or {ONE_COLUMN} (for "
            f"one column), not {self.delimiter!r}.",
        )
        require(
            (self.header_row or 0) >= 0,
            "The header's row cannot be negative. Count rows from 1, or give 0 if there is no "
            "header.",
        )

    @staticmethod
    def of(settings: Any) -> "ReadOptions":
        """Takes the options from the data settings, or from parsed command-line arguments."""
        return ReadOptions(*(getattr(settings, f.name) for f in dataclasses.fields(ReadOptions)))

    @property
    def literal_delimiter(self) -> str | None:
        """The delimiter as it stands in the file, such as "," for `comma`."""
        named = self.delimiter and self.delimiter.lower()
        return named if named == ONE_COLUMN else _DELIMITER_NAMES.get(named or "", self.delimiter)

    @property
    def table_options(self) -> list[str]:
        """The names of the options that are set and apply only to tables."""
        return [k for k, v in vars(self).items() if v is not None and k != "encoding"]


def delimiter_name(delimiter: str) -> str:
    return next((name for name, each in _DELIMITER_NAMES.items() if each == delimiter), delimiter)


def option(**values: object) -> str:
    """Spells options for a message, both as overrides of `train` and as flags of `eval`."""
    keys = " ".join(f"data.{key}={value}" for key, value in values.items())
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
    return f"{keys} ({flags} for eval and score)"
