# MOVED
# ruff: noqa
from heldout.models.adaptive import STEP_TOKENS as STEP_TOKENS
from heldout.models.adaptive import MemberOutputs as MemberOutputs
