"""The difference between two rows: its interval and its verdict, on the whole and by source."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from heldout.analysis.comparison.seed_groups import SeedGroup, shares_seeds
from heldout.scoring import statistics
from heldout.scoring.scores import Scores
from heldout.scoring.statistics import SeedLosses

NATS_PER_TOKEN, BITS_PER_BYTE = "nats per token", "bits per byte"
UNCLEAR = "no clear difference"


def seed_losses(group: SeedGroup, unit: str, scores: Sequence[Scores] | None = None) -> SeedLosses:
    """Return the losses of a row's seeds, or of `scores`, which holds a part of each seed's."""
    blocks = [each.blocks() for each in scores or [member.scores for member in group]]
    return SeedLosses.of(
        [
            (nats, tokens) if unit == NATS_PER_TOKEN else (nats / math.log(2), sizes)
            for nats, tokens, sizes in blocks
        ],
        seed_matters=group[0].seed is not None,
        seeds=[each.seed for each in group],
    )


def source_losses(groups: Sequence[SeedGroup], unit: str) -> list[dict[str, SeedLosses]]:
    """Return each row's losses on each source. All runs must have the same sources."""
    losses = []
    for group in groups:
        parts = [each.scores.by_source() for each in group]
        losses.append(
            {name: seed_losses(group, unit, [p[name] for p in parts]) for name in parts[0]}
        )
    return losses


def is_exactly_zero(difference: Mapping[str, Any]) -> bool:
    """Tell whether two rows have the same loss in every block of the text."""
    return bool(difference["ci95"] == [0, 0])


@dataclass(frozen=True)
class Judge:
    """Gives intervals and verdicts at the level that all comparisons of one command share."""

    comparisons: int  # the number of intervals that must hold together
    min_effect: float | None
    may_pair_seeds: bool

    def for_parts(self, count: int) -> "Judge":
        """Return the judge of `count` parts of the text, whose intervals all hold together."""
        return dataclasses.replace(self, comparisons=self.comparisons * count)

    def difference(
        self, groups: tuple[SeedGroup, SeedGroup], a: SeedLosses, b: SeedLosses
    ) -> dict[str, Any]:
        """Return the keys of a difference in `compare --json`, for row a minus row b."""
        paired = self.may_pair_seeds and shares_seeds(*groups)
        interval = statistics.difference_interval(a, b, self.comparisons, paired)
        difference = float(a.losses.mean()) - float(b.losses.mean())
        counts_seeds = not (a.has_one_seed or b.has_one_seed)
        verdict = self._verdict(difference, interval)
        seeds_needed = None
        if any(group[0].is_running for group in groups):
            verdict += " (so far)"
        elif verdict == UNCLEAR and interval != (0, 0):
            seeds_needed = statistics.seeds_needed(a, b, self.comparisons, paired, self.min_effect)
        elif verdict != UNCLEAR and interval and not counts_seeds:
            verdict += " (one seed)"
        return {
            "difference": difference,
            "ci95": interval and list(interval),
            "significant": interval is not None and (interval[0] > 0 or interval[1] < 0),
            "counts_seeds": counts_seeds,
            "verdict": verdict,
            "paired_seeds": paired,
            "seeds_needed": None if seeds_needed == math.inf else seeds_needed,
            "needs_more_text": seeds_needed == math.inf,
        }

    def _verdict(self, difference: float, interval: tuple[float, float] | None) -> str:
        if interval is None:
            return "too little text to say" if math.isfinite(difference) else "infinite loss"
        low, high = interval
        if self.min_effect is not None and -self.min_effect <= low and high <= self.min_effect:
            return "equivalent"
        return "worse" if low > 0 else "better" if high < 0 else UNCLEAR
