"""Variational dropout, with one mask for a whole sequence (Gal and Ghahramani, 2016)."""

import torch.nn.functional as F
from torch import Tensor


def locked_dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """Drop the same channels of [batch, time, channels] at every time step."""
    if not training or not p:
        return x
    return x * F.dropout(x.new_ones(x.shape[0], 1, x.shape[2]), p)
