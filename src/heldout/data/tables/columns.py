"""Finds the column that holds a table's text, and the text in one of its values."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from heldout.data.files.options import option
from heldout.data.tables.cells import fold, is_empty, is_figure, says_nothing, words_in
from heldout.support.errors import HeldoutError, require

Row = Mapping[str, Any]

ABSENT: Any = object()
_ENOUGH_VALUES = 200
_LABEL_WORDS, _RECORDS_OF_LABELS = 3, 20_000


def look_up(row: Row, name: str) -> Any:
    """In any letter case. `meta.body` is a key of that name, or else `body` inside `meta`."""
    if name in row:
        return row[name]
    wanted = fold(name)
    for key, value in row.items():
        if fold(key) == wanted:
            return value
    for key, value in row.items():
        if wanted.startswith(fold(key) + ".") and isinstance(value, dict | None):
            found = value and look_up(value, name.split(".", key.count(".") + 1)[-1])
            if found is not ABSENT and value != {}:
                return found
    return ABSENT


def text_of(value: Any) -> str | None:
    """A chat gives a line for each turn. None where the value is no kind of text."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        return None if isinstance(value, dict | bytes) else str(value)
    if not all(isinstance(turn, dict) for turn in value):
        return None
    # A turn has "content", or in ShareGPT's form "value". Content may be parts with a "text".
    keys = ("content", "value", "text")
    if not all({"role", "from", "type"} & turn.keys() for turn in value):
        return None
    said = (next((turn[key] for key in keys if key in turn), None) for turn in value)
    lines = [text_of(each) for each in said if not is_empty(each)]
    return None if None in lines else "\n".join(e.removesuffix("\n") for e in lines if e)


def require_columns(
    rows: Iterable[Row], wanted: Collection[str], name: str, is_text: bool = True
) -> None:
    """Reads on until each has been seen."""
    missing, seen = list(wanted), dict[str, None]()
    for row in rows:
        if not (missing := [each for each in missing if look_up(row, each) is ABSENT]):
            return
        if len(seen) < _ENOUGH_VALUES:
            seen |= dict.fromkeys(key for key, _ in _leaves(row))
    if seen:
        fix = None if is_text else "Give one of these to --keep or --prefix-column."
        raise HeldoutError(_which(f"{name} has no column {missing[0]!r}", seen, fix))


def choose_column(rows: Iterable[Row], name: str, taken: Collection[str] = ()) -> str | None:
    """None for a table with no records. `taken` are columns with another purpose."""
    seen, left_out = dict[str, None](), set(map(fold, taken))
    values, wordy, words = Counter[str](), Counter[str](), Counter[str]()

    def lengths() -> dict[str, float]:
        """The mean words of each column in which at least half of the values are no figures."""
        return {k: words[k] / wordy[k] for k in values if 2 * wordy[k] >= values[k]}

    for count, row in enumerate(rows, 1):
        leaves = {key: value for key, value in _leaves(row) if fold(key) not in left_out}
        usual = sorted((key for key in leaves if fold(key) == "text"), key=lambda k: k != "text")
        usual += [k for k, v in leaves.items() if fold(k) == "messages" and isinstance(v, list)]
        if usual:
            return usual[0]
        seen |= dict.fromkeys(leaves)
        for key, value in leaves.items():
            if values[key] < _ENOUGH_VALUES and not _is_missing(value):
                values[key] += 1
                if isinstance(value, list) or (isinstance(value, str) and not is_figure(value)):
                    wordy[key] += 1
                    words[key] += words_in(text_of(value) or str(value))
        # With mere labels so far, the text may lie in a column that is still empty or absent.
        found = lengths() if count % _ENOUGH_VALUES == 0 else {}
        is_complete = len(values) == len(seen) and count >= _RECORDS_OF_LABELS
        if found and (is_complete or max(found.values()) > _LABEL_WORDS):
            break
    if not seen:
        return None
    found = lengths()
    ranked = sorted({fold(key): key for key in reversed(found)}.values(), key=found.__getitem__)
    require(ranked, _which(f"{name} holds no text: each column is empty or has figures", seen))
    named = (key for key in seen if not key.startswith("unnamed "))
    empty = [key for key in named if not any(f"{e}.".startswith(f"{key}.") for e in values)]
    if empty and found[ranked[-1]] == 1:
        raise HeldoutError(_which(f"{name} holds no text in {empty[0]!r}, and mere labels", seen))
    if len(ranked) > 1:
        label, longest = found[ranked[-2]], found[ranked[-1]]
        is_clear = label <= _LABEL_WORDS <= longest and 2 * label <= longest
        require(is_clear, _which(f"{name} has no single column of text", seen))
    require(
        not ranked[-1].startswith("unnamed "),
        f"{name} has its text in a column with no name, as under a header of two rows.\nName the "
        f"row that has its name with {option(header_row='N')}, or the column with "
        f"{option(column='NAME')}. Its columns: {', '.join(map(repr, seen))}.",
    )
    return ranked[-1]


def _is_missing(value: Any) -> bool:
    return says_nothing(value) if isinstance(value, str) else is_empty(value)


def _leaves(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _which(problem: str, columns: Iterable[str], fix: str | None = None) -> str:
    fix = fix or f"Name the text's with {option(column='NAME')}."
    return f"{problem}. Its columns: {', '.join(map(repr, columns))}.\n{fix}"
