"""The logarithmic grid on which a study tunes every arm with the same number of trials.

A point of the grid is a whole number, and stands for the factor 10 ** (point / 4) on an arm's own
value. The search uses the even points, which are about 3 times apart. It ends with the two odd
points beside each arm's best, and a parabola through the losses there gives the value to use.

A ladder's later sizes start at the value for the size before, which is near their optimum. Their
search moves by single points, and so it is over once the best has two neighbours.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heldout.support import schema
from heldout.support.errors import require

Losses = Mapping[int, float]  # the validation loss at each point tried; infinite for a bad trial

WIDE, NARROW = 2, 1  # the points between two trials: at first, and at a ladder's later sizes
REACH = 4  # the most such strides from the start, which when wide make a factor of 100
LEAST_TRIALS, MOST_TRIALS = {WIDE: 3 + 2, NARROW: 3}, {WIDE: 9 + 2, NARROW: 9}
# Other settings that start as a whole number, such as a width, stay one while they are tuned.
_REAL_NUMBERS = re.compile(r"lr_scale|.*[._](lr|weight_decay|gradient_clip_val)")
# optimizer.matrices.lr takes the place of optimizer.lr, so each stands for the other.
_OF_MATRICES = re.compile(r"^optimizer\.(matrices\.)?(?=(lr|weight_decay)$)")


def require_tunable(key: str, arms: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a key that none of these arms, each given by its dotted settings, can tune."""
    known = {name: value for each in arms for name, value in each.items()}
    hint = "To tune an argument of your own class, give it a value in the --change."
    require(key in known, f"--tune: {schema.unknown_key(key, known, '')}\n{hint}")
    require(
        any(_is_factor(each.get(key)) for each in arms),
        f"--tune multiplies {key}, so it must start as a number above 0, and not as {known[key]}. "
        f"Add an override such as {key}=0.1.",
    )


def starting_point(settings: Mapping[str, Any], key: str) -> tuple[str, float]:
    """Return the setting on which an arm spends the trials for `key`, and its value.

    An arm that lacks the key, or has it turned off, tunes lr_scale, and so gets the same effort.
    """
    keys = [_OF_MATRICES.sub(f"optimizer.{each}", key) for each in ("matrices.", "")]
    key = next((each for each in keys if _is_factor(settings.get(each))), "lr_scale")
    require_tunable(key, [settings])
    return key, float(settings[key]) if _REAL_NUMBERS.fullmatch(key) else settings[key]


def _is_factor(value: Any) -> bool:
    return type(value) in (int, float) and value > 0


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
    best, centre = best_point(losses), best_point(_every(WIDE, losses))
    points = range(best - 1, best + 2)
    if all(losses.get(centre + side, math.inf) < losses[centre] for side in (-1, 1)):
        points = range(centre - 2, centre + 3)  # two minima are noise, which more points average
    fitted = [losses.get(point, math.inf) for point in points]
    if not all(map(math.isfinite, fitted)) or len(set(fitted)) == 1:
        return best
    curvature, slope, _ = np.polyfit(points, fitted, deg=2)
    vertex = float(-slope / (2 * curvature)) if curvature > 0 else math.inf
    return vertex if points[0] < vertex < points[-1] else best


def wider_points(arms: Sequence[Losses], stride: int) -> list[int]:
    """Return the points that all these arms should try next, or [] if none."""
    tried = sorted(_every(stride, arms[0]))
    if tried == [0]:
        return [-stride, stride]
    best = {best_point(_every(stride, each)) for each in arms}
    beyond = {tried[0]: tried[0] - stride, tried[-1]: tried[-1] + stride}
    return [p for edge, p in beyond.items() if edge in best and abs(p) <= REACH * stride]


def finer_points(losses: Losses) -> list[int]:
    """Return the two odd points nearest to an arm's best in a wide search, within the limits."""
    best = best_point(_every(WIDE, losses))
    if abs(best) < REACH * WIDE:
        return [best - 1, best + 1]
    return [best - step if best > 0 else best + step for step in (1, 3)]


def _every(stride: int, losses: Losses) -> Losses:
    return {point: loss for point, loss in losses.items() if point % stride == 0}
