"""heldout: small language models, and a perplexity that can be trusted.

These names are the public API (docs/python.md). Everything else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from heldout.support.errors import HeldoutError

if TYPE_CHECKING:
    from heldout.api import Model, attempt, compare, load, study, train
    from heldout.nets.base import Net
    from heldout.nets.gpt2 import GPT2
    from heldout.nets.layers import MLP, Attention, Block, RotaryEmbedding
    from heldout.nets.llama import Llama
    from heldout.nets.lstm import LSTM
    from heldout.nets.network import Network
    from heldout.nets.transformer import Transformer
    from heldout.training.datamodule import TextDataModule
    from heldout.training.module import LanguageModule
    from heldout.training.records.run_writer import RunWriter

__all__ = [
    "GPT2",
    "LSTM",
    "MLP",
    "Attention",
    "Block",
    "HeldoutError",
    "LanguageModule",
    "Llama",
    "Model",
    "Net",
    "Network",
    "RotaryEmbedding",
    "RunWriter",
    "TextDataModule",
    "Transformer",
    "attempt",
    "compare",
    "load",
    "study",
    "train",
]

# Imported on first use, since most of them bring in torch or Lightning.
_MODULES = {
    "api": ("Model", "attempt", "compare", "load", "study", "train"),
    "nets.base": ("Net",),
    "nets.gpt2": ("GPT2",),
    "nets.layers": ("MLP", "Attention", "Block", "RotaryEmbedding"),
    "nets.llama": ("Llama",),
    "nets.lstm": ("LSTM",),
    "nets.network": ("Network",),
    "nets.transformer": ("Transformer",),
    "training.datamodule": ("TextDataModule",),
    "training.module": ("LanguageModule",),
    "training.records.run_writer": ("RunWriter",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"heldout.{module}"), name)
    raise AttributeError(f"module 'heldout' has no attribute {name!r}")
