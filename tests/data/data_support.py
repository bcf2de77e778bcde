"""Writes small files and splits them, for the tests in this folder."""

from pathlib import Path

from heldout.data.settings import DataSettings
from heldout.data.texts import split_texts


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def read_splits(**settings):
    """Returns the text of each split that these data settings give."""
    return {name: split.read() for name, split in split_texts(DataSettings(**settings)).items()}
