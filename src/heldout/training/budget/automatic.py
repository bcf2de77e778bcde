"""Which sizes, rates and regularisation suit a text, and which of them the user left open."""

import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from heldout.analysis.formatting import settings_text
from heldout.data.corpus import Corpus
from heldout.nets.head import HeadSettings
from heldout.nets.lstm import LSTM
from heldout.nets.transformer import Transformer
from heldout.runs.record import flatten
from heldout.support.errors import log
from heldout.training.config.optimizer import OptimizerSettings
from heldout.training.config.settings import Settings

Choices = dict[str, Any]  # by dotted key, as they would be typed

LSTM_PATH, TRANSFORMER_PATH = "heldout.nets.lstm.LSTM", "heldout.nets.transformer.Transformer"
MOST_EPOCHS = 40  # more of them bring one net next to nothing
_LARGE_VOCABULARY = 512
# The strength of dropout, from so many epochs on.
_DROPOUT = ((6, 0.05), (8, 0.1), (20, 0.2))
_DROPOUT_FOR_WORDS = ((2, 0.05), (3.5, 0.15), (8, 0.25), (14, 0.35), (24, 0.45))
_UNANNOUNCED = ("budget.ends", "budget.steps")  # the clock decides the steps
_TINY_TEXT = 40_000  # tokens
# A default run on a short text reads about this many tokens, where four epochs would be fewer.
_DEFAULT_TOKENS, _DEFAULT_EPOCHS, _DEFAULT_BATCH = 1_200_000, 4, 32


@dataclass(frozen=True)
class Family:
    net: type
    keys: tuple[str, ...]
    # Values for `keys`, by the millions of tokens that the time must allow such a net to read.
    ladder: Mapping[float, tuple[int, ...]]
    # Each kind of dropout, as a multiple of the strength that the number of epochs calls for.
    dropouts: Mapping[str, float]
    rates: Choices
    rates_for_words: Choices
    gains_from_bfloat16: bool = False  # on a CPU that has it


FAMILIES = {
    TRANSFORMER_PATH: Family(
        Transformer,
        ("model.layers", "model.width", "model.context", "batch_size"),
        {
            0: (2, 64, 64, 24),
            2: (2, 96, 64, 32),
            8: (3, 128, 128, 24),
            35: (4, 192, 128, 32),
            100: (4, 256, 256, 32),
            400: (6, 384, 256, 64),
            1500: (8, 512, 512, 64),
            5000: (12, 768, 512, 128),
        },
        {"model.dropout": 0.5, "model.embedding_dropout": 0.15, "model.head.dropout": 0.25},
        {},
        {},
    ),
    LSTM_PATH: Family(
        LSTM,
        ("model.layers", "model.width", "model.hidden", "model.context", "batch_size"),
        {
            0: (1, 64, 128, 48, 32),
            0.5: (1, 96, 256, 64, 32),
            3.3: (1, 96, 256, 64, 64),
            5: (1, 128, 384, 48, 80),
            14: (1, 192, 512, 64, 72),
            50: (1, 256, 768, 96, 64),
            300: (2, 384, 1024, 128, 64),
            1500: (2, 512, 1536, 128, 128),
        },
        {"model.dropout": 1.0, "model.input_dropout": 1.0, "model.embedding_dropout": 0.2},
        {"embedding_lr": 0.01, "other_lr": 0.01, "epsilon": 1e-10, "embedding_weight_decay": 0.5},
        {"embedding_lr": 0.02, "other_lr": 0.01, "epsilon": 3e-5}
        | {"weight_decay": 0.03, "embedding_weight_decay": 0.06},
        gains_from_bfloat16=True,
    ),
}


@dataclass(frozen=True)
class Text:
    tokens: int
    vocabulary: int

    @staticmethod
    def of(corpus: Corpus) -> "Text":
        return Text(len(corpus.train), corpus.tokenizer.size)

    @property
    def has_words(self) -> bool:
        """Or other tokens as rare as words are, such as Chinese characters."""
        return self.vocabulary > _LARGE_VOCABULARY


def is_open(settings: Settings, key: str) -> bool:
    """Whether the user left this setting alone: they did not type it, and it has its default."""
    if key in settings.invocation.kept:
        return False
    if key.startswith("optimizer.") and settings.optimizer.get("kind") != "muon":
        return False
    defaults = {"optimizer": asdict(OptimizerSettings()), "batch_size": _DEFAULT_BATCH}
    defaults["budget"] = {"epochs": _DEFAULT_EPOCHS}
    if family := FAMILIES.get(settings.model["_target_"]):
        arguments = inspect.signature(family.net).parameters.values()
        defaults["model"] = {e.name: e.default for e in arguments} | {"head": vars(HeadSettings())}
    default = flatten(defaults).get(key)
    return bool(flatten(settings.to_config()).get(key, default) == default)


def left_open(settings: Settings, choices: Choices) -> Choices:
    return {key: value for key, value in choices.items() if is_open(settings, key)}


def announce(reason: str, choices: Choices) -> None:
    shown = {k: v for k, v in choices.items() if v is not None and k not in _UNANNOUNCED}
    if shown:
        log.info("Chosen for %s: %s", reason, settings_text(shown))


def rungs(settings: Settings, text: Text) -> Iterator[tuple[float, Choices]]:
    """Ever larger sizes, with the tokens that each wants. A net of the user's own has one."""
    if (family := FAMILIES.get(settings.model["_target_"])) is None:
        yield 0, {}
        return
    before = None
    for millions, values in family.ladder.items():
        choices: Choices = dict(zip(family.keys, values, strict=True))
        # A short text needs small batches, to give an epoch enough steps.
        most = max(16, text.tokens // (100 * choices["model.context"]))
        choices["batch_size"] = min(choices["batch_size"], most)
        choices |= {"model.head.tied": True} if text.has_words else {}
        choices = _with_heads(settings, left_open(settings, choices))
        if choices != before:
            yield millions * 1e6, choices
        before = choices


def _with_heads(settings: Settings, choices: Choices) -> Choices:
    if settings.model["_target_"] != TRANSFORMER_PATH:
        return choices
    if "model.width" not in choices:
        return choices
    width = choices["model.width"]
    if is_open(settings, "model.heads"):
        return choices | {"model.heads": width // (32 if width < 256 else 64)}
    unit = 2 * settings.model.get("heads", 3)
    return choices | {"model.width": max(1, round(width / unit)) * unit}


def regularised(settings: Settings, text: Text, epochs: float, steps_per_epoch: int) -> Choices:
    family = FAMILIES.get(settings.model["_target_"])
    if family is None:
        return {}
    levels = _DROPOUT_FOR_WORDS if text.has_words else _DROPOUT
    strength = max((level for since, level in levels if epochs >= since), default=0.0)
    choices = {
        key: round(strength * share, 3) for key, share in family.dropouts.items() if strength
    }
    rates = dict(family.rates_for_words if text.has_words else family.rates)
    has_rows = not text.has_words
    if has_rows and epochs >= 8 and text.tokens < 10 * _TINY_TEXT:  # they would learn it by heart
        choices["model.ngram_rows"], has_rows = 0, False
    # Weights should fade by a like share in each epoch, however few steps that has.
    decays = {"weight_decay": (20, 0.8), "embedding_weight_decay": (250 if has_rows else 50, 2.0)}
    for key, (per_epoch, most) in decays.items() if epochs >= 3 else ():
        usual = rates.get(key, getattr(OptimizerSettings, key))
        rates[key] = round(max(usual, min(most, per_epoch / steps_per_epoch)), 2)
    return left_open(settings, choices | flatten(rates, "optimizer."))


def for_short_text(settings: Settings, text: Text) -> Choices:
    """More steps and more regularisation than the defaults'. `budget.epochs` may say how many."""
    trainer, kept = settings.trainer, settings.invocation.kept
    epochs = min(MOST_EPOCHS, _DEFAULT_TOKENS // text.tokens)
    is_short = epochs > _DEFAULT_EPOCHS and settings.model["_target_"] in FAMILIES
    if "budget.epochs" in kept:
        epochs = settings.budget.epochs or 0
    elif not is_open(settings, "budget.epochs"):  # a recipe's
        return {}
    has_length = trainer.max_steps or trainer.max_epochs or trainer.max_time
    is_set = has_length or kept & {"budget.steps", "model._target_"}  # or it is a saved run's net
    if is_set or not is_short or epochs <= _DEFAULT_EPOCHS:
        return {}
    sizes: Choices = {"batch_size": 16} | ({"model.head.tied": True} if text.has_words else {})
    if text.tokens < _TINY_TEXT:
        sizes["model.width"] = 64
        if not (settings.validation.window or settings.validation.stride):
            sizes["model.context"] = 32
    sizes = _with_heads(settings, left_open(settings, sizes))
    sized = settings.with_choices(sizes)
    steps_per_epoch = max(1, text.tokens // (sized.batch_size * sized.model.get("context", 64)))
    choices = (
        {"budget.epochs": epochs} | sizes | regularised(settings, text, epochs, steps_per_epoch)
    )
    is_tiny = text.tokens < _TINY_TEXT and epochs == MOST_EPOCHS
    if is_tiny and settings.model["_target_"] == TRANSFORMER_PATH:  # dropout serves it better
        choices |= left_open(settings, {"model.dropout": 0.2, "optimizer.weight_decay": 0.45})
    return choices


def ngram_for(text: Text, minutes: float | None) -> dict[str, Any]:
    """A mixture's n-gram, on no more text than about a tenth of the time and a gigabyte allow."""
    most = int(min(6e6, 2e6 * (minutes or math.inf)))
    order = 4 if text.has_words else 7
    return {"order": order, "max_tokens": most if most < text.tokens else None}
