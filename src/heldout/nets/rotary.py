"""Rotary position embeddings (RoPE; Su et al., 2021)."""

import torch
from torch import Tensor, nn

ROPE_BASE = 1000


class RotaryEmbedding(nn.Module):
    """Rotates queries or keys [batch, heads, time, head_width] by the angles of their positions."""

    def __init__(self, base: float = ROPE_BASE) -> None:
        super().__init__()
        self.base = base

    def forward(self, x: Tensor) -> Tensor:
        cos_sin = rotary_cos_sin(torch.arange(x.shape[2], device=x.device), x.shape[3], self.base)
        return apply_rotary_emb(x.transpose(1, 2).contiguous(), cos_sin).to(x.dtype).transpose(1, 2)


def rotary_cos_sin(positions: Tensor, head_width: int, base: float = ROPE_BASE) -> Tensor:
    """Return the cosines and sines [time, 1, head_width / 2, 2] for `positions` [time]."""
    channels = torch.arange(0, head_width, 2, device=positions.device)
    inv_freq = base ** (channels / -head_width)
    angles = positions[:, None, None] * inv_freq
    return torch.stack([angles.cos(), angles.sin()], -1)


def apply_rotary_emb(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Rotate each pair of channels of [batch, time, heads, head_width] by its position's angle."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor fuses these, and has no code for complex tensors
        (real, imaginary), (cos, sin) = pairs.unbind(-1), cos_sin.unbind(-1)
        rotated = [real * cos - imaginary * sin, real * sin + imaginary * cos]
        return torch.stack(rotated, -1).flatten(-2)
    # In eager mode, a complex product does the same in one kernel.
    product = torch.view_as_complex(pairs) * torch.view_as_complex(cos_sin)
    return torch.view_as_real(product).flatten(-2)
