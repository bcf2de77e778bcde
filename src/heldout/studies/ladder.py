"""The length and the shape that follow from each size of `study --ladder`."""

import math
from collections.abc import Iterator, Sequence

from heldout.analysis.comparison.ladder import MOST_EPOCHS
from heldout.config import AUTO, LEARNING_RATES
from heldout.plan import step_limit, tokens_per_step
from heldout.runs.study_folder import BASELINE
from heldout.studies.design import Arm, Cell, Launcher, merged
from heldout.support.errors import log, require
from heldout.training.jobs import train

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
            if epochs > MOST_EPOCHS:
                log.warning("Above %d epochs, a ladder says nothing of larger sizes.", MOST_EPOCHS)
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
