"""The length and the shape that follow from each size of `study --ladder`."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from heldout.config import AUTO, Values
from heldout.plan import step_limit
from heldout.runs.study_folder import BASELINE
from heldout.studies.design import Arm, Cell, Launcher, merged
from heldout.support.errors import log, require
from heldout.training import train

# A cluster's login node may lack the hardware that jobs ask for, and a net's size needs none.
_ON_ONE_CPU = ("accelerator=cpu", "devices=1", "num_nodes=1", "strategy=auto", "precision=auto")


class _Size(NamedTuple):
    asked: Values  # the settings as they were given, with `auto`
    planned: Values
    parameters: int  # outside the embeddings
    steps: int
    tokens_per_step: int
    text_tokens: int


class Ladder:
    """Works out what each cell needs beside its size. It takes a study's cells in their order."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._first, self._growth = launcher, dict[Arm, _Size](), 1.0

    def grow(self, cell: Cell) -> tuple[list[str], float]:
        """Return the overrides to add, and the factor by which they grow the training tokens.

        That factor is the baseline's in every arm, so that a change gets no more tokens for being
        larger.
        """
        size, added = self._size(cell.overrides), list[str]()
        if not cell.smaller:
            self._first[cell.arm], self._growth = size, 1.0
        first = self._first[cell.arm]
        if shape := list(_following_the_width(first, size)):
            size = self._size(merged(cell.overrides, shape))
        if cell.smaller and cell.arm.name == BASELINE:
            require(
                0 < first.parameters * self._growth < size.parameters - 0.5,
                "Each size of --ladder must have more non-embedding parameters than the one "
                "before. To vary a setting that is no size, use --across.",
            )
            self._growth = size.parameters / first.parameters
        steps = round(first.steps * first.tokens_per_step * self._growth / size.tokens_per_step)
        if cell.smaller:  # a batch that is `auto` could otherwise change with the length
            added = [f"trainer.max_steps={steps}", "trainer.max_epochs=null"]
            added += [f"batch_size={size.planned['batch_size']}", *shape]
        if cell.arm.name == BASELINE:
            tokens = steps * size.tokens_per_step
            log.info(
                "%s: %s non-embedding parameters, %s steps, %s tokens (%.2g epochs).",
                *(cell.condition.name, f"{size.parameters:,}", f"{steps:,}", f"{tokens:,}"),
                tokens / size.text_tokens,
            )
        return added, self._growth

    def _size(self, overrides: Sequence[str]) -> _Size:
        from heldout.training.cost import embedding_parameters  # which needs torch

        job = self._launcher.job(merged(overrides, (f"trainer.{each}" for each in _ON_ONE_CPU)))
        require(job.config.model_kind == "neural", "--ladder needs a single net in each arm.")
        require(
            not (job.config.budget.minutes or job.config.trainer.max_time),
            "--ladder grows the training tokens, so no clock may end a run. Give the length of the "
            "first size as trainer.max_steps, with budget.minutes=null and no trainer.max_time.",
        )
        corpus, config = train.check(job)
        network, context = config.meta_network(corpus.tokenizer.size), config.context()
        return _Size(
            job.config.values(),
            config.values(),
            sum(each.numel() for each in network.parameters()) - embedding_parameters(network),
            step_limit(config, len(corpus.train), context) or 0,
            config.sequences_per_step * context,
            len(corpus.train),
        )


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
            if counts:
                yield f"{key}={min(counts, key=lambda count: abs(math.log(count / wanted)))}"
