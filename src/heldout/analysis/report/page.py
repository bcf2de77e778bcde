"""Gathers what the report shows, and fills in its template."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from heldout.analysis.comparison import compare
from heldout.analysis.formatting import (
    MEMBER_HEADER,
    comparison_header,
    comparison_rows,
    conditions_text,
    member_rows,
    number,
)
from heldout.analysis.report import charts, passages
from heldout.analysis.scored_runs import ScoredRun
from heldout.support import files
from heldout.support.terminal import printable


def write_report(entries: Sequence[ScoredRun], path: Path) -> None:
    comparison = compare(entries)
    by_name = {entry.name: entry for entry in entries}
    ranked = [
        (rank, by_name[name])
        for rank, row in enumerate(comparison["runs"])
        for name in row["members"]
    ]
    best = ranked[0][1]
    histories = [(rank, entry.run.metrics()) for rank, entry in ranked]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    split = ["--split", "test"] if best.split == "test" else []
    page = environment.get_template("page.html").render(
        number=number,
        colour=charts.colour,
        data=best.run.meta()["data"],
        best=best,
        summary=best.scores.summary(),
        header=comparison_header(comparison),
        member_header=MEMBER_HEADER,
        rows=list(comparison_rows(comparison)),
        notes=comparison["notes"],
        compare_command=len(entries) > 1 and shlex.join(["heldout", "compare", *by_name, *split]),
        intervals=charts.intervals(comparison),
        curves=charts.curves(
            [(rank, rows) for rank, rows in histories if rows and rows[-1]["step"]]
        ),
        positions=charts.positions([(rank, entry.scores) for rank, entry in ranked]),
        opening=passages.opening(best.scores),
        surprising=passages.most_surprising(best.scores),
        runs=[_details(rank, entry) for rank, entry in ranked],
    )
    files.write(path, printable(page))


def _details(rank: int, entry: ScoredRun) -> dict[str, Any]:
    run, protocol, meta = entry.run, entry.scores.protocol, entry.run.meta()
    if run.is_evaluation:
        commands = [meta["command"]]
    else:
        window = ["--window", str(protocol.window), "--stride", str(protocol.stride)]
        again = ["--config-path", str(run.folder.absolute()), "--config-name", "config"]
        commands = [
            shlex.join(
                [
                    "heldout",
                    "eval",
                    entry.name,
                    "--split",
                    entry.split,
                    *(window if protocol.window else []),
                ]
            ),
        ]
        if "command" in meta:
            commands.append(meta["command"])
        elif not meta.get("own_trainer"):
            commands.append(shlex.join(["heldout", "train", *again, "out=null", "resume=false"]))
    return {
        "rank": rank,
        "name": entry.name,
        "sample": run.samples().strip("\n"),
        "protocol": protocol,
        "conditions": conditions_text(protocol.to_dict()),
        "commands": commands,
        "members": "members" in meta
        and member_rows(meta["members"], run.summary()["validation"]["loss"]),
    }
