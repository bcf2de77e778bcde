# MOVED
# ruff: noqa
from heldout.training.mix import fit_mixture as fit_mixture
from heldout.training.mix import members_of as members_of
from heldout.training.mix import mix as mix
from heldout.training.mix import require_mixable_text as require_mixable_text
from heldout.training.mix import score_member as score_member
from heldout.training.mix import training_record as training_record
defaults_in = None  # TEMPORARY, for tests/support.py
