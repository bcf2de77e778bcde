# MOVED
# ruff: noqa
from heldout.data.tokenizers.pretrained import rules_sha256 as rules_sha256
