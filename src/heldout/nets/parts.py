"""The parts of a transformer block that `model.attention` and `model.mlp` can replace.

A part is an `nn.Module` from [batch, time, width] to the same. `Attention` and `MLP` are the stock
parts, for a variant to subclass. They compute exactly what a block computes by default.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.nets.rotary import RotaryEmbedding
from heldout.support.errors import HeldoutError, require, require_fraction, require_positive
from heldout.support.importing import describe_error, import_class
from heldout.support.schema import checked, parameters_of

PART_KEYS = ("attention", "mlp")
# A part's section of the configuration: `_target_` and its settings. Python may give just a class.
PartConfig = dict[str, Any] | type[nn.Module]
PartFactory = Callable[[], nn.Module]


def causal_attention(queries: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Tensor:
    """Attend over [batch, heads, time, head_width]. A KV cache may put more keys before these."""
    time, cached = queries.shape[2], keys.shape[2] - queries.shape[2]
    if queries.is_cpu and queries.dtype == torch.bfloat16:
        # On a CPU, the fused kernel's backward pass in bfloat16 takes several times as long.
        mask = queries.new_full((time, cached + time), -torch.inf).triu(cached + 1)
        scale = queries.shape[-1] ** -0.5
        scores = torch.baddbmm(mask, queries.flatten(0, 1), keys.flatten(0, 1).mT, alpha=scale)
        weights = F.dropout(scores.softmax(-1), dropout)  # [batch * heads, time, cached + time]
        return weights.view(*queries.shape[:3], -1) @ values
    if not cached:
        return F.scaled_dot_product_attention(queries, keys, values, None, dropout, is_causal=True)
    # is_causal would align the new queries with the oldest keys.
    mask = queries.new_ones(time, cached + time, dtype=torch.bool).tril(cached)
    return F.scaled_dot_product_attention(queries, keys, values, mask, dropout)


class Attention(nn.Module):
    """Causal multi-head self-attention with rotary position embeddings."""

    def __init__(self, width: int, heads: int, attention_dropout: float) -> None:
        super().__init__()
        require_positive("model.attention.", heads=heads)
        require_fraction("model.attention.", attention_dropout=attention_dropout)
        require(width % (2 * heads) == 0, f"{heads} heads must divide {width} into even parts.")
        self.heads, self.attention_dropout = heads, attention_dropout
        self.query_key = nn.Linear(width, 2 * width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.rotary: nn.Module = RotaryEmbedding()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.out(self.attend(*self.project(x)).transpose(1, 2).flatten(2))
        return output

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return rotated queries and keys, and values, each [batch, heads, time, head_width]."""
        values = self.value(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        both = self.query_key(x).unflatten(-1, (2 * self.heads, -1)).transpose(1, 2)
        queries, keys = self.rotary(both).chunk(2, dim=1)
        return queries, keys, values

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return each position's weighted mean of the values [batch, heads, time, head_width]."""
        dropout = self.attention_dropout if self.training else 0.0
        return causal_attention(queries, keys, values, dropout)


class MLP(nn.Module):
    """Two linear layers with a squared ReLU between them."""

    def __init__(self, width: int, mlp_ratio: float) -> None:
        super().__init__()
        require_positive("model.mlp.", mlp_ratio=mlp_ratio)
        self.up = nn.Linear(width, round(mlp_ratio * width), bias=False)
        self.down = nn.Linear(self.up.out_features, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down(self.activation(self.up(x)))
        return output

    def activation(self, hidden: Tensor) -> Tensor:
        hidden = F.relu(hidden)
        return hidden * hidden


def part_factory(
    key: str, config: PartConfig | None, width: int, offered: Mapping[str, Any]
) -> PartFactory | None:
    """Check the section `model.KEY`, and return a function that builds its part.

    `offered` holds settings of the transformer. The part gets those that its constructor names
    without a default, unless its own section has them.
    """
    if config is None:
        return None
    part = part_class(key, config)
    given = {} if isinstance(config, type) else {k: v for k, v in config.items() if k != "_target_"}
    parameters = parameters_of(part)
    width_name = "width" if "width" in parameters else next(iter(parameters), "")
    require(width_name not in given, f"A part's width is model.width. Leave model.{key}.width out.")
    needed = {name for name, each in parameters.items() if each.default is each.empty}
    settings = {k: v for k, v in offered.items() if k in needed - {width_name}} | given
    free = settings.keys() - parameters.keys() if _takes_any_keyword(part) else set()
    checked(part, {k: settings[k] for k in settings.keys() - free}, f"model.{key}.", {width_name})

    def build() -> nn.Module:
        try:
            if width_name == "width":
                return part(width=width, **settings)
            return part(width, **settings)
        except (TypeError, ValueError, AssertionError, AttributeError, NameError) as error:
            raise HeldoutError(
                f"Cannot build model.{key} ({part.__name__}): {describe_error(error)}\nIts "
                "constructor gets the width and then its settings. A subclass of a stock part "
                "can take **settings and pass them on."
            ) from None

    return build


def part_class(key: str, config: PartConfig) -> type[nn.Module]:
    found: Any = config
    if isinstance(config, Mapping):
        target = config.get("_target_")
        if not isinstance(target, str):
            raise HeldoutError(
                f"model.{key} needs a class: add +model.{key}._target_=MODULE.CLASS."
            )
        found = import_class(target, f"model.{key}._target_={target}")
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise HeldoutError(
            f"model.{key}._target_ must name a subclass of torch.nn.Module, as in "
            f"+model.{key}._target_=MODULE.CLASS, and not {found!r}."
        )
    return found


def _takes_any_keyword(part: type) -> bool:
    """Tell whether **settings goes through all constructors, with no base class to name them."""
    constructors = (
        vars(each)["__init__"] for each in part.__mro__[:-1] if "__init__" in vars(each)
    )
    return all(inspect.getfullargspec(each).varkw for each in constructors)


def build_replacement(build: PartFactory, rng_state: Tensor) -> nn.Module:
    """Build a part in place of stock layers that were just initialised from `rng_state`.

    The random generator stays where those layers left it, so that all later weights are the
    baseline's. A part that draws as many numbers as the stock layers gets the same ones. Any other
    gets a stream of its own, or it would repeat the weights of the layers that follow it.
    """
    after_stock = torch.get_rng_state()
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(rng_state)
        part = build()
        if not torch.equal(torch.get_rng_state(), after_stock):
            torch.set_rng_state(rng_state)
            torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
            part = build()
    return part
