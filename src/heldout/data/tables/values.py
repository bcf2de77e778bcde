"""Turns one value of a record into text. The value is a string, a number or a chat."""

from collections import Counter
from typing import Any

from heldout.data.tables.cells import is_empty, is_number_or_date
from heldout.support.errors import log

# A chat is a list of turns, and a turn's content is a string or a list of parts.
_SPEAKER_KEYS = {"role", "from"}
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_METADATA_KEYS = {*_SPEAKER_KEYS, "type", "name", "id", "tool_call_id"}
_TOOL_CALL_KEYS = {"tool_calls", "function_call"}


class NotText(Exception):
    """A value cannot be read as text. The message says what it holds, and the fix."""


def text_of(value: Any, skipped_keys: Counter[str]) -> str:
    """Returns a value as text, in which a chat has one line for each turn.

    The keys of a chat whose data is left out, such as tool calls, are counted in `skipped_keys`.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(map(_is_turn, value)):
        return _content_text(value, skipped_keys)
    if isinstance(value, list | dict | bytes):
        raise NotText(
            f"holds {type(value).__name__} data, not text. Name a column of text, or a key inside "
            "this one, as in meta.body. For records inside a record, take them out first, as "
            "`jq -c '.data[]'` does."
        )
    return str(value)


def warn_of_skipped_keys(name: str, skipped_keys: Counter[str]) -> None:
    if skipped_keys:
        log.warning(
            "%s: only the content of each chat turn is read. These keys were left out: %s.",
            name,
            ", ".join(f"{key!r} ({count})" for key, count in skipped_keys.most_common(10)),
        )


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint({*_SPEAKER_KEYS, "type"})


def _content_text(content: Any, skipped_keys: Counter[str]) -> str:
    if isinstance(content, dict):
        return _turn_text(content, skipped_keys)
    if not isinstance(content, list):
        return text_of(content, skipped_keys)
    lines = [_content_text(each, skipped_keys) for each in content if not is_empty(each)]
    return "\n".join(line.removesuffix("\n") for line in lines if line)


def _turn_text(turn: dict[str, Any], skipped_keys: Counter[str]) -> str:
    """Returns the text of a turn, or of one part of a turn's content."""
    # Parquet gives every turn every key, so the content is under the first that is not empty.
    content_key = next((key for key in _CONTENT_KEYS if not is_empty(turn.get(key))), None)
    # Beside a content, a number or a date only describes the turn. Without one it may be the turn.
    unread = [
        key
        for key, value in turn.items()
        if key != content_key and key not in _METADATA_KEYS and not is_empty(value)
        if content_key is None or _may_hold_text(value)
    ]
    has_known_key = turn.keys() & {*_CONTENT_KEYS, *_TOOL_CALL_KEYS}
    if unread and turn.keys() & _SPEAKER_KEYS and not has_known_key:
        raise NotText(
            f"has a chat turn with {', '.join(map(repr, unread[:5]))} and no 'content'. Rename "
            "the key that holds the turn's text to 'content'."
        )
    skipped_keys.update(unread)
    return _content_text(turn[content_key], skipped_keys) if content_key else ""


def _may_hold_text(value: Any) -> bool:
    return (
        not is_number_or_date(value) if isinstance(value, str) else isinstance(value, list | dict)
    )
