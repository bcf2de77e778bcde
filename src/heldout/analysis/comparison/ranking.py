# MOVED
# ruff: noqa
from heldout.analysis.comparison.compare import Comparison as Comparison
from heldout.analysis.comparison.compare import compare_folders as compare_folders
from heldout.analysis.comparison.tables import as_json as as_json
from heldout.analysis.comparison.scored_runs import load_with_baseline as load_with_baseline
