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
    dropout_keys: tuple[str, ...]
    # Values for `dropout_keys`, by the least number of epochs that calls for them. The first table
    # is for a small vocabulary such as characters, and the second for a large one.
    dropouts: Mapping[float, tuple[float, ...]]
    dropouts_for_words: Mapping[float, tuple[float, ...]]
    # Keys below `optimizer.`, for a small vocabulary and for a large one.
    optimizer: Mapping[str, float] = field(default_factory=dict)
    optimizer_for_words: Mapping[str, float] = field(default_factory=dict)
    # Regularisation for a text so short that the net reads it dozens of times.
    for_tiny_text: Mapping[str, float] = field(default_factory=dict)
    # Once each of a mixture's nets can have this many epochs, another net gains more than longer
    # training does.
    epochs_in_mixture: float = 16
    # Whether `model.heads` has to divide `model.width`.
    has_attention_heads: bool = False


TRANSFORMER_PRESETS = Presets(
    config_name="transformer",
    size_keys=("model.layers", "model.width", "model.context", "batch_size"),
    sizes={
        0: (2, 64, 256, 6),
        2.5: (2, 96, 256, 8),
        5: (2, 128, 256, 8),
        14: (3, 192, 256, 12),
        45: (4, 192, 256, 16),
        100: (4, 256, 256, 32),
        400: (6, 384, 256, 64),
        1500: (8, 512, 512, 64),
        5000: (12, 768, 512, 128),
    },
    dropout_keys=(
        "model.ngram_dropout",
        "model.input_dropout",
        "model.embedding_dropout",
        "model.head.dropout",
    ),
    dropouts={
        3: (0.2, 0, 0, 0),
        7: (0.3, 0.05, 0, 0.05),
        12: (0.45, 0.1, 0, 0.1),
        24: (0.6, 0.15, 0.03, 0.15),
    },
    dropouts_for_words={
        2: (0, 0.1, 0, 0.1),
        5: (0, 0.2, 0.04, 0.15),
        12: (0, 0.3, 0.1, 0.25),
        24: (0, 0.4, 0.15, 0.3),
    },
    optimizer_for_words={
        "embedding_lr": 0.02,
        "other_lr": 0.01,
        "epsilon": 3e-5,
        "embedding_weight_decay": 0.1,
    },
    epochs_in_mixture=5,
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
    dropout_keys=("model.dropout", "model.input_dropout", "model.embedding_dropout"),
    dropouts={6: (0.05, 0.05, 0.01), 8: (0.1, 0.1, 0.02), 20: (0.2, 0.2, 0.04)},
    dropouts_for_words={
        2: (0.05, 0.05, 0.01),
        3.5: (0.15, 0.15, 0.03),
        8: (0.25, 0.25, 0.05),
        14: (0.35, 0.35, 0.07),
        24: (0.45, 0.45, 0.09),
    },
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
)
