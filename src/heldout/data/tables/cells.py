"""Classifies a table's cells as empty, missing, numeric or text, and counts their words."""

import math
import re
import unicodedata
from typing import Any

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_NUMBER_OR_DATE = re.compile(
    r"[-+$€£(]?[\d\s.,:/'+%TZeE-]*\d[\s%$€£)Z]*|true|false"  # 1,234.50 or 2024-01-05T10:30Z
    rf"|(\d\d?\W+{_MONTH}|{_MONTH}\W+\d\d?)\W+\d\d[\d\s:apm]*"  # 5 January 2024
    # Mon Apr 06 22:19:45 PDT 2009
    rf"|[a-z]{{3}},? (\d\d? {_MONTH}|{_MONTH} +\d\d?) [\d ]*\d\d:\d\d[\d:]*( \S{{1,5}}){{0,2}}",
    re.IGNORECASE,
)
_MISSING_VALUE = re.compile(r"n/?a|nan|null|none|-+|#[a-z/0]+[!?]?", re.IGNORECASE)
# Thai, Chinese and Japanese put no space between words, which have about two characters.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u2e80-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]{{1,2}}|[^\s{_UNSPACED_SCRIPTS}]+")


def normalise_name(name: str) -> str:
    """Returns the form in which the names of columns and sheets are compared."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def is_empty(value: Any) -> bool:
    """Returns whether a value is blank text, null, an empty container, NaN or infinite."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and not math.isfinite(value))


def is_number_or_date(cell: str) -> bool:
    """Returns whether a cell spells a number, a date or a boolean."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell.strip()[:100]))


def is_missing_value(cell: str) -> bool:
    """Returns whether a cell is empty, or holds a placeholder such as N/A or #DIV/0!."""
    return is_empty(cell) or bool(_MISSING_VALUE.fullmatch(cell.strip()))


def count_words(cell: str) -> int:
    """Counts the words in a cell's first 1,000 characters, which tells labels from sentences."""
    return len(_WORD.findall(cell, 0, 1000))
