"""heldout's automatic choices of size, regularisation and length, which replace only defaults.

Sizes and dropout come from the presets of the net's class (nets/presets.py). The batch size, the
length of training and the weight decay are chosen alike for every net, with or without presets.
"""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch

from heldout.analysis.formatting import settings_text
from heldout.data.corpus import Corpus
from heldout.nets.base import Net
from heldout.nets.network import Network
from heldout.nets.presets import LSTM_PRESETS, TRANSFORMER_PRESETS
from heldout.runs.record import flatten
from heldout.support import machine, schema
from heldout.support.errors import log
from heldout.training.config.defaults import DEFAULT_NET, defaults_in, optimizer_defaults
from heldout.training.config.origins import Origin, left_at_default, origin_of
from heldout.training.config.settings import Overrides, Settings

MAX_EPOCHS = 40  # more epochs gain a single net next to nothing
_LARGE_VOCABULARY = 512
_TINY_TEXT_TOKENS, _MEMORISED_TEXT_TOKENS = 40_000, 400_000
# On a short text, a run with the default budget trains on about this many tokens.
_SHORT_TEXT_TRAINING_TOKENS = 1_200_000
# The smallest batch has this many sequences, or fewer if those would exceed this many tokens.
_SMALLEST_BATCH, _SMALLEST_BATCH_TOKENS = 16, 1024
# A mixture's n-gram: its order, and the seconds and bytes that it takes for each training token.
# Both are about twice what English takes, since a text with more distinct n-grams takes more.
_CHARACTER_NGRAM, _WORD_NGRAM = (7, 0.25e-6, 40), (4, 1.5e-6, 200)


def announce(heading: str, choices: Overrides) -> None:
    hidden = ("budget.ends", "budget.steps", "budget.by_steps")  # the clock decides the steps
    if shown := {k: v for k, v in choices.items() if v is not None and k not in hidden}:
        log.info("%s: %s", heading, settings_text(shown))


def without_time_budget(settings: Settings, net_class: type[Net], corpus: Corpus) -> Overrides:
    """Choose the regularisation, and for a short text also more epochs and smaller batches."""
    tokens, length = len(corpus.train), settings.length
    epochs_origin = origin_of(settings, "budget.epochs")
    has_other_length = (
        length.is_from_trainer
        or length.max_time
        or origin_of(settings, "budget.steps") is Origin.TYPED
        or epochs_origin not in (Origin.DEFAULT, Origin.TYPED)
    )
    if settings.init_from or has_other_length or not length.epochs:
        return {}

    default_epochs = defaults_in("train")["budget"]["epochs"] or MAX_EPOCHS
    suited_epochs = min(MAX_EPOCHS, _SHORT_TEXT_TRAINING_TOKENS // tokens)
    epochs, choices = length.epochs, Overrides()
    if epochs_origin is Origin.DEFAULT:
        epochs = max(epochs, suited_epochs)
    if min(epochs, suited_epochs) > default_epochs:
        choices = left_at_default(settings, {"budget.epochs": epochs})
        choices |= _sizes_for_short_text(settings, net_class, corpus)

    sized = settings.with_values(choices)
    sequences = sized.sequences_per_batch * settings.trainer.accumulate_grad_batches
    steps_per_epoch = max(1, tokens // (sequences * _context(sized, net_class)))
    steps = sized.length.step_limit(steps_per_epoch) or 0
    choices |= regularisation(settings, net_class, corpus, steps / steps_per_epoch, steps_per_epoch)
    return choices


def _sizes_for_short_text(settings: Settings, net_class: type[Net], corpus: Corpus) -> Overrides:
    sizes, is_tiny = Overrides(), len(corpus.train) < _TINY_TEXT_TOKENS
    if net_class.presets and _has_large_vocabulary(corpus):
        sizes["model.head.tied"] = True
    if is_tiny:
        sizes |= {"model.width": 64} if net_class.presets else {}
        if not (settings.validation.window or settings.validation.stride):
            # A pointer has more to copy from in a longer window.
            sizes["model.context"] = 64 if _meta_network(settings, net_class).head.pointer else 32
    sizes = _with_attention_heads(settings, net_class, _applicable(settings, net_class, sizes))
    context = _context(settings.with_values(sizes), net_class)
    batch_size = _smallest_batch(context, _SMALLEST_BATCH_TOKENS // (2 if is_tiny else 1))
    return sizes | _applicable(settings, net_class, {"batch_size": batch_size})


def candidate_sizes(
    settings: Settings, net_class: type[Net], corpus: Corpus
) -> Iterator[tuple[float, Overrides]]:
    """Yield ever larger sizes, each with the number of training tokens that it needs.

    A net with no presets keeps its own size, and takes the batch sizes of the shipped net that is
    most like it.
    """
    if settings.init_from:  # trained weights keep their size
        yield 0, {}
        return
    presets = net_class.presets or (LSTM_PRESETS if net_class.recurrent else TRANSFORMER_PRESETS)
    previous = None
    for millions_of_tokens, values in presets.sizes.items():
        size: Overrides = dict(zip(presets.size_keys, values, strict=True))
        tokens_per_step = size.pop("batch_size") * size["model.context"]
        if not net_class.presets:
            size = {}
        elif _has_large_vocabulary(corpus):
            size["model.head.tied"] = True
        size = _with_attention_heads(settings, net_class, _applicable(settings, net_class, size))
        context = _context(settings.with_values(size), net_class)
        batch_size = min(max(1, tokens_per_step // context), largest_batch(corpus, context))
        size |= _applicable(settings, net_class, {"batch_size": batch_size})
        if size != previous:
            yield millions_of_tokens * 1e6, size
        previous = size


def largest_batch(corpus: Corpus, context: int) -> int:
    """Return the largest batch size that leaves an epoch a hundred steps or more."""
    return max(_smallest_batch(context), len(corpus.train) // (100 * context))


def _smallest_batch(context: int, most_tokens: int = _SMALLEST_BATCH_TOKENS) -> int:
    return max(1, min(_SMALLEST_BATCH, most_tokens // context))


def regularisation(
    settings: Settings, net_class: type[Net], corpus: Corpus, epochs: float, steps_per_epoch: int
) -> Overrides:
    """Choose dropout and weight decay for this many epochs."""
    has_words, choices = _has_large_vocabulary(corpus), Overrides()
    optimizer: dict[str, float] = {}
    has_ngram_table = False
    if presets := net_class.presets:
        levels = presets.dropouts_for_words if has_words else presets.dropouts
        if reached := [since for since in levels if epochs >= since]:
            rates = zip(presets.dropout_keys, levels[max(reached)], strict=True)
            choices |= {key: rate for key, rate in rates if rate}
        optimizer |= presets.optimizer_for_words if has_words else presets.optimizer
        # In many epochs, the hashed tables memorise a short text. Their own dropout delays that.
        can_drop = "ngram_dropout" in _arguments(settings, net_class)
        least_tokens = _TINY_TEXT_TOKENS if can_drop else _MEMORISED_TEXT_TOKENS
        is_memorised = epochs >= 8 and len(corpus.train) < least_tokens
        has_ngram_table = not (has_words or is_memorised)
        if is_memorised and not has_words:
            choices |= {"model.ngram_rows": 0, "model.word_rows": 0}
            choices.pop("model.ngram_dropout", None)
    if epochs >= 3:
        # Weights should decay by about the same fraction in each epoch, however few its steps.
        decays = {
            "weight_decay": min(0.8, 20 / steps_per_epoch),
            "embedding_weight_decay": min(2.0, (250 if has_ngram_table else 50) / steps_per_epoch),
        }
        usual = optimizer_defaults() | optimizer
        optimizer |= {key: round(max(usual[key], decay), 2) for key, decay in decays.items()}
    choices |= flatten(optimizer, "optimizer.")
    if presets and len(corpus.train) < _TINY_TEXT_TOKENS and epochs >= MAX_EPOCHS:
        choices |= presets.for_tiny_text
    return _applicable(settings, net_class, choices)


def ngram_settings(corpus: Corpus, minutes: float | None) -> dict[str, Any]:
    """Choose a mixture's n-gram, which gets at most a tenth of the time and half of the memory."""
    order, seconds_per_token, bytes_per_token = (
        _WORD_NGRAM if _has_large_vocabulary(corpus) else _CHARACTER_NGRAM
    )
    in_time = 0.1 * 60 * (minutes or math.inf) / seconds_per_token
    max_tokens = int(min(in_time, 0.5 * machine.memory_bytes() / bytes_per_token))
    return {"order": order, "max_tokens": max_tokens if max_tokens < len(corpus.train) else None}


def _has_large_vocabulary(corpus: Corpus) -> bool:
    """Tell whether the vocabulary is large, as it is for words, BPE or Chinese characters."""
    return corpus.tokenizer.size > _LARGE_VOCABULARY


def _meta_network(settings: Settings, net_class: type[Net]) -> Network:
    with torch.device("meta"):
        return Network(net_class, 256, **settings.model_arguments)


def _context(settings: Settings, net_class: type[Net]) -> int:
    return _meta_network(settings, net_class).net.context


def _arguments(settings: Settings, net_class: type[Net]) -> dict[str, Any]:
    """Return the value of each argument that the net takes: the settings', or else its own."""
    parameters = schema.parameters_of(net_class).values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    named = inspect.signature(net_class).parameters.keys() | settings.model.keys()
    if passed_on := defaults.keys() - named:  # by **kwargs, which the subclass may have changed
        used = _meta_network(settings, net_class).net.preset_arguments
        defaults |= {key: used[key] for key in passed_on & used.keys()}
    return defaults | settings.model


def _applicable(settings: Settings, net_class: type[Net], choices: Overrides) -> Overrides:
    """Keep the choices that this job has a setting for, and that the user left at its default."""
    if settings.init_from:  # trained weights keep their net; continuing.py chooses for them
        return {}
    arguments = _arguments(settings, net_class)

    def applies(key: str) -> bool:
        section, _, name = key.partition(".")
        if section == "optimizer":  # the presets were tuned with Muon
            return settings.optimizer.get("kind") == "muon"
        return section != "model" or name.startswith("head.") or name in arguments

    # A subclass that changes a default of its constructor has made a choice, as a YAML file does.
    effective = settings.with_values({"model": arguments})
    net_config = net_class.presets.config_name if net_class.presets else DEFAULT_NET
    return left_at_default(effective, {k: v for k, v in choices.items() if applies(k)}, net_config)


def _with_attention_heads(settings: Settings, net_class: type[Net], size: Overrides) -> Overrides:
    """Choose a head count that divides the width. If the user set one, round the width to fit."""
    if not (net_class.presets and net_class.presets.has_attention_heads and "model.width" in size):
        return size
    width = size["model.width"]
    heads = {"model.heads": width // (32 if width < 256 else 64)}
    if _applicable(settings, net_class, heads):
        return size | heads
    if (own_heads := _arguments(settings, net_class).get("heads")) is None:  # a subclass fixes them
        return {key: value for key, value in size.items() if key != "model.width"}
    return size | {"model.width": max(1, round(width / (2 * own_heads))) * 2 * own_heads}
