"""The update of Muon (Jordan et al., 2024): a step along each matrix's orthogonalised gradient."""

from collections import defaultdict

import torch
from torch import Tensor

# The Newton-Schulz polynomial, which pushes singular values to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 4
# Up to this shorter side, a GPU takes longer to launch a product than to compute it.
_SMALL = 384


def newton_schulz(x: Tensor) -> Tensor:
    """Orthogonalise each of the wide matrices [count, rows, columns], approximately."""
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def add_orthogonalised(
    parameters: list[Tensor], updates: list[Tensor], lr: float, dtype: torch.dtype
) -> None:
    """Step against each update, in batches of matrices that share their products.

    Neither transposing a matrix nor adding columns of zeros changes its result. So a batch can hold
    several shapes, which repays the arithmetic on the zeros only for small matrices on a GPU.
    """
    batches: dict[object, dict[torch.Size, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, update in enumerate(updates):
        short, long = sorted(update.shape)
        is_padded = update.is_cuda and short <= _SMALL and long <= 4 * short
        batches[short if is_padded else (short, long)][update.shape].append(index)

    for by_shape in batches.values():
        order = [index for indices in by_shape.values() for index in indices]
        stacks = [torch.stack([updates[index] for index in each]) for each in by_shape.values()]
        short, long = min(map(min, by_shape)), max(map(max, by_shape))
        batch = stacks[0].new_zeros(len(order), short, long, dtype=dtype)
        for stack, place in zip(stacks, _places(batch, stacks), strict=True):
            place.copy_(stack)
        for stack, place in zip(stacks, _places(newton_schulz(batch), stacks), strict=True):
            torch.mul(place, max(1, stack.shape[1] / stack.shape[2]) ** 0.5, out=stack)
        steps = [matrix for stack in stacks for matrix in stack]
        torch._foreach_add_([parameters[index] for index in order], steps, alpha=-lr)


def _places(batch: Tensor, stacks: list[Tensor]) -> list[Tensor]:
    """Return the views of a batch of wide matrices that have the shapes of these stacks."""
    parts = zip(batch.split([len(each) for each in stacks]), stacks, strict=True)
    views = [(part[..., : max(stack.shape[1:])], stack) for part, stack in parts]
    return [view if view.shape == stack.shape else view.mT for view, stack in views]
