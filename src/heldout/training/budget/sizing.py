"""Fits the sequence length and batch to a short text, and the net to the machine's memory."""

import torch

from heldout.nets.head import LOGITS_AT_ONCE
from heldout.nets.network import Network
from heldout.support.errors import log, require
from heldout.support.machine import require_memory
from heldout.training.trainer import Hardware

MIN_TRAINING_TOKENS = 32
_SHORTEST_CONTEXT = 8
# Weights, gradients, optimizer moments, the best weights, and a checkpoint of them all.
_BYTES_PER_PARAMETER = 32


def fit_to_text(
    tokens: int, context: int, batch_size: int, parts: int, ranks: int
) -> tuple[int, int]:
    """A context and batch size with which one step needs no more than the training text."""
    require(
        batch_size >= ranks,
        f"batch_size={batch_size} counts all ranks together, so it must be {ranks} or more.",
    )
    needed = max(MIN_TRAINING_TOKENS, ranks * parts * min(context, _SHORTEST_CONTEXT))
    require(
        tokens >= needed,
        f"The text is too short: its training split has {tokens} tokens, and a net needs at "
        f"least {needed}. Give more text, or try model=ngram.",
    )
    if tokens >= context * batch_size * parts:
        return context, batch_size
    shorter = min(context, max(_SHORTEST_CONTEXT, tokens // (batch_size * parts)))
    smaller = max(ranks, min(batch_size, tokens // (shorter * parts)))
    log.warning(
        "The training split has only %d tokens, so this run uses a context of %d (not %d) and a "
        "batch of %d (not %d).",
        *(tokens, shorter, context, smaller, batch_size),
    )
    return shorter, smaller


def require_room(outline: Network, sequences: int, hardware: Hardware) -> None:
    """Refuse what cannot fit. The estimate is a floor, so that it turns away nothing that would."""
    parameters = sum(parameter.numel() for parameter in outline.parameters())
    matrix_rows = sum(
        len(m.weight) for m in outline.net.modules() if isinstance(m, torch.nn.Linear)
    )
    tokens = sequences * outline.net.context
    activations = tokens * matrix_rows + min(LOGITS_AT_ONCE, tokens * outline.head.sizes[0])
    smaller = "Lower model.width or model.layers"
    if outline.net.gives_logits:
        smaller = "Start from a smaller model, lower model.context"
    what = f"Training {parameters:,} parameters on {sequences} sequences at once"
    fix = f"{smaller}, or halve batch_size and double trainer.accumulate_grad_batches."
    on_host = parameters * _BYTES_PER_PARAMETER + activations * 8
    if hardware.accelerator == "cuda":
        card = torch.cuda.get_device_properties(0).total_memory
        require_memory(parameters * 12 + activations * 2, what, fix, card)
        on_host = parameters * 8  # the first weights, and the best ones
    require_memory(on_host * hardware.layout.ranks_per_node, what, fix)
