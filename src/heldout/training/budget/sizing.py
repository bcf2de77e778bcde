"""Shrinks the batch to fit a tiny text, and refuses a net that cannot fit in memory."""

import torch

from heldout.data.corpus import Corpus
from heldout.nets.head import LOGITS_AT_ONCE
from heldout.nets.network import Network
from heldout.support.errors import log, require
from heldout.support.machine import require_memory
from heldout.training.config.origins import Origin, origin_of
from heldout.training.config.settings import Settings
from heldout.training.hardware import Hardware

MIN_TRAINING_TOKENS = 32
_SHORTEST_CONTEXT = 8
# Weights, gradients, optimizer moments, the best weights, and a checkpoint of them all.
_BYTES_PER_PARAMETER = 32


def sequences_for_ranks(settings: Settings, world_size: int) -> int:
    """Return the batch size. One that the user left to heldout gives every rank a sequence."""
    if settings.batch_size == "auto" or origin_of(settings, "batch_size") is Origin.CHOSEN:
        return max(settings.sequences_per_batch, world_size)
    return settings.sequences_per_batch


def require_enough_text(
    settings: Settings, corpus: Corpus, meta_network: Network, world_size: int
) -> None:
    batch_size, tokens = sequences_for_ranks(settings, world_size), len(corpus.train)
    require(
        batch_size >= world_size,
        f"batch_size={batch_size} counts all ranks together, so it must be {world_size} or more.",
    )
    sequences = world_size * settings.trainer.accumulate_grad_batches
    needed = max(MIN_TRAINING_TOKENS, sequences * min(meta_network.net.context, _SHORTEST_CONTEXT))
    require(
        tokens >= needed,
        f"The text is too short: its training split has {tokens} tokens, and a net needs at "
        f"least {needed}. Give more text, or try model=ngram.",
    )


def shrink_to_text(
    settings: Settings, corpus: Corpus, meta_network: Network, world_size: int
) -> Settings:
    """Return settings whose context and batch size let one step fit in the training text."""
    require_enough_text(settings, corpus, meta_network, world_size)
    context, batch_size = meta_network.net.context, sequences_for_ranks(settings, world_size)
    settings = settings.with_values({"batch_size": batch_size})
    tokens = len(corpus.train) // settings.trainer.accumulate_grad_batches  # for one micro-batch
    if tokens >= context * batch_size:
        return settings
    shorter = min(context, max(_SHORTEST_CONTEXT, tokens // batch_size))
    smaller = max(world_size, min(batch_size, tokens // shorter))
    log.warning(
        "The training split has only %d tokens, so this run uses a context of %d (not %d) and a "
        "batch of %d (not %d).",
        *(len(corpus.train), shorter, context, smaller, batch_size),
    )
    requested = {"model.context": context, "batch_size": batch_size}
    used = {"model.context": shorter, "batch_size": smaller}
    used = {key: value for key, value in used.items() if value != requested[key]}
    return settings.with_choices(used).with_values(
        {"origins.requested": {key: requested[key] for key in used}}
    )


def require_training_memory(meta_network: Network, sequences: int, hardware: Hardware) -> None:
    """Refuse what cannot fit. The estimate is a lower bound, so nothing that fits is refused."""
    parameters = sum(parameter.numel() for parameter in meta_network.parameters())
    matrix_rows = sum(
        len(m.weight) for m in meta_network.net.modules() if isinstance(m, torch.nn.Linear)
    )
    tokens = sequences * meta_network.net.context
    activations = tokens * matrix_rows + min(LOGITS_AT_ONCE, tokens * meta_network.head.sizes[0])
    smaller = "Lower model.width or model.layers"
    if meta_network.net.gives_logits:
        smaller = "Start from a smaller model, lower model.context"
    what = f"Training {parameters:,} parameters on {sequences} sequences at once"
    fix = f"{smaller}, or halve batch_size and double trainer.accumulate_grad_batches."
    on_host = parameters * _BYTES_PER_PARAMETER + activations * 8
    if hardware.accelerator == "cuda":
        gpu_bytes = torch.cuda.get_device_properties(hardware.first_gpu).total_memory
        require_memory(parameters * 12 + activations * 2, what, fix, gpu_bytes)
        on_host = parameters * 8  # the first weights, and the best ones
    require_memory(on_host * hardware.topology.ranks_per_node, what, fix)
