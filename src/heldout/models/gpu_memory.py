"""Fits a scoring batch into the GPU's free memory, by scoring a few of its rows at a time."""

from collections.abc import Callable

import numpy as np
import torch

from heldout.scoring.model import Ids, LogProbs, Mask
from heldout.support.errors import HeldoutError, is_out_of_gpu_memory

# The fraction of free memory to use. The rest covers fragmentation and cuBLAS and cuDNN workspaces.
_USABLE_SHARE = 0.8


def free_gpu_bytes(device: torch.device) -> float:
    """Return the memory that new tensors can take on a CUDA GPU, and infinity on other devices."""
    if device.type != "cuda":
        return float("inf")
    # The driver counts the blocks that torch keeps for reuse as taken.
    reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + reusable


class BatchSplitter:
    """Scores a batch in parts that fit the free memory, and halves them if it still runs out.

    The rows of a batch are independent, so splitting changes the result only by rounding.
    """

    def __init__(self) -> None:
        # Running out lowers this for later batches too, so that they do not repeat the attempt.
        self._max_tokens = float("inf")

    def score(
        self,
        log_probs: Callable[[Ids, Ids, Mask], LogProbs],
        batch: tuple[Ids, Ids, Mask],
        device: torch.device,
        bytes_needed: Callable[[int, int], int],
    ) -> LogProbs:
        """Return `log_probs(*batch)`, where `batch` holds the inputs, targets and scored mask.

        `bytes_needed(rows, time)` estimates the peak memory of one call of `log_probs`.
        """
        inputs, targets, scored = batch
        (rows, time), usable = inputs.shape, _USABLE_SHARE * free_gpu_bytes(device)
        while rows > 1 and (rows * time > self._max_tokens or bytes_needed(rows, time) > usable):
            rows = (rows + 1) // 2
        results, done = [], 0
        while done < len(inputs):
            part = slice(done, done + rows)
            try:
                results.append(log_probs(inputs[part], targets[part], scored[part]))
                done += rows
            except RuntimeError as error:
                if not is_out_of_gpu_memory(error):
                    raise
                if rows == 1:
                    raise _window_too_large(time) from None
                # The failed call's tensors are freed with `error`, before the next attempt.
                rows = (rows + 1) // 2
                self._max_tokens = rows * time
        return np.concatenate(results)


def _window_too_large(tokens: int) -> HeldoutError:
    return HeldoutError(
        f"The GPU ran out of memory while scoring a single window of {tokens:,} tokens, so a "
        "smaller batch cannot help. Stop other programs that use this GPU, if there are any.\n"
        "In training, use a smaller model, a lower model.context or trainer=cpu. With a saved "
        "model, use --device cpu, or in eval and score a shorter --window."
    )
