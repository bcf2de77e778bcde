"""Dynamic evaluation (`--adapt`): a model learns from the text that it has already scored.

model.py mixes the experts of the other modules. Only gradient_steps.py and context_mixer.py need
torch, so an n-gram model adapts without it.
"""

from typing import NamedTuple

from heldout.models.gate import ExpertOutputs, Floats
from heldout.scoring.model import LogProbs

# A net scores this many tokens between gradient steps. The neural cache and context mixing begin
# after the first of them, so that shorter texts need neither, and can share batches.
STEP_TOKENS = 128


class MemberOutputs(NamedTuple):
    own: LogProbs  # [tokens, 1 + features]: log-probabilities and gate features
    # Only a net has these two. The second holds its log-odds for each decision of context mixing.
    neural_cache: ExpertOutputs | None = None
    decision_logits: Floats | None = None
