"""Describes a live fit for the run's record: its code, and the settings of a user's own Trainer.

heldout's own code counts by a training version, so seeds still pool after a refactoring. Someone
who edits heldout's nets or optimizer to try an idea will not think of raising that number. So each
job first trains a few tiny nets, and if they learn anything else than the version says, it also
records a hash of the source.
"""

import inspect
import math
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lightning
import numpy as np
import torch

from heldout.config import OptimizerSettings
from heldout.nets.gpt2 import GPT2
from heldout.nets.llama import Llama
from heldout.nets.lstm import LSTM
from heldout.nets.network import Network
from heldout.nets.transformer import Transformer
from heldout.own_optimizer import SHARED_KEYS
from heldout.runs.code_hashes import hash_code, hash_source, name_with_hash
from heldout.runs.identity import only_monitors
from heldout.support.files import sha256
from heldout.support.importing import class_path
from heldout.training.batch_order import BatchOrder
from heldout.training.datamodule import TextDataModule
from heldout.training.loss import loss_function
from heldout.training.module import LanguageModule
from heldout.training.optimizers import UNSAVED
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
    *("heldout.training.optimizers", "heldout.training.muon"),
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

_TRAINER_KEYS = (
    *("max_epochs", "max_steps", "min_epochs", "min_steps", "val_check_interval", "precision"),
    *("check_val_every_n_epoch", "accumulate_grad_batches", "gradient_clip_val"),
    *("gradient_clip_algorithm", "limit_train_batches", "limit_val_batches", "overfit_batches"),
)


def code_files(trainer: Any, module: LanguageModule) -> dict[str, str]:
    """Return heldout's training version, and hashes of the other code that decides the result."""
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    inner = [each.matrices for each in trainer.optimizers if getattr(each, "matrices", None)]
    objects = [*module.modules(), trainer.datamodule, *trainer.optimizers, *inner, *schedulers]
    objects += [*_training_callbacks(trainer), trainer.precision_plugin]
    # A function may be set on one of them, as in place of a method.
    held = [value for each in objects for value in vars(each).values()]
    functions = [each for each in held if inspect.isroutine(each) or isinstance(each, partial)]
    parts = {type(each).__module__ for each in (*module.network.modules(), *trainer.optimizers)}
    return heldouts_code(parts) | hash_code([*map(type, objects), *functions])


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


# The settings of a user's own Trainer.


def callback_settings(trainer: Any) -> dict[str, Any]:
    """Return the `callbacks` section, before a checkpoint adds state to their attributes."""
    sections: dict[str, Any] = {}
    for each in _training_callbacks(trainer):
        name = type(each).__name__
        sections[name + f"-{len(sections)}" * (name in sections)] = _settings_of(each)
    return sections


def own_trainer_config(
    trainer: Any, module: LanguageModule, data: TextDataModule
) -> dict[str, Any]:
    """Return the config.yaml of a fit under a user's own Trainer, except its callbacks."""
    description, cap = module.model.description(), data.max_validation_tokens
    sections: dict[str, Any] = {
        "data": data.corpus.data_settings.model_dump(),
        "tokenizer": data.corpus.tokenizer_settings.model_dump(),
        "model": {"_target_": description["class"], **description["arguments"]}
        | {"head": description["head"]},
        **_optimizer_and_scheduler(trainer, module),
        "trainer": {key: getattr(trainer, key, None) for key in _TRAINER_KEYS},
        "validation": {key: module.init_arguments[key] for key in ("window", "stride")}
        | {"max_tokens": cap if cap and cap < len(data.corpus.validation) else None},
        "batch_size": data.batch_size,
        "lr_scale": module.init_arguments["lr_scale"],
        "seed": module.seed,
    }
    if loss := module.init_arguments.get("loss"):
        sections["loss"] = _settings_of(module.own_loss) if UNSAVED in str(loss) else loss
    sections |= _additions("module", module, LanguageModule(module.network, module.tokenizer))
    sections |= _additions("datamodule", data, TextDataModule(data.corpus))
    if data.context not in (None, module.network.net.context):
        sections["datamodule"] = sections.get("datamodule", {}) | {"context": data.context}
    if frozen := [name for name, p in module.network.named_parameters() if not p.requires_grad]:
        sections["frozen"] = frozen
    return sections


def _training_callbacks(trainer: Any) -> list[lightning.Callback]:
    return [each for each in trainer.callbacks if not only_monitors(class_path(type(each)))]


def _additions(name: str, given: Any, plain: Any) -> dict[str, Any]:
    """Return a section for the attributes that `given` has and the `plain` instance lacks."""
    ours = {*vars(plain), *plain.hparams, "_hparams", "_hparams_initial", "_hparams_name"}
    added = {k: v for k, v in (vars(given) | dict(given.hparams)).items() if k not in ours}
    if not (added := _as_settings(added)) and type(given) is type(plain):
        return {}
    return {name: {"_target_": class_path(type(given))} | added}


def _optimizer_and_scheduler(trainer: Any, module: LanguageModule) -> dict[str, Any]:
    given = {key: module.init_arguments[key] for key in ("optimizer", "scheduler")}
    if module.stock_schedule is not None and UNSAVED not in str(given):
        return given
    # A subclass has built them itself, or their settings hold objects such as a lambda.
    [first, *_], configs = trainer.optimizers, trainer.lr_scheduler_configs
    shared = {key: getattr(module.optimizer_settings, key) for key in SHARED_KEYS}
    groups = [_as_settings(group) for group in first.param_groups]
    optimizer = {"_target_": class_path(type(first))} | shared
    optimizer |= groups[0] if len(groups) == 1 else {"groups": dict(enumerate(groups))}
    scheduler: dict[str, Any] = {"_target_": None}
    if configs:
        scheduler = _settings_of(configs[0].scheduler) | {"interval": configs[0].interval}
    return {"optimizer": optimizer, "scheduler": scheduler}


def _settings_of(instance: object) -> dict[str, Any]:
    """Describe an object by its attributes, since its constructor's arguments are not kept."""
    of_torch = vars(torch.nn.Module()) if isinstance(instance, torch.nn.Module) else {}
    own = {key: value for key, value in vars(instance).items() if key not in of_torch}
    return {"_target_": class_path(type(instance))} | _as_settings(own)


def _as_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        if type(value) in (dict, list, tuple):
            return all(map(is_plain, value.items() if type(value) is dict else value))
        return value is None or type(value) in (bool, int, float, str)

    return {
        key: value if is_plain(value) else name_with_hash(value)
        for key, value in values.items()
        if key not in ("seed", "params", "log", "log_dict")  # Lightning sets the last two
    }
