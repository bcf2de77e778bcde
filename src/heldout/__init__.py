"""heldout: small language models, and a perplexity that can be trusted.

These names are the public API (docs/python.md). Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heldout.support.errors import HeldoutError

if TYPE_CHECKING:
    from heldout.api import Model, compare, load, study, train
    from heldout.nets.base import Net
    from heldout.nets.lstm import LSTM
    from heldout.nets.network import Network
    from heldout.nets.transformer import MLP, Attention, RotaryEmbedding, Transformer
    from heldout.training.datamodule import TextDataModule
    from heldout.training.module import LanguageModule
    from heldout.training.run_writer import RunWriter

__all__ = [
    "LSTM",
    "MLP",
    "Attention",
    "HeldoutError",
    "LanguageModule",
    "Model",
    "Net",
    "Network",
    "RotaryEmbedding",
    "RunWriter",
    "TextDataModule",
    "Transformer",
    "compare",
    "load",
    "study",
    "train",
]

# Imported on first use, since most of them bring in torch or Lightning.
_MODULES = {
    "load": "api",
    "train": "api",
    "study": "api",
    "compare": "api",
    "Model": "api",
    "Net": "nets.base",
    "Network": "nets.network",
    "LSTM": "nets.lstm",
    "Transformer": "nets.transformer",
    "Attention": "nets.transformer",
    "MLP": "nets.transformer",
    "RotaryEmbedding": "nets.transformer",
    "TextDataModule": "training.datamodule",
    "LanguageModule": "training.module",
    "RunWriter": "training.run_writer",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'heldout' has no attribute {name!r}")
    return getattr(import_module(f"heldout.{_MODULES[name]}"), name)
