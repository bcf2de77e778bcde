# TEMPORARY: for jobs/neural.py
# ruff: noqa
from heldout.runs.folder import Run
from heldout.training import checkpoints


def read_checkpoint(path):
    return checkpoints.read_checkpoint(Run(path.parents[1]))


class AtomicCheckpointIO(checkpoints.CheckpointIO):
    def __init__(self, read=None):
        self._read = read

    def load_checkpoint(self, path, *_, **__):
        from pathlib import Path

        return self._read(Path(path))
