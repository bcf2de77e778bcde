"""Decides the length of training, the regularisation and the learning rates. Start at `plan`.

Only settings that say `auto` are filled in. Nothing here reads a clock or a run, so the same
arguments give the same plan. The size of the net and of its batches comes from sizing.py.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from heldout import sizing
from heldout.config import AUTO, LEARNING_RATES, OPTIMIZER_NAMES, Config, Values, defaults_in
from heldout.data.corpus import Corpus
from heldout.own_optimizer import group_values, with_open_groups
from heldout.support.schema import flatten

if TYPE_CHECKING:
    from heldout.nets.base import Net


@dataclass(frozen=True)
class Plan:
    """What a job trains. `config` becomes its config.yaml, and the rest goes into its record."""

    config: Config
    auto: list[str] = field(default_factory=list)  # the keys that heldout filled in
    chosen: Values = field(default_factory=dict)  # those of them that did not get the usual value
    # With a time budget: a [from_step, last_step] pair for each time that the last step was set.
    ends: list[list[int]] | None = None


@dataclass(frozen=True)
class Parent:
    """What a plan needs to know of the trained net that it starts from."""

    values: Values  # its settings; only those of the net are known if its own run is gone
    auto: Collection[str] = ()  # the keys among them that heldout filled in
    tokens: int = 0  # that it and its ancestors were trained on
    epochs: float = 0  # that they were trained on the new run's text
    has_other_text: bool = False


def plan(
    config: Config,
    corpus: Corpus,
    ranks: int = 1,
    parent: Parent | None = None,
    sized: Config | None = None,
    expected_steps: int | None = None,
) -> Plan:
    """Plan the training of one net.

    A time budget passes the config that it has `sized` (see budget.py), and the steps that it
    expects. A run that only trainer.max_time ends passes those steps too, for its regularisation.
    """
    request, tokens = sizing.with_open_keys(config), len(corpus.train)
    requested = config.values() | request.values()

    is_timed = sized is not None
    sized = sized or _size_for_length(request, corpus, ranks, parent, expected_steps)
    sized = sizing.fitted_to_text(sized, request, corpus, ranks)
    config = _with_length(sized, tokens)
    steps = min(filter(None, [step_limit(config, tokens), expected_steps]), default=0)

    usual = _usual_values(config)
    is_saved_plan = not request.open_keys()  # which must come through unchanged
    if not is_saved_plan:
        stock = _optimizer_values({"kind": "adamw"}, config.net_class(), corpus.tokenizer.size)
        config = config.filled(group_values(config.optimizer, stock))
        config = _with_regularisation(config, corpus, parent, steps)
        per_step = tokens_per_step(config)
        is_grown = is_timed and ranks > 1 and request.batch_size == AUTO
        factor = max(1, per_step / sizing.GPU_BATCH) ** _RATE_EXPONENT if is_grown else 1
        config = _with_learning_rates(config, corpus, parent, steps * per_step, factor)
        config = config.filled({key: usual[key] for key in config.open_keys() if key in usual})
        # Every argument of the net is named, so that no later change of a default reaches this run.
        network = config.meta_network()
        head = {} if network.net.gives_logits else {"head": dict(vars(network.head_settings))}
        config = config.with_values({"model": config.model | network.arguments | head})

    changed = {k: v for k, v in config.values().items() if v != requested.get(k, v)}
    return Plan(
        config,
        auto=[key for key in changed if requested[key] == AUTO],
        chosen={k: v for k, v in changed.items() if v is not None and v != usual.get(k)},
        ends=[[0, steps]] if is_timed and steps else None,
    )


def _usual_values(config: Config) -> Values:
    """Return what each `auto` comes to, unless the net, the text or the length calls for more."""
    return {
        "model.head.pointer": not config.net_class().recurrent,
        **sizing.constructor_defaults(config.net_class()),
        **(_usual_optimizer(config.optimizer) if "kind" in config.optimizer else _ANY_OPTIMIZER),
        "batch_size": sizing.default_batch_size(config.context()),
        "budget.epochs": _USUAL_EPOCHS,
        "budget.steps": _USUAL_STEPS,
        "lr_scale": 1.0,
        "trainer.val_check_interval": None,  # after each epoch
        "validation.max_tokens": sizing.VALIDATION_TOKENS,
    }


def sizes_for_budget(
    config: Config, corpus: Corpus, ranks: int, parent: Parent | None, on_gpu: bool
) -> Iterable[tuple[float, Config]]:
    # A long validation text is scored whole only once, at the end.
    sample = 200_000 if len(corpus.validation) > 500_000 else sizing.VALIDATION_TOKENS
    config = sizing.with_open_keys(config).filled({"validation.max_tokens": sample})
    most_tokens = (limits(config)[0] or _most_epochs(config)) * len(corpus.train)
    sizes = sizing.growing(config, corpus, ranks, on_gpu, most_tokens)
    if not config.init_from:
        return sizes
    # A trained net keeps its size, and only GPUs or several ranks call for a larger batch.
    own = _size_for_length(config, corpus, ranks, parent)
    sizes = sizes if on_gpu or ranks > 1 else iter(())
    return [(0, own), *(e for e in sizes if e[1].sequences_per_step > own.sequences_per_step)]


def _size_for_length(
    config: Config,
    corpus: Corpus,
    ranks: int,
    parent: Parent | None,
    expected_steps: int | None = None,
) -> Config:
    """Take the usual size, or the one for a short text if that is then read many times."""
    if config.init_from:
        batch_size = parent.values.get("batch_size") if parent else None
        has_other_text = bool(parent and parent.has_other_text)
        return sizing.for_trained_net(config, corpus, ranks, batch_size, has_other_text)
    if _epochs_for(tokens := len(corpus.train)) > _USUAL_EPOCHS:
        small = sizing.for_short_text(config, corpus, ranks)
        steps = step_limit(_with_length(small, tokens), tokens) or expected_steps or 0
        if steps > _USUAL_EPOCHS * steps_per_epoch(tokens, tokens_per_step(small)):
            return small
    return sizing.usual(config, ranks)


# The length of training.

_USUAL_EPOCHS, _USUAL_STEPS = 4, 4500  # at most about ten minutes on two CPU cores
_MOST_EPOCHS = 40  # more gain a single net next to nothing
_FINE_TUNING_EPOCHS, _MOST_FINE_TUNING_EPOCHS = 2, 3  # a pretrained model soon memorises a text


def limits(config: Config) -> tuple[int | None, int | None]:
    """Return the limits on epochs and on optimizer steps. Training ends at the first of them.

    They are trainer.max_epochs and max_steps if either is set, or else budget.epochs and steps.
    """
    epochs, steps = (None if limit == AUTO else limit for limit in config.length)
    return epochs, steps


def _with_length(config: Config, tokens: int) -> Config:
    """Set the limits that are `auto`. If the user wrote any, heldout adds none of its own."""
    is_fine_tuning = config.net_class().gives_logits
    # Lightning's -1, which means no limit, counts as written too.
    if any(limits(config)) or config.trainer.max_epochs or config.trainer.max_steps:
        epochs, steps = None, None
    elif config.budget.minutes:  # the clock usually ends training well before this
        epochs, steps = (
            None,
            _most_epochs(config) * steps_per_epoch(tokens, tokens_per_step(config)),
        )
    elif config.init_from:
        epochs, steps = _FINE_TUNING_EPOCHS if is_fine_tuning else _USUAL_EPOCHS, _USUAL_STEPS
    else:
        epochs, steps = _epochs_for(tokens), _USUAL_STEPS
    return config.filled({"budget.epochs": epochs, "budget.steps": steps})


def _most_epochs(config: Config) -> int:
    return _MOST_FINE_TUNING_EPOCHS if config.net_class().gives_logits else _MOST_EPOCHS


def _epochs_for(tokens: int) -> int:
    """A short text is read until about 1.2 million tokens have been trained on."""
    return max(_USUAL_EPOCHS, min(_MOST_EPOCHS, 1_200_000 // tokens))


def step_limit(config: Config, tokens: int) -> int | None:
    """Return the optimizer steps that the limits allow, or None if only a clock ends training."""
    epochs, steps = limits(config)
    per_epoch = steps_per_epoch(tokens, tokens_per_step(config))
    if cap := config.trainer.limit_train_batches:  # a count or a fraction; it shortens each epoch
        batches = cap / config.trainer.accumulate_grad_batches
        per_epoch = min(per_epoch, math.ceil(batches if isinstance(cap, int) else cap * per_epoch))
    return min(filter(None, [steps, epochs and epochs * per_epoch]), default=None)


def tokens_per_step(config: Config) -> int:
    return config.sequences_per_step * config.context()


def steps_per_epoch(tokens: int, step_tokens: int) -> int:
    return max(1, tokens // step_tokens)


# Regularisation. Each table gives dropout rates from the number of epochs on that calls for them,
# for a small vocabulary such as characters, or for a large one. _DROPOUTS names its columns.

_DROPOUTS = {
    "transformer": ("ngram_dropout", "input_dropout", "embedding_dropout", "head.dropout"),
    "lstm": ("dropout", "input_dropout", "embedding_dropout"),
    "standard": ("dropout",),  # Llama and GPT-2
}
_RATES: dict[tuple[str, str], dict[float, tuple[float, ...]]] = {
    ("transformer", "small"): {
        3: (0.2, 0, 0, 0),
        7: (0.3, 0.05, 0, 0.05),
        12: (0.45, 0.1, 0, 0.1),
        24: (0.6, 0.15, 0.03, 0.15),
    },
    ("transformer", "large"): {
        2: (0, 0.1, 0, 0.1),
        5: (0, 0.2, 0.04, 0.15),
        12: (0, 0.3, 0.1, 0.25),
        24: (0, 0.4, 0.15, 0.3),
    },
    ("lstm", "small"): {6: (0.05, 0.05, 0.01), 8: (0.1, 0.1, 0.02), 20: (0.2, 0.2, 0.04)},
    ("lstm", "large"): {
        2: (0.05, 0.05, 0.01),
        3.5: (0.15, 0.15, 0.03),
        8: (0.25, 0.25, 0.05),
        14: (0.35, 0.35, 0.07),
        24: (0.45, 0.45, 0.09),
    },
    ("standard", "small"): {7: (0.05,), 12: (0.1,), 24: (0.2,)},
    ("standard", "large"): {3: (0.1,), 12: (0.2,), 24: (0.3,)},
}
_WEIGHT_DECAY, _EMBEDDING_DECAY = "optimizer.weight_decay", "optimizer.embedding_weight_decay"
# From 3 epochs on, weights decay by about the same fraction in each epoch, however few its steps.
# These are the weight decay times the steps in an epoch. Hashed tables need far more.
_DECAY_PER_EPOCH, _TABLES_PER_EPOCH = {_WEIGHT_DECAY: 20, _EMBEDDING_DECAY: 50}, 250
_MOST_DECAY = {_WEIGHT_DECAY: 0.8, _EMBEDDING_DECAY: 2.0}
_DROPOUT_FOR_TINY_TEXT, _DECAY_FOR_TINY_TEXT = 0.2, 0.45  # for a transformer, at _MOST_EPOCHS


def _with_regularisation(
    config: Config, corpus: Corpus, parent: Parent | None, steps: int
) -> Config:
    """Choose dropout and weight decay by the number of times that the net reads the text."""
    net_class, vocab_size, tokens = config.net_class(), corpus.tokenizer.size, len(corpus.train)
    if net_class.gives_logits:  # a pretrained model keeps its own dropout
        return config
    epoch_steps = steps_per_epoch(tokens, tokens_per_step(config))
    epochs = steps / epoch_steps + (parent.epochs if parent else 0)

    # In many epochs, the hashed tables memorise a short text. The transformer's dropout on them
    # delays that, and the LSTM has none.
    least_tokens = 400_000 if net_class.recurrent else sizing.TINY_TEXT
    if epochs >= 8 and tokens < least_tokens and not (parent or sizing.is_large(vocab_size)):
        config = config.filled({"model.ngram_rows": 0, "model.word_rows": 0})
    embedding = config.meta_network(vocab_size).net.embedding
    has_tables = any(getattr(embedding, name, None) is not None for name in ("ngrams", "words"))

    kind = _kind_of(net_class, vocab_size)
    keys, levels = _DROPOUTS[kind[0]], _RATES[kind]
    values: Values = {}
    if reached := [since for since in levels if epochs >= since]:
        values = flatten(dict(zip(keys, levels[max(reached)], strict=True)), "model.")
    if not has_tables:
        values.pop("model.ngram_dropout", None)

    tuned = _optimizer_values(config.optimizer, net_class, vocab_size)
    values |= {key: tuned[key] for key in (_WEIGHT_DECAY, _EMBEDDING_DECAY)}
    uses_muon = config.optimizer.get("kind") == "muon"  # the decays below were tuned with it
    if uses_muon and epochs >= 3:
        per_epoch = _DECAY_PER_EPOCH | ({_EMBEDDING_DECAY: _TABLES_PER_EPOCH} if has_tables else {})
        for key, most in _MOST_DECAY.items():
            values[key] = round(max(values[key], min(most, per_epoch[key] / epoch_steps)), 2)
    if tokens < sizing.TINY_TEXT and epochs >= _MOST_EPOCHS and kind[0] == "transformer":
        values["model.dropout"] = _DROPOUT_FOR_TINY_TEXT
        values |= {_WEIGHT_DECAY: _DECAY_FOR_TINY_TEXT} if uses_muon else {}

    if parent:  # what its user wrote holds, and what heldout chose for it can only rise
        for key, value in _inherited(config, parent).items():
            if key.endswith(("dropout", "weight_decay")) and key in config.open_keys():
                values[key] = max(value, values.get(key, 0)) if key in parent.auto else value
    return config.filled({key: float(value) for key, value in values.items()})


# Learning rates. These are the peaks, which training/schedules.py warms up to and then decays.

# Where Muon does better with other values than the usual ones, by net and by vocabulary.
_FOR_LARGE_VOCABULARY = {"embedding_lr": 0.02, "other_lr": 0.01, "epsilon": 3e-5}
_MUON: dict[tuple[str, str], dict[str, float]] = {
    ("transformer", "large"): _FOR_LARGE_VOCABULARY | {"embedding_weight_decay": 0.1},
    ("standard", "large"): _FOR_LARGE_VOCABULARY | {"embedding_weight_decay": 0.1},
    ("lstm", "small"): {"embedding_lr": 0.01, "other_lr": 0.01, "epsilon": 1e-10}
    | {"embedding_weight_decay": 0.5},
    ("lstm", "large"): _FOR_LARGE_VOCABULARY
    | {"weight_decay": 0.03, "embedding_weight_decay": 0.06},
}
# pythia-70m gains most at about this rate on a short text, and gets worse at 5 times it.
_FINE_TUNING_LR, _FINE_TUNING_MUON_LR = 1e-5, 1e-4
# For a trained net: (least ratio of new to earlier training tokens, lr_scale) pairs. Returning to
# the full learning rate undoes the parent's decay, and a short run has no time to win that back.
# The levels are few, so that timed seeds get the same one.
_LR_SCALES = ((0, 0.1), (0.1, 0.2), (0.4, 0.4), (2.5, 0.5))
_LR_SCALE_FOR_NEW_TEXT = 0.6  # there is more to learn, and less to lose
_RATE_EXPONENT = 0.2  # the best rates grow with this power of the batch: scripts/benchmark_batch.py
_ANY_OPTIMIZER = {"optimizer.decay_share": 0.7}


def _usual_optimizer(section: Mapping[str, Any]) -> Values:
    return {
        "optimizer.lr": 0.003 if section.get("kind") == "adamw" else 0.02,
        "optimizer.embedding_lr": 0.015,
        "optimizer.other_lr": 0.02,
        "optimizer.epsilon": 1e-5,
        "optimizer.weight_decay": 0.05,
        "optimizer.embedding_weight_decay": 0.3,
    } | _ANY_OPTIMIZER


def _optimizer_values(section: Mapping[str, Any], net: "type[Net]", vocab_size: int) -> Values:
    """Return the optimizer's settings for this kind of net and vocabulary, at any length."""
    uses_muon, tuned = section.get("kind") == "muon", dict[str, float]()
    if net.gives_logits:  # the rates for training from scratch would wipe out what it knows
        other_lr = (
            _FINE_TUNING_LR if uses_muon or section.get("lr", AUTO) == AUTO else section["lr"]
        )
        tuned = {"lr": _FINE_TUNING_MUON_LR if uses_muon else _FINE_TUNING_LR}
        tuned |= {"embedding_lr": other_lr, "other_lr": other_lr, "epsilon": 1e-8}
        tuned |= {"weight_decay": 0.01, "embedding_weight_decay": 0.01}
    elif uses_muon:
        tuned = _MUON.get(_kind_of(net, vocab_size), {})
    return _usual_optimizer(section) | flatten(tuned, "optimizer.")


def _with_learning_rates(
    config: Config, corpus: Corpus, parent: Parent | None, new_tokens: int, factor: float
) -> Config:
    """A new net gets `factor` times the peaks above, and a trained one a part of its parent's."""
    values = _optimizer_values(config.optimizer, config.net_class(), corpus.tokenizer.size)
    if not parent or config.net_class().gives_logits:
        return config.filled(values if config.init_from else values | _scaled(values, factor))

    values |= _inherited(config, parent)
    if "lr_scale" not in parent.auto:  # its user has tuned the rates, so start from those
        values |= _scaled(values, parent.values.get("lr_scale", 1))
    ratio = new_tokens / parent.tokens if new_tokens and parent.tokens else 1.0
    scale = max(level for least, level in _LR_SCALES if ratio >= least)
    scale = _LR_SCALE_FOR_NEW_TEXT if parent.has_other_text else scale
    if set(LEARNING_RATES) <= set(config.open_keys()):
        values["lr_scale"] = scale
    elif config.lr_scale == AUTO:  # lr_scale would change the rates that the user wrote too
        values |= _scaled(values, scale)
    # A trained net gains nothing from a plateau, so its rate falls from the start.
    values["optimizer.decay_share"] = 1.0 if config.scheduler.get("kind") == "linear" else 0.7
    return config.filled(values)


def optimizer_for(section: Mapping[str, Any], net: "type[Net]", vocab_size: int) -> dict[str, Any]:
    """Complete an `optimizer` section, as the command does for a new net and a short run."""
    own = {} if "_target_" in section and "kind" not in section else defaults_in("optimizer/muon")
    section = with_open_groups(defaults_in("train")["optimizer"] | own | dict(section))
    values = _optimizer_values(section, net, vocab_size)
    values |= group_values(section, _optimizer_values({"kind": "adamw"}, net, vocab_size))
    return {k: values.get(f"optimizer.{k}", v) if v == AUTO else v for k, v in section.items()}


def _inherited(config: Config, parent: Parent) -> Values:
    """Return the settings of the parent's net, and of its optimizer if that is of the same kind."""
    ours = config.values()
    is_same = "kind" in config.optimizer and all(
        ours.get(key) == parent.values.get(key) for key in OPTIMIZER_NAMES
    )
    sections = ("model.", "optimizer.") if is_same else ("model.",)
    return {k: v for k, v in parent.values.items() if k.startswith(sections) and v is not None}


def _scaled(values: Values, factor: float) -> Values:
    return {key: float(f"{factor * values[key]:.4g}") for key in LEARNING_RATES}


def _kind_of(net: "type[Net]", vocab_size: int) -> tuple[str, str]:
    kind = "lstm" if net.recurrent else "standard" if net.family else "transformer"
    return kind, "large" if sizing.is_large(vocab_size) else "small"
