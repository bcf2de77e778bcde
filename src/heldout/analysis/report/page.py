"""Gathers what the report shows, and fills in its template."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from heldout.analysis import commands
from heldout.analysis.comparison.ranking import NATS_PER_TOKEN, compare, seed_losses
from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.comparison.seed_groups import SeedGroup
from heldout.analysis.formatting import (
    MEMBER_HEADER,
    comparison_header,
    comparison_rows,
    member_rows,
    number,
    protocol_details_text,
    scored_text_name,
)
from heldout.analysis.report import charts, passages
from heldout.scoring import statistics
from heldout.scoring.scores import Scores, exp
from heldout.support import files
from heldout.support.terminal import printable


def write_report(runs: Sequence[ScoredRun], path: Path) -> None:
    """Write one self-contained HTML page. Its headline is the comparison's first row."""
    comparison = compare(runs)
    result, best = comparison.result, comparison.groups[0]
    # A run's rank is the index of its row, which all seeds of an experiment share.
    ranked = [(rank, each) for rank, group in enumerate(comparison.groups) for each in group]
    histories = [(rank, each.run.metrics()) for rank, each in ranked]
    best_scores = _mean_scores(best)
    summary = best_scores.summary()
    if len(best) > 1:
        interval = statistics.mean_interval(seed_losses(best, NATS_PER_TOKEN))
        summary["perplexity_ci95"] = interval and [exp(bound) for bound in interval]
    compare_arguments = [each.name for each in runs]
    compare_arguments += ["--split", "test"] if result["split"] == "test" else []
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        number=number,
        colour=charts.colour,
        data=result["data"],
        text_name=scored_text_name(result),
        best_names=[each.name for each in best],
        summary=summary,
        header=comparison_header(result),
        member_header=MEMBER_HEADER,
        rows=list(comparison_rows(result)),
        warnings=comparison.leakage_warnings,
        notes=result["notes"][len(comparison.leakage_warnings) :],
        compare_command=len(runs) > 1 and commands.heldout_command("compare", *compare_arguments),
        differences_chart=charts.differences_chart(result),
        training_chart=charts.training_chart(
            [(rank, rows) for rank, rows in histories if rows and rows[-1]["step"]]
        ),
        position_chart=charts.position_chart([(rank, each.scores) for rank, each in ranked]),
        opening=passages.opening(best_scores),
        surprising=passages.most_surprising(best_scores),
        runs=[_details(rank, each) for rank, each in ranked],
    )
    files.write(path, printable(page))


def _mean_scores(group: SeedGroup) -> Scores:
    """Average each token's log-probability over the seeds, which gives their mean loss."""
    first, *others = (each.scores for each in group)
    if not others:
        return first
    total = first.log_probs.astype(np.float64)
    for scores in others:
        total += scores.log_probs
    known_nats = [each.scores.known_nats for each in group if each.scores.known_nats is not None]
    return dataclasses.replace(
        first,
        log_probs=(total / len(group)).astype(np.float32),
        known_nats=sum(known_nats) / len(group) if len(known_nats) == len(group) else None,
    )


def _details(rank: int, scored_run: ScoredRun) -> dict[str, Any]:
    run, protocol, meta = scored_run.run, scored_run.scores.protocol, scored_run.run.meta()
    window = ["--window", str(protocol.window), "--stride", str(protocol.stride)]
    options = window if protocol.window and not run.is_evaluation else []
    to_reproduce = [scored_run.eval_command(options)]
    if train_command := commands.train_command(run):
        to_reproduce.append(train_command)
    return {
        "rank": rank,
        "name": scored_run.name,
        "sample": run.samples().strip("\n"),
        "protocol": protocol,
        "conditions": protocol_details_text(protocol.to_dict()),
        "commands": to_reproduce,
        "resumed": train_command and scored_run.settings.get("resumed"),
        "members": "members" in meta
        and member_rows(meta["members"], run.summary()["validation"]["loss"]),
    }
