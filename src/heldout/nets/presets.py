"""The settings that heldout may choose for a net, where the user has left them at their defaults.

Each class of net names its own in `Net.presets`, so a subclass inherits them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Presets:
    # The file in configs/model with this net's defaults. Any other value was the user's choice.
    config_name: str
    size_keys: tuple[str, ...]
    # Values for `size_keys`, by the millions of training tokens that a net of this size needs.
    sizes: Mapping[float, tuple[int, ...]]
    # Each kind of dropout, as a multiple of the strength that the number of epochs calls for.
    dropouts: Mapping[str, float]
    # Keys below `optimizer.`, for a small vocabulary such as characters and for a large one.
    optimizer: Mapping[str, float] = field(default_factory=dict)
    optimizer_for_words: Mapping[str, float] = field(default_factory=dict)
    # Regularisation for a text so short that the net reads it dozens of times.
    for_tiny_text: Mapping[str, float] = field(default_factory=dict)
    # Whether `model.heads` has to divide `model.width`.
    has_attention_heads: bool = False
    gains_from_cpu_bfloat16: bool = False


TRANSFORMER_PRESETS = Presets(
    config_name="transformer",
    size_keys=("model.layers", "model.width", "model.context", "batch_size"),
    sizes={
        0: (2, 64, 64, 24),
        2: (2, 96, 64, 32),
        8: (3, 128, 128, 24),
        35: (4, 192, 128, 32),
        100: (4, 256, 256, 32),
        400: (6, 384, 256, 64),
        1500: (8, 512, 512, 64),
        5000: (12, 768, 512, 128),
    },
    dropouts={"model.dropout": 0.5, "model.embedding_dropout": 0.15, "model.head.dropout": 0.25},
    for_tiny_text={"model.dropout": 0.2, "optimizer.weight_decay": 0.45},
    has_attention_heads=True,
)

LSTM_PRESETS = Presets(
    config_name="lstm",
    size_keys=("model.layers", "model.width", "model.hidden", "model.context", "batch_size"),
    sizes={
        0: (1, 64, 128, 48, 32),
        0.5: (1, 96, 256, 64, 32),
        3.3: (1, 96, 256, 64, 64),
        5: (1, 128, 384, 48, 80),
        14: (1, 192, 512, 64, 72),
        50: (1, 256, 768, 96, 64),
        300: (2, 384, 1024, 128, 64),
        1500: (2, 512, 1536, 128, 128),
    },
    dropouts={"model.dropout": 1.0, "model.input_dropout": 1.0, "model.embedding_dropout": 0.2},
    optimizer={
        "embedding_lr": 0.01,
        "other_lr": 0.01,
        "epsilon": 1e-10,
        "embedding_weight_decay": 0.5,
    },
    optimizer_for_words={
        "embedding_lr": 0.02,
        "other_lr": 0.01,
        "epsilon": 3e-5,
        "weight_decay": 0.03,
        "embedding_weight_decay": 0.06,
    },
    gains_from_cpu_bfloat16=True,
)
