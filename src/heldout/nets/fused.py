"""Three element-wise operations, each as a plain formula and with a backward pass by hand.

Autograd would spend several kernels on copies and zeros for each of them. The formula serves where
no gradient is needed, and under the compiler, which fuses it better.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from heldout.nets.tensors import constant


def _by_hand(x: Tensor) -> bool:
    return x.requires_grad and not torch.compiler.is_compiling()


def squared_relu(x: Tensor) -> Tensor:
    if _by_hand(x):
        return _SquaredReLU.apply(x)  # type: ignore[no-any-return]
    x = x.relu()
    return x * x


class _SquaredReLU(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := F.relu(x))
        return positive * positive

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(_zero(grad.dtype, grad.device), grad, *ctx.saved_tensors, value=2)


@constant
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def add_previous(x: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
    """Add to each position of [batch, time, width] a `share` [width] of the one before it."""
    if _by_hand(x):
        return _AddPrevious.apply(x, share, dtype)  # type: ignore[no-any-return]
    return torch.addcmul(x, F.pad(x[:, :-1], (0, 0, 1, 0)), share).to(dtype)


class _AddPrevious(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, share: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, share)
        output = torch.empty_like(x, dtype=dtype)
        output[:, :1] = x[:, :1]
        torch.addcmul(x[:, 1:], x[:, :-1], share, out=output[:, 1:])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, share = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_x[:, -1:] = grad[:, -1:]
        torch.addcmul(grad[:, :-1], grad[:, 1:], share, out=grad_x[:, :-1])
        return grad_x, (grad[:, 1:] * x[:, :-1]).sum((0, 1)), None


def rotate(pairs: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each row vector of `pairs` [..., 2] by its rotation in `matrices` [..., 2, 2]."""
    if torch.compiler.is_compiling():
        return (pairs[..., None] * matrices).sum(-2).to(pairs.dtype)
    return _Rotate.apply(pairs, matrices) if _by_hand(pairs) else _rotated(pairs, matrices)  # type: ignore[no-any-return]


def _rotated(pairs: Tensor, matrices: Tensor) -> Tensor:
    if pairs.is_cuda and pairs.element_size() == 2:  # complex numbers would need float32 copies
        first = torch.mul(pairs[..., :1], matrices[..., 0, :], out=torch.empty_like(pairs))
        return first.addcmul_(pairs[..., 1:], matrices[..., 1, :])
    numbers, turns = pairs.float().contiguous(), matrices[..., 0, :].contiguous()
    product = torch.view_as_complex(numbers) * torch.view_as_complex(turns)
    return torch.view_as_real(product).to(pairs.dtype)


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, pairs: Tensor, matrices: Tensor) -> Tensor:
        ctx.matrices = matrices
        return _rotated(pairs, matrices)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _rotated(grad, ctx.matrices.mT), None
