"""`study --ladder`: the length and shape of each size, and what the sizes' losses show."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from heldout.analysis.comparison.compare import Comparison, Row
from heldout.analysis.comparison.grouping import grouped
from heldout.analysis.formatting import settings_text
from heldout.config import AUTO, LEARNING_RATES
from heldout.plan import step_limit, tokens_per_step
from heldout.runs.study_folder import BASELINE
from heldout.scoring import scaling as curves
from heldout.scoring.scaling import MIN_SIZES, Estimate, Sizes
from heldout.studies.design import Arm, Cell, Launcher, merged
from heldout.support.errors import log, require
from heldout.training.jobs import train

# Up to here, repeated text is nearly as good as new (Muennighoff et al., 2023).
_MOST_EPOCHS = 4
_LEAST_GROWTH = 1.05  # a multiplier that moves by less has no direction worth naming
# A cluster's login node may lack the hardware that jobs ask for, and a net's size needs none.
_ON_ONE_CPU = ("accelerator=cpu", "devices=1", "num_nodes=1", "strategy=auto", "precision=auto")


class _Size:
    """What a job would come to. This trains nothing, and builds its net on the meta device."""

    def __init__(self, overrides: Sequence[str], launcher: Launcher) -> None:
        from heldout.training.records.cost import embedding_parameters  # which needs torch

        job = launcher.job(merged(overrides, (f"trainer.{each}" for each in _ON_ONE_CPU)))
        has_clock = job.config.budget.minutes or job.config.trainer.max_time
        require(
            job.config.model_kind == "neural" and not has_clock,
            "--ladder grows the training tokens of a single net, which no clock may stop. Give the "
            "first size's length as trainer.max_steps, with budget.minutes=null.",
        )
        corpus, config = train.check(job)
        net = config.meta_network(corpus.tokenizer.size)
        self.asked, self.planned = job.config.values(), config.values()
        self.parameters = sum(each.numel() for each in net.parameters()) - embedding_parameters(net)
        self.text_tokens, self.step_tokens = len(corpus.train), tokens_per_step(config)
        self.tokens = (step_limit(config, self.text_tokens) or 0) * self.step_tokens


def grown_cells(cells: Sequence[Cell], launcher: Launcher) -> Iterator[tuple[list[str], float]]:
    """Yield each cell's further overrides, and a guess at the factor on its time.

    Tokens grow as the baseline's parameters do, so that no change gets more for being larger.
    """
    firsts, growth = dict[Arm, _Size](), 1.0
    for cell in cells:
        size = _Size(cell.overrides, launcher)
        first = firsts[cell.arm] = firsts[cell.arm] if cell.condition.rung else size
        if added := list(_following_the_width(first, size)):
            size = _Size(merged(cell.overrides, added), launcher)
        if is_baseline := cell.arm.name == BASELINE:
            before, growth = growth, size.parameters / max(1, first.parameters)
            require(
                growth > before or not cell.condition.rung,
                "Each size of --ladder must have more non-embedding parameters than the one "
                "before. To vary a setting that is no size, use --across.",
            )
        steps = round(first.tokens * growth / size.step_tokens)
        if is_baseline:
            epochs = steps * size.step_tokens / size.text_tokens
            line = f"{size.parameters:,} non-embedding parameters, {steps:,} steps"
            log.info("%s: %s, %.2f epochs.", cell.condition.name, line, epochs)
            if epochs > _MOST_EPOCHS:
                log.warning("Above %d epochs, a ladder says nothing of larger sizes.", _MOST_EPOCHS)
        # An `auto` batch could follow the length, and a class's other rates its tuned optimizer.lr.
        held = ["batch_size", *(() if "optimizer.kind" in size.planned else LEARNING_RATES)]
        added += [f"++{key}={size.planned[key]}" for key in held if size.planned.get(key)]
        added += [f"trainer.max_steps={steps}", "trainer.max_epochs=null"]
        # A small net's time for each token grows about as its width does.
        yield added if cell.condition.rung else [], growth * math.sqrt(growth)


def _following_the_width(first: _Size, size: _Size) -> Iterator[str]:
    """Grow an `auto` hidden size and number of heads with the width, so the net keeps its shape."""
    width, first_width = size.planned.get("model.width"), first.planned.get("model.width")
    if not width or not first_width or width == first_width:
        return
    for key in ("model.hidden", "model.heads"):
        if size.asked.get(key) == AUTO and first.planned.get(key):
            wanted = first.planned[key] * width / first_width
            counts = [round(wanted)]
            if key == "model.heads":  # each has an even width, and each key has as many queries
                groups = size.planned.get("model.kv_heads") or 1
                counts = [n for n in range(groups, width + 1, groups) if width % (2 * n) == 0]
            best = min(counts, key=lambda count: abs(math.log(count / wanted)), default=1)
            yield f"{key}={best}"


def scaling(comparisons: Sequence[Comparison], keys: Sequence[str]) -> list[dict[str, Any]]:
    """Return `scaling` of `study --json`. The conditions' `keys` are those that set the size."""

    def others(comparison: Comparison) -> dict[str, Any]:
        return {key: value for key, value in comparison.by.items() if key not in keys}

    entries = []
    for place, sizes in grouped(comparisons, lambda each: settings_text(others(each))).items():
        sizes.sort(key=lambda each: each.reference.cost.train_flops or 0)
        pairs = [(each, row) for each in sizes for row, _ in each.differences]
        changes = grouped(pairs, lambda pair: pair[1].name)
        found = {name: _worth(own) for name, own in changes.items()}
        for name, entry in (found or {sizes[0].reference.name: _next_size(sizes)}).items():
            entry["sentence"] = f"{f'At {place}, ' if place else ''}{name} {entry['sentence']}."
            entries.append({"name": name, "condition": others(sizes[0])} | entry)
    return entries


def sizes_of(rows: Sequence[Row]) -> Sizes:
    return Sizes(np.array([row.cost.train_flops for row in rows], float), [r.losses for r in rows])


def _worth(pairs: Sequence[tuple[Comparison, Row]]) -> dict[str, Any]:
    comparisons = [each for each, _ in pairs]
    arms = [each.reference for each in comparisons], [row for _, row in pairs]
    reason = _why_no_curve(comparisons, arms)
    if reason or not (worth := curves.worth(*map(sizes_of, arms))):
        reason = reason or "no size of one arm reaches a loss of the other"
        nothing = dict.fromkeys(["compute_multiplier", "ci95", "smallest", "largest", "trend"])
        return nothing | {"declined": reason, "sentence": f"gets no multiplier, because {reason}"}

    def fields(estimate: Estimate) -> dict[str, Any]:
        return {"compute_multiplier": estimate.value, "ci95": [estimate.low, estimate.high]}

    trend, reason, growth = None, _why_not_beyond(arms), worth.growth
    if reason:
        outlook = f". That says nothing of larger sizes, because {reason}"
    elif growth.low <= 1 <= growth.high or max(growth.value, 1 / growth.value) < _LEAST_GROWTH:
        outlook = ", with no clear trend with size"
    else:
        trend = "growing" if growth.value > 1 else "shrinking"
        outlook = (
            f", and {trend} with size (from {worth.smallest.value:.2f} to "
            f"{worth.largest.value:.2f})"
        )
    sentence = "is worth {:.2f} times the compute (95%: {:.2f} to {:.2f})".format(*worth.mean)
    ends = {"smallest": fields(worth.smallest), "largest": fields(worth.largest)}
    outcome = {"trend": trend, "declined": reason, "sentence": sentence + outlook}
    return fields(worth.mean) | ends | outcome


def _next_size(comparisons: Sequence[Comparison]) -> dict[str, Any]:
    """Predict the loss after one more step like the last."""
    rows = [each.reference for each in comparisons]
    if reason := _why_no_curve(comparisons, [rows]) or _why_not_beyond([rows], one_more=True):
        sentence = f"gets no prediction for a larger size, because {reason}"
        return {"next": None, "declined": reason, "sentence": sentence}
    arm = sizes_of(rows)
    ratio = arm.flops[-1] / arm.flops[-2]
    loss, low, high = curves.predict(arm, flops := float(ratio * arm.flops[-1]))
    return {
        "next": {"train_flops": flops, "loss": loss, "ci95": [low, high]},
        "declined": None,
        "sentence": f"should reach {loss:.3f} {comparisons[0].unit} (95%: {low:.3f} to {high:.3f}) "
        f"at the next size, with {ratio:.1f} times the compute of the largest ({flops:.1e} FLOPs)",
    }


def _why_no_curve(comparisons: Sequence[Comparison], arms: Sequence[Sequence[Row]]) -> str | None:
    rows = [row for arm in arms for row in arm]
    if len(comparisons) < MIN_SIZES:
        return f"it has a result at fewer than {MIN_SIZES} sizes"
    has_obstacle = any(row.difference and row.difference.obstacle for row in rows)
    if has_obstacle or len({each.scale for each in comparisons}) > 1:
        return "the losses do not all measure the same thing"
    for arm in arms:
        sizes = sizes_of(arm)
        if not (np.diff(sizes.flops) > 0).all():
            return f"the FLOPs of {arm[0].name} are unknown, or do not grow with each size"
        if not (np.isfinite(sizes.means).all() and (np.diff(sizes.means) < 0).all()):
            return f"the loss of {arm[0].name} does not fall with each size"
    return None


def _why_not_beyond(arms: Sequence[Sequence[Row]], one_more: bool = False) -> str | None:
    """Say why the curves cannot be followed beyond the largest size, or to `one_more`."""
    for arm in arms:
        epochs = [row.first.run.metrics()[-1]["epoch"] for row in arm]
        if (most := max(*epochs, one_more and epochs[-1] ** 2 / epochs[-2])) > _MOST_EPOCHS:
            return (
                f"{'the next size would read' if one_more else 'the largest reads'} the training "
                f"text {most:.1f} times, and the limit is {_MOST_EPOCHS}. Use a longer text, or "
                "shorter runs"
            )
        if not curves.fits_well(sizes_of(arm)):
            return f"the losses of {arm[0].name} do not follow a power law"
    return None
