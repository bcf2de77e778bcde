# MOVED
# ruff: noqa
from heldout.analysis.export.transformers_folder import write_fine_tuned as write_fine_tuned
