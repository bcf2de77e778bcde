"""Turns a chat into text: by a chat model's template, or else with a line for each turn.

A chat is a list of turns, and a turn's content is a string or a list of parts.
"""

import json
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from heldout.data.reading.text import normalise
from heldout.support.errors import HeldoutError, require

Chat = list[dict[str, Any]]

_SPEAKER_KEYS = {"role", "from"}
_CONTENT_KEYS = ("content", "value", "text", "parts", "message")
_METADATA_KEYS = {*_SPEAKER_KEYS, "type", "name", "id", "tool_call_id"}
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # of ShareGPT and Gemini


class RenderedChat(str):
    """A chat as a template wrote it. It is scored whole, and gets no final newline."""


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or (isinstance(value, float) and not math.isfinite(value))


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, Mapping) and turn.keys() & {*_SPEAKER_KEYS, "type"} for turn in value
    )


def rendered(
    chat: Chat,
    template: str,
    skipped_keys: Counter[str],
    as_prompt: bool = False,
    tools: Any = None,
) -> RenderedChat:
    """Applies a `Tokenizer.chat_template`. A prompt ends where the assistant's answer begins."""
    from transformers.utils.chat_template_utils import render_jinja_template

    messages = []
    for turn in chat:
        turn = turn["message"] if isinstance(turn.get("message"), dict) else turn
        role = str(turn.get("role") or turn.get("from") or turn.get("type"))
        content = _lines_of(turn[key], skipped_keys) if (key := _content_key(turn)) else ""
        # The template may use any other key, such as tool_calls. Parquet gives absent ones as None.
        others = {k: v for k, v in turn.items() if v is not None and k not in _CONTENT_KEYS}
        messages.append(others | {"role": _ROLES.get(role, role), "content": content})
    try:
        [text], _ = render_jinja_template(
            [messages], tools or None, add_generation_prompt=as_prompt, **json.loads(template)
        )
    except Exception as error:  # a template may raise anything
        raise HeldoutError(f"The model's chat template refuses this chat: {error}") from None
    return RenderedChat(normalise(text, final_newline=False))


def plain_text(value: Any, skipped_keys: Counter[str]) -> str:
    """Returns a value as text. A chat has a line for each turn, whose unread keys are counted."""
    if not isinstance(value, list | dict | bytes):
        return str(value)
    require(
        is_chat(value),
        f"The column holds {type(value).__name__} data, not text. Name a column of text, or a key "
        "inside this one, as in meta.body. Take out nested records first, as `jq -c .data[]` does.",
    )
    return _lines_of(value, skipped_keys)


def _lines_of(item: Any, skipped_keys: Counter[str]) -> str:
    """Returns the text of a chat, of a turn, or of a part of a turn's content."""
    if isinstance(item, list):
        lines = [_lines_of(each, skipped_keys) for each in item if not is_empty(each)]
        return "\n".join(line.removesuffix("\n") for line in lines if line)
    if not isinstance(item, dict):
        return plain_text(item, skipped_keys)
    content_key = _content_key(item)
    skipped_keys.update(key for key in _unread_keys(item) if key != content_key)
    return _lines_of(item[content_key], skipped_keys) if content_key else ""


def _content_key(item: Mapping[str, Any]) -> str | None:
    has_known_key = item.keys() & {*_CONTENT_KEYS, "tool_calls", "function_call"}
    if item.keys() & _SPEAKER_KEYS and not has_known_key and (unread := _unread_keys(item)):
        raise HeldoutError(f"A chat's turn has {unread[:5]}. Rename its text's key to 'content'.")
    # Parquet gives every turn every key, so the content is under the first that is not empty.
    return next((key for key in _CONTENT_KEYS if not is_empty(item.get(key))), None)


def _unread_keys(item: Mapping[str, Any]) -> list[str]:
    return [key for key, value in item.items() if key not in _METADATA_KEYS and not is_empty(value)]
