# TEMPORARY, until cli/compare.py and api.py use heldout.options.
from typing import Any

from heldout import options


def CompareOptions(baseline: Any, by: Any, best_of: Any, min_effect: Any) -> Any:
    return options.CompareOptions(baseline, by, best_of, min_effect=min_effect)
