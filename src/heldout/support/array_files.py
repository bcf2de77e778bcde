"""Writes and reads safetensors content without copying its arrays.

The library makes up to two copies of every array, which triples the memory of a large n-gram model.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# In the order in which the library lays arrays out: the widest first, so that all are aligned.
_DTYPES: dict[str, np.dtype[Any]] = {
    "I64": np.dtype("<i8"),
    "F32": np.dtype("<f4"),
    "U8": np.dtype("u1"),
}
_LENGTH_BYTES = 8


def parts_of(arrays: Mapping[str, NDArray[Any]]) -> list[memoryview]:
    """Return buffers that together are what `safetensors.numpy.save` would return."""
    dtypes, names = list(_DTYPES.values()), list(_DTYPES)
    entries, parts, offset = {}, [], 0
    for name, array in sorted(arrays.items(), key=lambda e: (dtypes.index(e[1].dtype), e[0])):
        entries[name] = {
            "dtype": names[dtypes.index(array.dtype)],
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        parts.append(array.ravel().view(np.uint8).data)
        offset += array.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)
    return [memoryview(len(header).to_bytes(_LENGTH_BYTES, "little") + header), *parts]


def views_of(content: bytes) -> dict[str, NDArray[Any]]:
    """Return the arrays in safetensors content, as read-only views of it."""
    start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES], "little")
    if start > len(content):
        raise ValueError("its header is incomplete")
    entries = dict(json.loads(bytes(content[_LENGTH_BYTES:start])))
    entries.pop("__metadata__", None)
    data = np.frombuffer(content, np.uint8, offset=start)
    if len(data) != max((entry["data_offsets"][1] for entry in entries.values()), default=0):
        raise ValueError("its size is not the one in its header")
    arrays = {}
    for name, entry in entries.items():
        own = data[slice(*entry["data_offsets"])]
        arrays[name] = own.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return arrays
