"""Experts that predict what came when a net was last in a like state: the continuous cache of
Grave, Joulin and Usunier (2017), with a preference for the latest tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

SPAN = 2048  # tokens remembered
# An earlier token's weight is exp(sharpness * cosine) / (distance + NEAR) ** fading.
EXPERTS = ((12.0, 1.0), (30.0, 0.6))  # sharpness and fading
NEAR = 20
COLUMNS = 2 * len(EXPERTS) + 1
_ROWS = 128  # at once, so that memory does not grow with the window


class NeuralCache:
    def __init__(self, width: int, device: torch.device) -> None:
        self._states = torch.zeros(0, width, device=device)
        self._tokens = torch.zeros(0, dtype=torch.int64, device=device)

    @torch.no_grad()
    def read(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """[n, COLUMNS]: each expert's probability of the target, and then cues. A row uses only
        the rows before it, so a text's first is NaN."""
        slices = zip(hidden.split(_ROWS), targets.split(_ROWS), strict=True)
        return torch.cat([self._read(*each) for each in slices])

    def _read(self, hidden: Tensor, targets: Tensor) -> Tensor:
        own = F.normalize(hidden, dim=1)
        self._states = torch.cat([self._states[-SPAN:], own])
        self._tokens = torch.cat([self._tokens[-SPAN:], targets])
        places = torch.arange(len(self._tokens), device=own.device, dtype=own.dtype)
        distances = places[-len(own) :, None] - places  # [n, remembered + n]
        cosines = (own @ self._states.T).masked_fill_(distances <= 0, -torch.inf)
        ages, came = distances.clamp_(min=0).add_(NEAR).log_(), targets[:, None] == self._tokens
        shares, cues = [], [5 * (cosines.amax(1).clamp(min=0) - 0.7)]  # of a size near 1
        for sharpness, fading in EXPERTS:
            weights = (sharpness * cosines).sub_(ages, alpha=fading).softmax(1)
            shares.append((weights * came).sum(1))
            cues.append(weights.amax(1))
        return torch.stack([*shares, *cues], 1)
