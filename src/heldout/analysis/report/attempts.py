"""The chart of a loop of `heldout try`. attempts.html has the table."""

from heldout.analysis.comparison.equal_terms import BITS_PER_BYTE, NATS_PER_TOKEN
from heldout.analysis.report.drawing import Chart, Point, Series
from heldout.runs.ledger import Ledger


def progress(ledger: Ledger) -> Chart:
    """Return each attempt's loss, and that of the best so far."""
    per_byte = any(each.unit == BITS_PER_BYTE for each in ledger.attempts)
    losses = {e.number: e.bits_per_byte if per_byte else e.loss for e in ledger.attempts}
    bests = [(each.number, losses[each.number] or 0) for each in ledger.bests]
    # A bad attempt would flatten the rest, so it stands at the top edge, with those that failed.
    top = bests[0][1] + max(bests[0][1] - bests[-1][1], 0.03 * bests[0][1])
    points: dict[str, list[Point]] = {"kept": [], "discarded": [], "failed": []}
    for each in ledger.attempts:
        loss = losses[each.number]
        more = {"measured": loss, "note": each.note}
        point = Point(each.number, min(loss or top, top), more=more, is_hollow=(loss or top) >= top)
        points.get(each.outcome, points["kept"]).append(point)
    ends = [*(number for number, _ in bests[1:]), ledger.attempts[-1].number]
    steps = [(x, y) for (start, y), end in zip(bests, ends, strict=True) for x in (start, end)]
    return Chart(
        "attempts",
        "Every attempt, and the best so far",
        "A hollow point is higher than it is drawn, or has no loss. An attempt is kept for its "
        "seeds' low loss, so the line is a little optimistic.",
        "attempt",
        f"loss ({BITS_PER_BYTE if per_byte else NATS_PER_TOKEN})",
        [Series(name, own, line=steps * (name == "kept")) for name, own in points.items() if own],
    )
