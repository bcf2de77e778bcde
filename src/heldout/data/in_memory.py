"""Text that a program holds in memory: a list of documents, or a `datasets.Dataset`.

It is saved in the cache as a JSONL file, under a hash of its content. From there on it is a table
like any other, so it gets the same split, and a run can record it and read its test split again.
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from heldout.data.cache import cached_file
from heldout.data.hub import by_split_name
from heldout.data.reading.chats import is_chat
from heldout.data.reading.records import Record
from heldout.data.reading.sources import Records
from heldout.data.settings import DataSettings
from heldout.support import schema
from heldout.support.errors import require

_FILE_NAME = "in-memory.jsonl"  # which is also the corpus's name in results


def is_in_memory(data: object) -> bool:
    """Return whether `data` is records, or splits of records, and not a name or data settings."""
    if isinstance(data, Mapping):
        return bool(data) and "path" not in data and all(map(_is_records, data.values()))
    return _is_records(data)


def settings_for(data: Any, **keys: Any) -> DataSettings:
    """Save text that `is_in_memory`, and return the data settings that read it.

    `keys` are more data settings, such as `column` and `split`.
    """
    splits = by_split_name(data, "The data") if isinstance(data, Mapping) else {"train": data}
    column = keys.pop("column", None)
    places = {
        "path" if name == "train" else name: str(_saved(records, column, f"The {name} data"))
        for name, records in splits.items()
    }
    for key in keys.keys() & places:
        require(keys[key] is None, f"The data in memory takes the place of {key}. Leave that out.")
    return schema.build(DataSettings, keys | places, "data.").with_absolute_paths()


def _is_records(data: object) -> bool:
    # `datasets` takes a second to import, and whoever has a Dataset has done so.
    dataset = getattr(sys.modules.get("datasets"), "Dataset", Sequence)
    return isinstance(data, Sequence | dataset) and not isinstance(data, str | bytes)


def _saved(records: Iterable[Any], column: str | None, name: str) -> Path:
    require(
        not records or not all(isinstance(e, str | Path) and os.path.isfile(e) for e in records),
        f'{name} is a list of files, not of documents. To read them, pass {{"path": [...]}}.',
    )
    rows = (_saved_row(e) for e in Records(lambda: records, name, column).records() if e.text)
    lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows)
    path = cached_file(_FILE_NAME, map(str.encode, lines))
    require(path.stat().st_size, f"{name} holds no text. Give it some strings, or name its column.")
    return path


def _saved_row(record: Record) -> dict[str, Any]:
    if is_chat(record.value):  # it stays one, since a chat model reads it through its template
        return {"text": record.value, "tools": record.row.get("tools")}
    return {"text": record.text}
