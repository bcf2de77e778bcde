"""Writes checkpoints atomically, and reads them without unpickling any object."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from heldout.support import files
from heldout.support.errors import HeldoutError


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (PermissionError, MemoryError):  # the file may well be whole
        raise
    except Exception as error:  # torch raises a different kind for each way to be damaged
        raise HeldoutError(
            f"{path} is damaged, or a callback put more than tensors and plain values in it "
            f"({type(error).__name__}). Copy it again, or delete it to train from the start."
        ) from None


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces Lightning's writer, which is not atomic and ignores a missing permission."""

    def __init__(self, read: Callable[[Path], dict[str, Any]] = read_checkpoint) -> None:
        self._read = read

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        if "://" in str(path):
            super().save_checkpoint(checkpoint, path)
            return
        buffer = io.BytesIO()  # torch.save to a file hides a full disk behind its own error
        torch.save(checkpoint, buffer)
        with files.atomic(Path(path)) as file:
            file.write(buffer.getbuffer())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return self._read(Path(path))
