# MOVED
# ruff: noqa
from heldout.analysis.export.transformers_folder import model_card as model_card
