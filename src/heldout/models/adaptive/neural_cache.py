"""The neural cache of Grave, Joulin and Usunier (2017), with a preference for the latest tokens.

Its experts predict the tokens that followed earlier hidden states similar to the present one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

CACHE_SIZE = 2048  # in tokens
# An earlier token's weight is exp(sharpness * cosine) / (distance + DISTANCE_OFFSET) ** decay.
EXPERTS = ((12.0, 1.0), (30.0, 0.6))  # each expert's sharpness and decay
DISTANCE_OFFSET = 20
# Each expert gives a probability and a gate feature, and the highest cosine is one more feature.
COLUMNS = 2 * len(EXPERTS) + 1
_ROWS_AT_ONCE = 128  # so that memory does not grow with the window


class NeuralCache:
    """Stores the latest hidden states, each with the token that followed it."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._states = torch.zeros(0, width, device=device)
        self._tokens = torch.zeros(0, dtype=torch.int64, device=device)

    @torch.no_grad()
    def score_and_store(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return [n, COLUMNS]: the experts' probabilities of the targets, then the gate features.

        A row uses only the rows before it, so a text's first row is NaN.
        """
        slices = zip(hidden.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([self._score_and_store(*each) for each in slices])

    def _score_and_store(self, hidden: Tensor, targets: Tensor) -> Tensor:
        queries = F.normalize(hidden, dim=1)
        self._states = torch.cat([self._states[-CACHE_SIZE:], queries])
        self._tokens = torch.cat([self._tokens[-CACHE_SIZE:], targets])
        positions = torch.arange(len(self._tokens), device=queries.device, dtype=queries.dtype)
        distances = positions[-len(queries) :, None] - positions  # [n, cached + n]
        cosines = (queries @ self._states.T).masked_fill_(distances <= 0, -torch.inf)
        log_distances, is_target = (
            distances.clamp_(min=0).add_(DISTANCE_OFFSET).log_(),
            targets[:, None] == self._tokens,
        )
        probs, features = [], [5 * (cosines.amax(1).clamp(min=0) - 0.7)]  # scaled to about 1
        for sharpness, decay in EXPERTS:
            weights = (sharpness * cosines).sub_(log_distances, alpha=decay).softmax(1)
            probs.append((weights * is_target).sum(1))
            features.append(weights.amax(1))
        return torch.stack([*probs, *features], 1)
