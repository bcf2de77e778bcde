"""What a table's cell holds: nothing, a figure, a label or a sentence."""

import math
import re
import unicodedata
from typing import Any

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_FIGURE = re.compile(
    r"[-+$€£(]?[\d\s.,:/'+%TZeE-]*\d[\s%$€£)Z]*|true|false"
    rf"|(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?)\W+\d\d[\d\s:apm]*"
    rf"|[a-z]{{3}},? (\d\d? {_MONTH}|{_MONTH} +\d\d?) [\d ]*\d\d:\d\d[\d:]*( \S{{1,5}}){{0,2}}",
    re.IGNORECASE,
)
_NO_VALUE = re.compile(r"n/?a|nan|null|none|-+|#[a-z/0]+[!?]?", re.IGNORECASE)  # also #DIV/0!
# Thai, Chinese and Japanese put no space between words, which have about two characters.
_UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]+")


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and not math.isfinite(value))


def is_figure(cell: str) -> bool:
    """A number, date or truth value."""
    return bool(_FIGURE.fullmatch(cell.strip()[:100]))


def says_nothing(cell: str) -> bool:
    """Empty, or what a spreadsheet shows where a figure is missing."""
    return is_empty(cell) or bool(_NO_VALUE.fullmatch(cell.strip()))


def words_in(cell: str) -> int:
    return len(_WORD.findall(cell, 0, 1000))
