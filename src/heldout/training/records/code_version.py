"""The version of heldout's own training code, which every run records.

That code counts by a number and not a hash, so seeds still pool after a refactoring. Someone
who edits heldout's nets or optimizer to try an idea will not think of raising that number. So each
job first trains a few tiny nets, and if they learn anything else than the version says, it also
records a hash of the source.
"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from heldout.config import OptimizerSettings
from heldout.nets.gpt2 import GPT2
from heldout.nets.llama import Llama
from heldout.nets.lstm import LSTM
from heldout.nets.network import Network
from heldout.nets.transformer import Transformer
from heldout.runs.code_hashes import hash_source
from heldout.support.files import sha256
from heldout.training.batches import BatchOrder
from heldout.training.loss import loss_function
from heldout.training.schedules import FitLength, make_schedule

# Raise this whenever the same settings and seed come to learn other weights.
TRAINING_VERSION = 1
# What `probe` gives at that version. tests/runs/test_training_version.py prints any new values.
PROBE_RESULT = (
    *(1.900242, 9.183057, 13, 2.272067, 5.384368, 9),
    *(2.05712, 6.259883, 13, 2.039745, 5.53032, 14),
)
_TOLERANCE = 1e-5  # relative; processors draw initial weights that differ in the last bit

_PACKAGE = Path(__file__).parents[2]
# The version stands for these modules. A net or optimizer that is added beside them has a hash.
_BUILT_IN = {
    *(f"heldout.nets.{name}" for name in ("transformer", "lstm", "llama", "gpt2", "pretrained")),
    *(f"heldout.nets.{name}" for name in ("decoder", "layers", "embedding", "head", "network")),
    *(f"heldout.nets.{name}" for name in ("pointer", "fused", "tensors")),
    "heldout.training.optimizers",
}

_VOCABULARY, _CONTEXT, _STEPS = 12, 6, 3
_ALL_NETS: dict[str, Any] = {"width": 8, "layers": 1, "context": _CONTEXT, "dropout": 0.1}
_TABLES = {"ngram_rows": 8, "input_dropout": 0.1, "embedding_dropout": 0.1}
_NETS: dict[Any, dict[str, Any]] = {
    Transformer: _TABLES | {"heads": 2, "mlp_ratio": 2, "word_rows": 8, "ngram_dropout": 0.1},
    LSTM: _TABLES | {"hidden": 8, "weight_dropout": 0.1},
    Llama: {"heads": 2, "kv_heads": 1, "qk_norm": True},
    GPT2: {"heads": 2, "post_norm": True},
}
_OPTIMIZER = {
    **{"kind": "muon", "lr": 0.2, "embedding_lr": 0.1, "other_lr": 0.05, "momentum": 0.9},
    **{"beta2": 0.95, "epsilon": 1e-3, "weight_decay": 0.1, "embedding_weight_decay": 0.2},
    **{"warmup_steps": 1, "decay_share": 0.7, "average": 0.0},
    **{"activation_penalty": 0.1, "temporal_penalty": 0.1},
}


@cache
def training_version() -> str:
    """Return the version, followed by a hash of the source if that learns something else."""
    try:
        is_edited = not np.allclose(probe(), PROBE_RESULT, _TOLERANCE, atol=0)
    except Exception:  # edited code may not run on these tiny nets at all
        is_edited = True
    if not is_edited:
        return str(TRAINING_VERSION)
    paths = [*_PACKAGE.glob("nets/**/*.py"), *_PACKAGE.glob("training/**/*.py")]
    hashes = sorted(hash_source(path.read_bytes()) for path in paths)
    return f"{TRAINING_VERSION}+{sha256(''.join(hashes).encode())[:8]}"


def heldouts_code(modules: Iterable[str]) -> dict[str, str]:
    """Return the training version, and a hash of each of `modules` that was added to heldout."""
    added = {name for name in modules if name.startswith("heldout.")} - _BUILT_IN
    paths = {name: _PACKAGE.parent / f"{name.replace('.', '/')}.py" for name in sorted(added)}
    hashes = {name: hash_source(p.read_bytes()) for name, p in paths.items() if p.is_file()}
    return {"heldout": training_version()} | hashes


@torch.enable_grad()
def probe() -> list[float]:
    """Train a tiny net of each kind on the CPU, and leave torch's random state alone."""
    # Setting a default device slows every operation.
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.random.fork_rng(devices=[]), on_cpu, patch("torch.nn.functional.dropout", _dropout):
        torch.default_generator.manual_seed(0)
        return [number for net in _NETS for number in _train_briefly(net)]


def _dropout(x: torch.Tensor, p: float, training: bool = True, *_: Any) -> torch.Tensor:
    """Draw the same masks on every processor. torch's own depend on whether it has MKL."""
    return x * (torch.rand(x.shape) >= p) / (1 - p) if training else x


def _train_briefly(net: Any) -> tuple[float, ...]:
    """Return the last loss, the norm of the weights, and the number of the net's settings.

    That number shows an edit behind a new setting, which these steps would not turn on.
    """
    head = {"cutoffs": [4], "dropout": 0.1, "tied": False, "pointer": net is Transformer}
    # float64 is beyond the reach of a user's settings for faster float32 products.
    network = Network(net, _VOCABULARY, head, **_ALL_NETS, **_NETS[net]).double()
    text = np.arange(60) ** 2 // 7 % _VOCABULARY
    order = BatchOrder(len(text), _CONTEXT, 3, sequential=network.net.recurrent, seed=[0])
    length = FitLength(_STEPS, _STEPS)
    scheduler = make_schedule(network, length, _OPTIMIZER, {"kind": "linear"}).scheduler
    loss_of, settings = loss_function(network, compile=False), OptimizerSettings.of(_OPTIMIZER)
    for starts in order.starts(epoch=0):
        tokens = text[order.advance(starts[:, None], np.arange(_CONTEXT + 1))]  # [3, context + 1]
        loss, penalty, _ = loss_of(network, settings, torch.from_numpy(tokens), None)
        (loss + penalty).backward()
        scheduler.optimizer.step()
        scheduler.optimizer.zero_grad()
        scheduler.step()
    norm = math.hypot(*(float(each.detach().norm()) for each in network.parameters()))
    return loss.item(), norm, len(network.arguments)
