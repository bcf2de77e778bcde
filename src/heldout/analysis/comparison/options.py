"""The options that `compare`, `report` and `study` share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from heldout.support.errors import require


@dataclass(frozen=True)
class CompareOptions:
    baseline: str | None = None  # an arm's name, a run's folder, or KEY=VALUE
    by: Sequence[str] = ()  # there is one comparison for each value of these keys
    best_of: Sequence[str] = ()  # each arm keeps only its best value of these keys
    min_effect: float | None = None  # an interval within plus or minus this is "equivalent"

    def __post_init__(self) -> None:
        for name, flag in [("by", "--by"), ("best_of", "--best-of")]:
            given = getattr(self, name)
            keys = [key.lstrip("+") for key in ([given] if isinstance(given, str) else given)]
            object.__setattr__(self, name, tuple(dict.fromkeys(keys)))
            for key in keys:
                require(
                    "=" not in key,
                    f"{flag} takes a key alone, without a value. Write {flag} {key.split('=')[0]}",
                )
        require(
            "seed" not in self.best_of,
            "--best-of cannot take seed, because the best seed is only luck. Leave it out, and "
            "the seeds are averaged.",
        )
        for key in self.by:
            require(key not in self.best_of, f"Give {key} to --by or to --best-of, not to both.")
        require(self.baseline != "", "--baseline needs a run's folder, or KEY=VALUE.")
        require(
            self.min_effect is None or 0 < self.min_effect < math.inf,
            f"--min-effect must be above 0, not {self.min_effect}.",
        )

    def with_defaults(self, defaults: "CompareOptions") -> "CompareOptions":
        """Fill in what was not given from a study's own options."""
        by = self.by or [key for key in defaults.by if key not in self.best_of]
        return CompareOptions(
            self.baseline or defaults.baseline,
            by,
            self.best_of,
            self.min_effect or defaults.min_effect,
        )

    def arguments(self) -> list[str]:
        """Return the command-line flags that give these options."""
        flags = [
            ("--baseline", self.baseline),
            *(("--by", key) for key in self.by),
            *(("--best-of", key) for key in self.best_of),
            ("--min-effect", self.min_effect),
        ]
        return [word for flag, value in flags if value is not None for word in (flag, str(value))]
