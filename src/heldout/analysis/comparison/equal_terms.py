"""Picks, among each run's saved scores, those with the same end tokens and the same window."""

import dataclasses
from collections.abc import Sequence

from heldout.analysis.commands import heldout_command, unused_folder_beside
from heldout.analysis.comparison.scored_runs import (
    ScoredRun,
    protocol_settings,
    scores_by_window,
    window_and_stride,
)
from heldout.support.errors import HeldoutError


def on_equal_terms(scored_runs: Sequence[ScoredRun]) -> list[ScoredRun]:
    """Pick, for runs on one text, saved scores with the same end tokens and if possible window."""
    equal = _with_shared_window(_with_same_end_tokens(list(scored_runs)))
    _require_same_end_tokens(equal)
    return _with_same_sources(equal)


def _with_same_sources(scored_runs: list[ScoredRun]) -> list[ScoredRun]:
    """Drop the sources unless all runs have the same, since the bootstrap's blocks follow them."""
    if len({tuple((s.name, s.byte_end) for s in each.scores.sources) for each in scored_runs}) < 2:
        return scored_runs
    return [
        dataclasses.replace(each, scores=dataclasses.replace(each.scores, sources=()))
        for each in scored_runs
    ]


def _end_tokens_differ(scored_runs: Sequence[ScoredRun]) -> bool:
    return len({tuple(each.scores.document_ends) for each in scored_runs}) > 1


def _with_same_end_tokens(scored_runs: list[ScoredRun]) -> list[ScoredRun]:
    """If the runs differ in their end tokens, take the scores that `--no-end-token` has saved."""

    def without_end_tokens(each: ScoredRun) -> ScoredRun:
        saved = scores_by_window(each.run, each.split, no_end_token=True)
        if not (saved and each.scores.document_ends):
            return each
        scores = saved.get(window_and_stride(each.scores)) or next(iter(saved.values()))
        settings = each.settings | protocol_settings(scores)
        return dataclasses.replace(each, scores=scores, settings=settings)

    differ = _end_tokens_differ(scored_runs)
    return list(map(without_end_tokens, scored_runs)) if differ else scored_runs


def _require_same_end_tokens(scored_runs: Sequence[ScoredRun]) -> None:
    """Refuse runs that differ in whether or where they scored end tokens, and say how to fix it."""
    if not _end_tokens_differ(scored_runs):
        return
    windowed = [each for each in scored_runs if each.scores.protocol.window]
    window, stride = min(window_and_stride(each.scores) for each in windowed)
    commands, names = [], []
    for each in scored_runs:
        options = ["--no-end-token"] if each.scores.document_ends else []
        has_other_window = window_and_stride(each.scores) not in ((window, stride), (None, None))
        if has_other_window or (options and each.uses_shared_window):
            options += ["--window", str(window), "--stride", str(stride)]
        commands += [each.eval_command(options, save=True)] if options else []
        moves = options and each.run.is_evaluation
        names.append(unused_folder_beside(each.run) if moves else each.name)
    split = ["--split", "test"] if any(each.split == "test" for each in scored_runs) else []
    commands.append(heldout_command("compare", *names, *split))
    closing = next(each for each in scored_runs if each.scores.document_ends)
    other = next(each for each in scored_runs if _end_tokens_differ([closing, each]))
    raise HeldoutError(
        f"{closing.name} scored an end token after each document, and {other.name} scored "
        f"{'them at other places' if other.scores.document_ends else 'none'}. End tokens add to "
        "the loss of the same text, so these results cannot be ranked. To score them in the same "
        "way, run:\n  " + "\n  ".join(commands)
    )


def _with_shared_window(scored_runs: list[ScoredRun]) -> list[ScoredRun]:
    windowed = [each for each in scored_runs if each.scores.protocol.window]
    if len({window_and_stride(each.scores) for each in windowed}) < 2:
        return scored_runs
    available = {each.name: each.saved_by_window() for each in windowed}
    if not (shared := set.intersection(*map(set, available.values()))):
        return scored_runs
    most_context = max(shared, key=lambda pair: (pair[0] or 0, -(pair[1] or 0)))
    return [
        dataclasses.replace(
            each, scores=available[each.name][most_context], uses_shared_window=True
        )
        if each.name in available
        else each
        for each in scored_runs
    ]


def window_notes(scored_runs: Sequence[ScoredRun]) -> list[str]:
    """Say which window the runs share, or which commands would give them one."""
    windowed = [each for each in scored_runs if each.scores.protocol.window]
    pairs = sorted({window_and_stride(each.scores) for each in windowed})
    if any(each.uses_shared_window for each in scored_runs):
        return [
            "The runs' own windows differ, so all are compared at window {} and stride {}, for "
            "which all have saved scores.".format(*pairs[0])
        ]
    if len(pairs) < 2:
        return []
    options = ["--window", str(pairs[0][0]), "--stride", str(pairs[0][1])]
    commands = [
        f"`{each.eval_command(options, save=True)}`"
        for each in windowed
        if pairs[0] not in each.saved_by_window()
    ]
    listed = ", ".join(f"{window}/{stride}" for window, stride in pairs)
    more = ", and the same for the others" * (len(commands) > 3)
    return [
        f"Windows or strides differ ({listed}), and more context alone lowers a loss. To score "
        f"them in the same way, run {', '.join(commands[:3])}{more}."
    ]
