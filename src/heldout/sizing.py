"""The size of a net and of its batches, for plan.py to choose from.

These functions fill in only settings that say `auto`, except for `fitted_to_text`. A net of one's
own is treated like the stock net that is most like it: the LSTM if it is recurrent.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from heldout.config import AUTO, Config, Values, defaults_in
from heldout.data.corpus import Corpus
from heldout.support import schema
from heldout.support.errors import HeldoutError, require

if TYPE_CHECKING:
    from heldout.nets.base import Net

TINY_TEXT = 40_000  # tokens
VALIDATION_TOKENS = 1_000_000  # the most that a validation during training scores
_FEWEST_TRAINING_TOKENS, _SHORTEST_CONTEXT = 32, 8

_SHAPE_KEYS = ("model.layers", "model.width", "model.heads", "model.hidden", "model.context")

# The sizes for a time budget, by the millions of training tokens that a net of that size needs.
_TRANSFORMER_KEYS = ("model.layers", "model.width", "model.context", "batch_size")
_TRANSFORMER_SIZES: dict[float, tuple[int, ...]] = {
    0: (2, 64, 256, 6),
    2.5: (2, 96, 256, 8),
    5: (2, 128, 256, 8),
    14: (3, 192, 256, 12),
    45: (4, 192, 256, 16),
    100: (4, 256, 256, 32),
    400: (6, 384, 256, 64),
    1500: (8, 512, 512, 64),
    5000: (12, 768, 512, 128),
}
_LSTM_KEYS = ("model.layers", "model.width", "model.hidden", "model.context", "batch_size")
_LSTM_SIZES: dict[float, tuple[int, ...]] = {
    0: (1, 64, 128, 48, 32),
    0.5: (1, 96, 256, 64, 32),
    3.3: (1, 96, 256, 64, 64),
    5: (1, 128, 384, 48, 80),
    14: (1, 192, 512, 64, 72),
    50: (1, 256, 768, 96, 64),
    300: (2, 384, 1024, 128, 64),
    1500: (2, 512, 1536, 128, 128),
}


def is_large(vocab_size: int) -> bool:
    """Tell whether a vocabulary is large, as it is for words, BPE or Chinese characters."""
    return vocab_size > 512


def default_batch_size(context: int) -> int:
    """Return the number of sequences that hold about 2,048 tokens."""
    return min(32, max(8, 2048 // context))


def usual(config: Config, ranks: int) -> Config:
    return _sized(config, ranks, {}, default_batch_size)


def for_short_text(config: Config, corpus: Corpus, ranks: int) -> Config:
    """Take smaller batches and tie a large output layer, and for a tiny text narrow the net."""
    size: Values = {"model.head.tied": is_large(corpus.tokenizer.size)}
    is_tiny = len(corpus.train) < TINY_TEXT
    if is_tiny:
        size["model.width"] = 64
    if is_tiny and not (config.validation.window or config.validation.stride):
        has_pointer = usual(config, ranks).meta_network().head.pointer
        size["model.context"] = 64 if has_pointer else 32  # it has more to copy in a longer one
    return _sized(
        config, ranks, size, lambda context: _small_batch(context, 512 if is_tiny else 1024)
    )


def for_trained_net(
    config: Config, corpus: Corpus, ranks: int, earlier_batch_size: int | None, has_other_text: bool
) -> Config:
    """Trained weights keep their size, and their batch size unless a new text is too short."""

    def batch_size(context: int) -> int:
        if config.net_class().gives_logits:
            return 8
        size = earlier_batch_size or default_batch_size(context)
        return min(size, _large_batch(corpus, context)) if has_other_text else size

    return _sized(config, ranks, {}, batch_size)


def growing(config: Config, corpus: Corpus, ranks: int) -> Iterator[tuple[float, Config]]:
    """Yield ever larger configs, each with the number of training tokens that its net needs."""
    is_recurrent, previous = config.net_class().recurrent, None
    for millions, row in (_LSTM_SIZES if is_recurrent else _TRANSFORMER_SIZES).items():
        size: Values = dict(
            zip(_LSTM_KEYS if is_recurrent else _TRANSFORMER_KEYS, row, strict=True)
        )
        size["model.head.tied"] = is_large(corpus.tokenizer.size)

        def batch_size(
            context: int, tokens: int = size.pop("batch_size") * size["model.context"]
        ) -> int:
            return min(max(1, tokens // context), _large_batch(corpus, context))

        if (sized := _sized(config, ranks, size, batch_size)) != previous:
            yield millions * 1e6, sized
        previous = sized


def with_validation_sample(config: Config, corpus: Corpus) -> Config:
    """Under a time budget, a long validation text is scored whole only once, at the end."""
    is_long = len(corpus.validation) > 500_000
    return config.filled({"validation.max_tokens": 200_000 if is_long else VALIDATION_TOKENS})


def _sized(config: Config, ranks: int, size: Values, batch_size: Callable[[int], int]) -> Config:
    """Fill in the net's shape from `size` or its constructor, and the batch from its context."""
    defaults = constructor_defaults(config.net_class())
    shape = {key: defaults[key] for key in _SHAPE_KEYS if key in defaults} | size
    is_tied = shape.pop("model.head.tied", False)
    config = config.filled(shape | _fitting_heads(config.model, shape))
    if is_tied:
        net = config.meta_network().net
        is_tied = net.embedding.embedding_dim == net.width
    batch = max(ranks, batch_size(config.context()))
    return config.filled({"model.head.tied": is_tied, "batch_size": batch})


def _fitting_heads(model: Mapping[str, Any], shape: Values) -> Values:
    """Make the width an even multiple of the number of heads, by whichever of the two is open."""
    if "model.heads" not in shape:
        return {}
    width, heads = (model.get(key, shape[f"model.{key}"]) for key in ("width", "heads"))
    if width == AUTO and heads != AUTO:
        step = 2 * schema.check(heads, schema.PositiveInt, "model.heads")
        return {"model.width": max(1, round(shape["model.width"] / step)) * step}
    if width == AUTO:
        width = shape["model.width"]
    elif schema.check(width, schema.PositiveInt, "model.width") % (2 * shape["model.heads"]) == 0:
        return {}
    wanted = width / (32 if width < 256 else 64)
    counts = [count for count in range(1, width // 2 + 1) if width % (2 * count) == 0]
    return {"model.heads": min(counts, key=lambda count: abs(count - wanted), default=1)}


def _small_batch(context: int, tokens: int = 1024) -> int:
    return max(1, min(16, tokens // context))


def _large_batch(corpus: Corpus, context: int) -> int:
    """Return the largest batch size that leaves an epoch a hundred steps or more."""
    return max(_small_batch(context), len(corpus.train) // (100 * context))


def fitted_to_text(config: Config, request: Config, corpus: Corpus, ranks: int) -> Config:
    """Shrink the batch and the context until one step fits in the training text.

    What the user wrote in `request` is lowered only if it could not hold in any other way.
    """
    context, batch_size = config.context(), int(config.batch_size)
    tokens, accumulation = len(corpus.train), config.trainer.accumulate_grad_batches
    require(
        batch_size >= ranks,
        f"batch_size={batch_size} counts all ranks together, so it must be {ranks} or more.",
    )
    needed = max(_FEWEST_TRAINING_TOKENS, ranks * accumulation * min(context, _SHORTEST_CONTEXT))
    require(
        tokens >= needed,
        f"The text is too short: its training split has {tokens} tokens, and a net needs at "
        f"least {needed}. Give more text, or try model=ngram.",
    )
    if request.batch_size == AUTO and request.model.get("context") != AUTO:
        batch_size = max(ranks, min(batch_size, tokens // (accumulation * context)))
    shorter, smaller = fitting_batch(tokens // accumulation, context, batch_size)
    values = {"batch_size": smaller} | ({"model.context": shorter} if shorter < context else {})
    return config.with_values(values)


def fitting_batch(tokens: int, context: int, batch_size: int) -> tuple[int, int]:
    """Return the context and the batch size, lowered so that a batch has at most `tokens`."""
    batch_size = max(1, min(batch_size, tokens // min(context, _SHORTEST_CONTEXT)))
    return min(context, tokens // batch_size), batch_size


def with_open_keys(config: Config) -> Config:
    """Give any net the stock head, and a subclass or a copy of a stock net that net's `auto`s.

    A value that its own constructor sets is the user's own, and so it holds.
    """
    if config.init_from or not config.open_keys():  # a trained net or a saved plan is complete
        return config
    net_class, model = config.net_class(), dict(config.model)
    stock = _stock_class(net_class)
    stock_section = defaults_in(f"model/{stock.__name__.lower()}")
    if isinstance(head := model.get("head") or {}, dict):  # building the network refuses any other
        model["head"] = stock_section["head"] | head
    open_in_stock = [key for key, value in stock_section.items() if value == AUTO]
    if net_class is stock:
        return config.with_values(
            {"model": model | {k: AUTO for k in open_in_stock if k not in model}}
        )

    defaults, taken = inspect.signature(stock).parameters, schema.parameters_of(net_class)
    received = _received_by_stock_constructor(config)
    declared = inspect.signature(net_class).parameters if issubclass(net_class, stock) else {}
    for key in open_in_stock:
        default = defaults[key].default
        is_passed_on = key in taken and received.get(key, default) == default
        if model.get(key) == AUTO and not is_passed_on:
            del model[key]
        elif is_passed_on and received and (key not in declared or declared == defaults):
            model.setdefault(key, AUTO)
    left_over = ", ".join(key for key in model if key in defaults and key not in taken)
    require(
        not left_over,
        f"{net_class.__name__} does not take {left_over}, which the stock net's YAML file sets. "
        f"Write `_target_: {model['_target_']}` and its settings in my_configs/model/mine.yaml, "
        "and train with --config-dir my_configs model=mine.",
    )
    return config.with_values({"model": model})


def _received_by_stock_constructor(config: Config) -> Mapping[str, Any]:
    """Return the arguments that reach the stock net, or a copy of it, if none is filled in."""
    written = {key: value for key, value in config.model.items() if value != AUTO}
    try:
        return config.with_values({"model": written}).meta_network().net.preset_arguments
    except HeldoutError:  # it needs one of the open settings, or has a fault that shows later
        return {}


def constructor_defaults(net_class: "type[Net]") -> Values:
    """Return the defaults of a net's constructor, or the stock net's where it has none."""
    values: Values = {"model.head.tied": False, "model.head.dropout": 0.0}
    for each in (_stock_class(net_class), net_class):
        for name, parameter in schema.parameters_of(each).items():
            if parameter.default is not parameter.empty:
                values[f"model.{name}"] = parameter.default
    return values


def _stock_class(net_class: "type[Net]") -> "type[Net]":
    from heldout.nets.lstm import LSTM
    from heldout.nets.transformer import Transformer

    return LSTM if net_class.recurrent else Transformer
