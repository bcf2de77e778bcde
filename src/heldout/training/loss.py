"""The training loss. It is no module: `torch.compile` changes a module's state_dict keys."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from heldout.config import AUTO
from heldout.config import OptimizerSettings as Settings
from heldout.nets.embedding import locked_dropout
from heldout.nets.head import Head
from heldout.nets.network import Network
from heldout.nets.tensors import on_host, product_dtype
from heldout.support.errors import HeldoutError, log, require
from heldout.support.importing import describe_error, instantiate
from heldout.training.environment.ranks import gather

AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

# The mean cross-entropy, what the training loss adds to that, and the new recurrent state.
Result = tuple[Tensor, Any, Any]
LossFunction = Callable[[Network, Settings, Tensor, Any], Result]  # of tokens [rows, context + 1]


def make_loss(section: Mapping[str, Any] | None, vocab_size: int) -> nn.Module | None:
    """Build the user's own loss, from logits [tokens, vocab_size] and targets [tokens]."""
    if not section or isinstance(section.get("_target_"), nn.Module):
        return section["_target_"] if section else None
    return instantiate(section, "loss", nn.Module, offered={"vocab_size": vocab_size})


def require_usable_loss(section: Mapping[str, Any], vocab_size: int) -> None:
    """Try the user's loss on random logits, in an instance of its own since it may keep a state."""
    own: Any = make_loss(section, vocab_size)
    logits = torch.randn(64, vocab_size, requires_grad=True)
    try:
        own(logits, torch.randint(vocab_size, (64,))).backward()
    except Exception as error:  # a user's code can raise anything
        raise HeldoutError(
            f"The loss fails on random logits: {describe_error(error)}\nIts forward must map "
            "logits [tokens, vocabulary] and targets [tokens] to one number with a gradient."
        ) from None


def loss_function(
    network: Network, compile: bool | str, own_loss: nn.Module | None = None
) -> LossFunction:
    if compile == AUTO:
        return _CompiledIfPossible(own_loss)
    loss = _Loss(own_loss, compile)
    if compile:  # the compiler would unroll a recurrent net over time, and lose cuDNN
        name = "of_head" if network.net.recurrent else "of_network"
        mode = None if compile is True else compile
        setattr(loss, name, torch.compile(getattr(loss, name), dynamic=False, mode=mode))
    return loss


@dataclass(eq=False)
class _Loss:
    own: nn.Module | None
    compile: bool | str

    def __call__(self, network: Network, settings: Settings, tokens: Tensor, state: Any) -> Result:
        """Pick an adaptive softmax's rows on the host, with no sync and outside compiled code."""
        head, clusters = network.head, None
        if self.own is None and isinstance(head, Head) and len(head.sizes) > 1:
            is_fixed = self.compile == "reduce-overhead"  # a CUDA graph is recorded for each shape
            clusters = head.clusters(on_host(tokens)[:, 1:].flatten(), is_fixed)
            for each in [*clusters.rows, *clusters.within] if self.compile and not is_fixed else []:
                torch._dynamo.mark_dynamic(each, 0)
        return self.of_network(network, settings, tokens, clusters, state)

    def of_network(
        self, network: Network, settings: Settings, tokens: Tensor, clusters: Any, state: Any
    ) -> Result:
        hidden, state = network.net(tokens[:, :-1], state)  # [rows, context, width]
        loss, penalty = self.of_head(network, settings, tokens, clusters, hidden)
        penalty = penalty + network.net.auxiliary_loss()
        return loss, penalty, state if network.net.recurrent else None

    def of_head(
        self, network: Network, settings: Settings, tokens: Tensor, clusters: Any, hidden: Tensor
    ) -> tuple[Tensor, Any]:
        if not network.net.gives_logits:  # cast once, and not for each product
            hidden = hidden.to(product_dtype(hidden))
        copying, targets = network.copying(hidden, tokens[:, :-1]), tokens[:, 1:].flatten()
        dropped = locked_dropout(hidden, network.head_settings.dropout, training=True)
        penalty: Tensor | float = 0.0
        if self.own is None:
            loss = -network.head(dropped.flatten(0, 1), targets, copying, clusters).mean()
        else:
            logits = network.head.logits(dropped.flatten(0, 1), copying)  # [tokens, vocab_size]
            loss, own = F.cross_entropy(logits.detach(), targets), self.own(logits, targets)
            require(
                isinstance(own, Tensor) and own.ndim == 0 and own.requires_grad,
                "The loss must return one number, as a tensor with a gradient: the tokens' mean.",
            )
            penalty = own - loss  # so that cross-entropy is reported, and only `own` is trained on
        # AWD-LSTM's activation regularisation (AR), and its temporal form (TAR).
        if settings.activation_penalty:
            penalty += settings.activation_penalty * dropped.square().mean()
        if settings.temporal_penalty and hidden.shape[1] > 1:
            penalty += settings.temporal_penalty * hidden.diff(dim=1).square().mean()
        return loss, penalty


@dataclass(eq=False)
class _CompiledIfPossible:
    """A loss function that is compiled if its first batch is on a GPU, and every rank can."""

    own: nn.Module | None
    chosen: LossFunction | None = None

    def __call__(self, network: Network, settings: Settings, tokens: Tensor, state: Any) -> Result:
        if self.chosen is None:
            compiled = tokens.is_cuda and self._tried(network, settings, tokens, state)
            self.chosen = compiled or _Loss(self.own, compile=False)
        return self.chosen(network, settings, tokens, state)

    def _tried(
        self, network: Network, settings: Settings, tokens: Tensor, state: Any
    ) -> LossFunction | None:
        """Compile both passes, by running them without touching gradients or the random state."""
        cause = None
        try:
            with torch.random.fork_rng([tokens.device]):
                compiled = loss_function(network, True, self.own)
                loss, penalty, _ = compiled(network, settings, tokens, state)
                trained = [each for each in network.parameters() if each.requires_grad]
                torch.autograd.grad(loss + penalty, trained, allow_unused=True)
        except Exception as error:  # a fault of the net itself comes again without the compiler
            cause = " ".join(describe_error(error).partition("\n\n")[0].split())[:200]
        causes = gather(cause, dist.get_world_size() if dist.is_initialized() else 1)
        if cause := next(filter(None, causes), None):
            log.info("Training without torch.compile, which does not work here: %s", cause)
        return None if cause else compiled
