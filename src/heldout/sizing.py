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
from heldout.support.errors import HeldoutError, log, require
from heldout.support.schema import PositiveInt

if TYPE_CHECKING:
    from heldout.nets.base import Net

NAMED_NETS = ("lstm", "transformer", "llama", "gpt2")  # the nets in configs/model
TINY_TEXT = 40_000  # tokens
VALIDATION_TOKENS = 1_000_000  # the most that a validation during training scores
_FEWEST_TRAINING_TOKENS, _SHORTEST_CONTEXT = 32, 8

_USUAL_CONTEXT = 256
_CUTOFFS, _LARGE_CUTOFFS = (512, 1000, 2000, 4000, 8000, 16000, 24000), (60000, 140000)
_SHAPE_KEYS = [f"model.{key}" for key in ("layers", "width", "heads", "hidden", "context")]
_SHAPE_KEYS += ["model.head.cutoffs"]

# The sizes for a time budget, by the millions of training tokens that a net of that size needs.
_TRANSFORMER_KEYS: tuple[str, ...] = ("model.layers", "model.width", "model.context", "batch_size")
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
# On GPUs the rungs are closer, so that four times the GPUs buy a larger net. A transformer is 64
# channels wide for each layer, and needs 20 tokens for each of its 10 * layers * width**2 weights.
_GPU_TRANSFORMER_SIZES = {
    200 * depth * (64 * depth) ** 2 / 1e6: (max(2, depth), 64 * depth, 256 if depth < 8 else 512, 6)
    for depth in (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24)
}
_GPU_LSTM_SIZES = _LSTM_SIZES | {3000: (2, 768, 2048, 128, 128), 6000: (3, 1024, 2560, 128, 128)}

# Batches, in tokens. Below _BUSY_BATCH, a GPU mostly waits for the host to launch its kernels.
GPU_BATCH, _BUSY_BATCH, _LARGEST_BATCH = 1 << 15, 1 << 14, 1 << 21
# The fewest steps that a batch may leave. With fewer, scripts/benchmark_batch.py finds it wasteful.
_STEPS_PER_EPOCH, _FEWEST_STEPS = 100, 2000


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


def growing(
    config: Config, corpus: Corpus, ranks: int, on_gpu: bool, most_tokens: int
) -> Iterator[tuple[float, Config]]:
    """Yield ever larger configs, each with the number of training tokens that its net needs.

    Each rank gets a batch of its own, as far as the text allows, and a training of so many tokens
    or of `most_tokens`.
    """
    keys, rows = _TRANSFORMER_KEYS, _GPU_TRANSFORMER_SIZES if on_gpu else _TRANSFORMER_SIZES
    if config.net_class().recurrent:
        keys, rows = _LSTM_KEYS, _GPU_LSTM_SIZES if on_gpu else _LSTM_SIZES
    previous = None
    for millions, row in rows.items():
        size: Values = dict(zip(keys, row, strict=True))
        size["model.head.tied"] = is_large(corpus.tokenizer.size) and not config.init_from
        if on_gpu:  # a very wide last cluster would cost more than the rest of the net
            more = [each for each in _LARGE_CUTOFFS if each < corpus.tokenizer.size]
            size["model.head.cutoffs"] = [*_CUTOFFS, *more]
        least = size.pop("batch_size") * size["model.context"]
        most = min(_LARGEST_BATCH, int(min(millions * 1e6, most_tokens)) // _FEWEST_STEPS)
        grown = min(most, ranks * (GPU_BATCH if on_gpu else least))
        tokens = max(least, grown // config.trainer.accumulate_grad_batches)

        def batch_size(context: int, tokens: int = tokens) -> int:
            sequences = min(max(1, tokens // context), _large_batch(corpus, context))
            return sequences - sequences % ranks

        if (sized := _sized(config, ranks, size, batch_size, on_gpu)) != previous:
            yield millions * 1e6, sized
        previous = sized


def useful_gpus(corpus: Corpus) -> int:
    """Return the number of GPUs that the largest batch for this text keeps busy."""
    return max(1, min(_LARGEST_BATCH, len(corpus.train) // _STEPS_PER_EPOCH) // _BUSY_BATCH)


def warn_of_idle_gpus(config: Config, corpus: Corpus, gpus: int) -> None:
    if gpus > (useful := useful_gpus(corpus)):
        log.warning(
            "This text cannot use %d GPUs: its %s training tokens keep at most %d busy. Ask for "
            "fewer, give more text, or train several seeds at once, each on its own GPU.",
            *(gpus, f"{len(corpus.train):,}", useful),
        )
    elif gpus > 1 and not (config.batch_size == AUTO and config.budget.minutes):
        context = written if type(written := config.model.get("context")) is int else _USUAL_CONTEXT
        batch = default_batch_size(context) if config.batch_size == AUTO else config.batch_size
        if (tokens := batch * context // gpus) < _BUSY_BATCH // 2:
            log.warning(
                "This batch leaves %d GPUs idle, with %s tokens each. Raise batch_size, or set "
                "budget.minutes and batch_size=auto, which size the net and the batch for them.",
                *(gpus, f"{tokens:,}"),
            )


def _sized(
    config: Config, ranks: int, size: Values, batch_size: Callable[[int], int], on_gpu: bool = False
) -> Config:
    """Fill in the net's shape from `size` or its constructor, and the batch from its context."""
    defaults = constructor_defaults(config.net_class())
    shape = {key: defaults[key] for key in _SHAPE_KEYS if key in defaults} | size
    is_tied = shape.pop("model.head.tied", False)
    config = config.filled(shape | _fitting_heads(config, shape, on_gpu))
    if is_tied:
        net = config.meta_network().net
        is_tied = net.embedding.embedding_dim == net.width
    batch = max(ranks, batch_size(config.context()))
    return config.filled({"model.head.tied": is_tied, "batch_size": batch})


def _fitting_heads(config: Config, shape: Values, on_gpu: bool) -> Values:
    """Make the width an even multiple of the number of heads, by whichever of the two is open.

    A GPU's fast kernels need a head's width to be a multiple of 8.
    """
    if "model.heads" not in shape:
        return {}
    width, heads = (config.model.get(key, shape[f"model.{key}"]) for key in ("width", "heads"))
    if width == AUTO and heads != AUTO:
        step = (8 if on_gpu else 2) * schema.check(heads, PositiveInt, "model.heads")
        return {"model.width": max(1, round(shape["model.width"] / step)) * step}
    is_written = width != AUTO
    width = schema.check(width if is_written else shape["model.width"], PositiveInt, "model.width")
    if is_written and not on_gpu and width % (2 * shape["model.heads"]) == 0:
        return {}
    wanted = width / (32 if width < 256 else 64)
    counts = [count for count in range(1, width // 2 + 1) if width % (2 * count) == 0]
    if config.budget.minutes and type(groups := config.model.get("kv_heads")) is int and groups > 0:
        counts = [count for count in counts if count % groups == 0]  # at each of its widths
    counts = [count for count in counts if on_gpu and width % (8 * count) == 0] or counts
    return {"model.heads": min(counts, key=lambda count: abs(count - wanted), default=1)}


def _small_batch(context: int, tokens: int = 1024) -> int:
    return max(1, min(16, tokens // context))


def _large_batch(corpus: Corpus, context: int) -> int:
    """Return the largest batch size that leaves an epoch a hundred steps or more."""
    return max(_small_batch(context), len(corpus.train) // (_STEPS_PER_EPOCH * context))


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
    (stock, stock_section), family = _stock(net_class), net_class.family
    if isinstance(head := model.get("head") or {}, dict):  # building the network refuses any other
        model["head"] = {**stock_section["head"], **net_class.head_defaults, **head}
    open_in_stock = [key for key, value in stock_section.items() if value == AUTO]
    require(
        not family or "ngram_rows" not in model.keys() - schema.parameters_of(net_class),
        f"{net_class.__name__} does not take the default net's settings. Add model={family}.",
    )
    if net_class is stock:
        return config.with_values(
            {"model": model | {k: AUTO for k in open_in_stock if k not in model}}
        )

    defaults, taken = inspect.signature(stock).parameters, schema.parameters_of(net_class)
    lacking = [key for key in model if key in defaults and key not in taken]
    received = _received_by_stock_constructor(config, lacking)
    for key in lacking if issubclass(net_class, stock) else ():
        if model[key] == received.get(key, defaults[key].default):  # its base gets that anyway
            del model[key]
    declared = inspect.signature(net_class).parameters if issubclass(net_class, stock) else {}
    for key in open_in_stock:
        default = defaults[key].default
        is_passed_on = key in taken and received.get(key, default) == default
        if model.get(key) == AUTO and not is_passed_on:
            del model[key]
        elif is_passed_on and received and (key not in declared or declared == defaults):
            model.setdefault(key, AUTO)
    left_over = ", ".join(key for key in lacking if key in model)
    require(
        not left_over,
        f"{net_class.__name__} does not take {left_over}, which the stock net's YAML file sets. "
        f"Write `_target_: {model['_target_']}` and its settings in my_configs/model/mine.yaml, "
        "and train with --config-dir my_configs model=mine.",
    )
    return config.with_values({"model": model})


def _received_by_stock_constructor(config: Config, lacking: list[str]) -> Mapping[str, Any]:
    """Return the arguments that reach the stock net, or a copy of it, if none is filled in."""
    written = {k: v for k, v in config.model.items() if v != AUTO and k not in lacking}
    try:
        return config.with_values({"model": written}).meta_network().net.preset_arguments
    except HeldoutError:  # it needs one of the open settings, or has a fault that shows later
        return {}


def constructor_defaults(net_class: "type[Net]") -> Values:
    """Return the defaults of a net's constructor, or the stock net's where it has none."""
    values: Values = {"model.head.tied": False, "model.head.dropout": 0.0}
    values["model.head.cutoffs"] = [*_CUTOFFS]
    for each in (_stock(net_class)[0], net_class):
        for name, parameter in schema.parameters_of(each).items():
            if parameter.default is not parameter.empty:
                values[f"model.{name}"] = parameter.default
    return values | schema.flatten(net_class.head_defaults, "model.head.")


def _stock(net_class: "type[Net]") -> tuple["type[Net]", dict[str, Any]]:
    """Return the stock net that is most like this one, and its YAML file."""
    from heldout.nets import network

    name = net_class.family or ("lstm" if net_class.recurrent else "transformer")
    section = defaults_in(f"model/{name}")
    return network.net_class(section["_target_"]), section
