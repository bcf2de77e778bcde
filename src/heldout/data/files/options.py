"""The options that say how to read a file, and how a message names them."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from heldout.support.errors import require

_DELIMITER_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "bar": "|"}
ONE_COLUMN = "none"


@dataclass(frozen=True)
class ReadOptions:
    column: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_row: int | None = None  # from 1, as a spreadsheet counts. 0: there is no header
    sheet: str | None = None

    def __post_init__(self) -> None:
        mark = self.literal_delimiter
        require(
            mark in (None, ONE_COLUMN)
            or (mark and mark[1:] in ("", " ") and mark[0] not in '"\r\n'),
            f"The delimiter is one character, or comma, semicolon, tab, bar or {ONE_COLUMN} (for "
            f"one column), not {self.delimiter!r}.",
        )
        require((self.header_row or 0) >= 0, "The header's row counts from 1, and 0 means none.")

    @staticmethod
    def of(settings: Any) -> "ReadOptions":
        """From anything with these attributes."""
        return ReadOptions(*(getattr(settings, f.name) for f in dataclasses.fields(ReadOptions)))

    @property
    def literal_delimiter(self) -> str | None:
        """The delimiter as it stands in the file."""
        named = self.delimiter and self.delimiter.lower()
        return named if named == ONE_COLUMN else _DELIMITER_NAMES.get(named or "", self.delimiter)

    @property
    def for_tables(self) -> list[str]:
        """The names of those that are set and mean nothing for plain text."""
        return [k for k, v in vars(self).items() if v is not None and k != "encoding"]


def delimiter_name(mark: str) -> str:
    return next((name for name, each in _DELIMITER_NAMES.items() if each == mark), mark)


def option(**values: object) -> str:
    """Both spellings: that of `train`, and that of `eval` and `score`."""
    keys = " ".join(f"data.{key}={value}" for key, value in values.items())
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in values.items())
    return f"{keys} ({flags} for eval and score)"
