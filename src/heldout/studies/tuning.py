"""The logarithmic grid on which a study tunes every arm with the same number of trials.

A point of the grid is a whole number, and stands for the factor 10 ** (point / 4) on an arm's own
value. The search uses the even points, which are about 3 times apart. It ends with the two odd
points beside each arm's best, and a parabola through the losses there gives the value to use.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.support import schema
from heldout.support.errors import HeldoutError, require

Losses = Mapping[int, float]  # the validation loss at each point tried; infinite for a bad trial

LIMIT = 8  # a factor of 100
LEAST_TRIALS, MOST_TRIALS = 3 + 2, 9 + 2
# Other settings that start as a whole number, such as a width, stay one while they are tuned.
_REAL_NUMBERS = re.compile(r"lr_scale|.*[._](lr|weight_decay|gradient_clip_val)")


def starting_value(config: Mapping[str, Any], key: str) -> float:
    """Return the value around which a setting is tuned."""
    values = schema.flatten(config)
    require(
        key in values,
        "The baseline and every change must have the setting that --tune names. "
        f"{schema.unknown_key(key, [*values], '')}",
    )
    value = values[key]
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        raise HeldoutError(
            f"--tune multiplies {key}, so it must start as a number above 0, and not as {value}. "
            f"Add an override such as {key}=0.1."
        )
    return float(value) if _REAL_NUMBERS.fullmatch(key) else value


def value_at(point: float, own_value: float) -> float:
    """Return the value to try. A setting that is a whole number stays one."""
    if point == 0:
        return own_value
    value = float(f"{own_value * 10 ** (point / 4):.3g}")
    return max(1, round(value)) if isinstance(own_value, int) else value


def best_point(losses: Losses) -> int:
    """Return the point with the lowest loss. Of equal ones, it is the nearest to the centre."""
    if all(map(math.isinf, losses.values())):
        return min(losses)  # if every trial diverged, the only hope is a lower value
    return min(losses, key=lambda point: (losses[point], abs(point)))


def optimum(losses: Losses) -> float:
    """Return the minimum of a parabola through the best point and its two neighbours.

    The best point alone would not be fair: seeds are compared precisely enough to find an arm
    "worse" merely because its optimum lies between two points of the grid.
    """
    best, centre = best_point(losses), best_point(_even(losses))
    points = range(best - 1, best + 2)
    if all(losses.get(centre + side, math.inf) < losses[centre] for side in (-1, 1)):
        points = range(centre - 2, centre + 3)  # two minima are noise, which more points average
    fitted = [losses.get(point, math.inf) for point in points]
    if not all(map(math.isfinite, fitted)) or len(set(fitted)) == 1:
        return best
    curvature, slope, _ = np.polyfit(points, fitted, deg=2)
    vertex = float(-slope / (2 * curvature)) if curvature > 0 else math.inf
    return vertex if points[0] < vertex < points[-1] else best


def wider_points(arms: Sequence[Losses]) -> list[int]:
    """Return the even points that all these arms should try next, or [] if none."""
    tried = sorted(_even(arms[0]))
    if tried == [0]:
        return [-2, 2]
    best = {best_point(_even(each)) for each in arms}
    beyond = {tried[0]: tried[0] - 2, tried[-1]: tried[-1] + 2}
    return [point for edge, point in beyond.items() if edge in best and abs(point) <= LIMIT]


def finer_points(losses: Losses) -> list[int]:
    """Return the two odd points nearest to an arm's best, within the limits."""
    best = best_point(_even(losses))
    if abs(best) < LIMIT:
        return [best - 1, best + 1]
    return [best - step if best > 0 else best + step for step in (1, 3)]


def _even(losses: Losses) -> Losses:
    return {point: loss for point, loss in losses.items() if point % 2 == 0}
