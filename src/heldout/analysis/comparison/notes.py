"""The notes below a comparison. Each names a reason why its rows may not be on equal terms."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from heldout.analysis.comparison.differences import UNCLEAR, is_exactly_zero
from heldout.analysis.comparison.equal_terms import window_notes
from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.comparison.seed_groups import SeedGroup, repeated_seeds
from heldout.analysis.comparison.settings import chosen_settings, differing_keys
from heldout.analysis.formatting import override_value
from heldout.runs.leakage import find_leaks
from heldout.scoring import statistics

_MAX_NAMES = 5


def leakage(groups: Sequence[SeedGroup]) -> tuple[list[str], list[str]]:
    """Return warnings of scored text that was trained on, and a note on what is unknown."""
    leaking, unchecked = defaultdict(list), []
    for each in (each for group in groups for each in group):
        source_ends = {source.name: source.byte_end for source in each.scores.sources}
        leaks = find_leaks(each.run, each.scores.text, source_ends)
        unchecked += [leak.origin or each.name for leak in leaks if leak.fraction is None]
        worst = max(leaks, key=lambda leak: leak.fraction or 0, default=None)
        if worst and worst.fraction:
            leaking[worst.share_of("the scored text"), worst.source].append(each.name)
    warnings = [
        f"Leakage in {listed(names)}: {share} is also in {source}. That rewards memorising and "
        "lowers the loss, so score all runs on a text that none of them trained on."
        for (share, source), names in leaking.items()
    ]
    unknown = f"Leakage from the training text of {listed(unchecked)} is unknown."
    return warnings, [unknown] if unchecked else []


def option_that_changes_tokens(runs: Sequence[ScoredRun]) -> str | None:
    """Return the option of `eval` that explains why runs with one tokenizer have other tokens."""
    options = set()
    for a, b in itertools.combinations(runs, 2):
        if a.has_same_tokens(b):
            continue
        ours, theirs = a.scores.protocol, b.scores.protocol
        differing = {"--per"} if ours.per != theirs.per else set()
        if ours.special_tokens != theirs.special_tokens:
            differing.add("--special-tokens")
        if not (differing and a.has_same_tokenizer(b)):
            return None
        options |= differing
    return " and ".join(sorted(options)) or None


def protocols(runs: Sequence[ScoredRun], tokens_differ: bool) -> list[str]:
    """Return notes on differences in how the runs were scored."""
    notes, used = [], [each.scores.protocol for each in runs]
    if option := option_that_changes_tokens(runs):
        counts = listed(f"{len(each.scores.log_probs):,}" for each in runs)
        notes.append(
            f"The runs have one tokenizer, but differ in {option}, and so in the number of tokens "
            f"({counts}). They are ranked in bits per byte, not perplexity."
        )
    elif tokens_differ:
        notes.append("The tokenizers differ, so runs are ranked in bits per byte, not perplexity.")
    if len({bool(each.adapt) for each in used}) > 1:
        notes.append(
            "The rows with adapt=true learned from this text as they scored it, and the others "
            "did not. That alone lowers a loss, so this table does not show which model is better."
        )
    if len({each.per for each in used}) > 1:
        notes.append(
            "The rows evaluated with --per scored each line or document alone, without the text "
            "before it. That alone raises a loss, so evaluate all with the same --per."
        )
    if len({each.special_tokens for each in used}) > 1:
        notes.append(
            "The rows with special_tokens=true read a marker in the text as one token, and the "
            "others spelled it out. That alone changes a loss."
        )
    if any(each.no_end_token for each in used):
        notes.append(
            "Fine-tuned runs are compared by their scores from --no-end-token, so no row counts "
            "end tokens."
        )
    return notes + _start_token_notes(runs) + window_notes(runs)


def _start_token_notes(runs: Sequence[ScoredRun]) -> list[str]:
    """Return a note for each vocabulary whose pretrained models may differ in the start token."""
    by_vocabulary: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for each in runs:
        used = each.scores.protocol
        if used.name != "hf" and (used.start_token or each.family == "pretrained"):
            by_vocabulary[used.tokenizer_sha256][used.start_token_text].append(each.name)
    notes = []
    for names_by_token in (each for each in by_vocabulary.values() if len(each) > 1):
        tokens = "; ".join(
            f"{'not recorded' if token is None else repr(token)} in {listed(names)}"
            for token, names in names_by_token.items()
        )
        notes.append(
            f"The start tokens {'may differ' if None in names_by_token else 'differ'} ({tokens}). "
            "That alone changes a loss, most of all on short texts, so evaluate all again with "
            "the same --start-token-text."
        )
    return notes


def automatic_choices(groups: Sequence[SeedGroup]) -> list[str]:
    """Return a note on the settings that heldout chose for some run, and that differ between rows.

    Nets are compared with nets, and mixtures with mixtures. An n-gram has no batch size to match.
    """
    differing: dict[str, list[Any]] = {}
    overrides = []
    for family in dict.fromkeys(group[0].family for group in groups):
        rows = [group for group in groups if group[0].family == family]
        # A mixture's own config has only defaults. Its members' values are in `chosen`.
        values = [
            row[0].settings | (chosen_settings(row[0].run) if family == "mixture" else {})
            for row in rows
        ]
        for key in dict.fromkeys(
            key for row in rows for each in row for key in chosen_settings(each.run)
        ):
            found = [override_value(each[key]) if key in each else None for each in values]
            if len(set(found)) > 1:
                differing.setdefault(key, []).extend(found)
                if family != "mixture" and None not in found:
                    overrides.append(f"{key}={found[0]}")
    if not differing:
        return []
    described = ", ".join(
        f"{key} ({', '.join(dict.fromkeys(value or 'not set' for value in found))})"
        for key, found in differing.items()
    )
    example = f", as in `{shlex.join(overrides)}`" if overrides else ""
    return [
        f"These settings differ between the runs, and heldout chose them for at least one: "
        f"{described}. They may explain a difference. To make them equal, train every run with the "
        f"same values on its command line{example}."
    ]


def seeds_and_intervals(
    groups: Sequence[SeedGroup], losses: Sequence[statistics.SeedLosses], comparisons: int
) -> list[str]:
    """Return notes on what the intervals count, and on why there may be none."""
    notes = []
    if repeated := [f"{a.name} and {b.name}" for a, b in repeated_seeds(groups)]:
        notes.append(
            "These runs are not pooled as seeds, because they repeat a seed, a model or a "
            f"mixture's member: {listed(repeated, '; ')}."
        )
    if len(losses) > 1 and any(each.has_one_seed for each in losses):
        notes.append(
            "A net here has only one seed, so the intervals cannot show how much it varies between "
            "seeds. To include that, train with --multirun seed=0,1,2. With budget.minutes, also "
            "pass choices_from=RUN, so that all seeds get the same size of net."
        )
    if any(each.draws is None and np.isfinite(each.losses).all() for each in losses):
        needed = statistics.MIN_BLOCKS * statistics.MIN_BLOCK_BYTES
        notes.append(f"There is too little text for an interval, which needs {needed:,} bytes.")
    elif comparisons > 1:
        notes.append(
            f"The intervals are widened by a Bonferroni correction across {comparisons} "
            "comparisons. Without a baseline, every pair of rows counts as one comparison."
        )
    return notes


def unclear_differences(differences: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a note on what would settle each difference that is not clear."""
    names_by_advice = defaultdict(list)
    for each in differences:
        if advice := how_to_settle(each):
            names_by_advice[each["b"], advice].append(each["a"])
    return [
        f"There is no clear difference between {listed(names)} and {reference}. {advice}"
        for (reference, advice), names in names_by_advice.items()
    ][:_MAX_NAMES]


def how_to_settle(difference: Mapping[str, Any]) -> str:
    """Return a sentence on what would give an unclear difference a verdict, or else ""."""
    if difference["verdict"] != UNCLEAR:
        return ""
    if is_exactly_zero(difference):
        return "Their losses are exactly equal, so whatever sets them apart has no effect."
    if difference["needs_more_text"]:
        return (
            "If the difference is as small as it seems, the text is too short for any number of "
            "seeds to settle it. Score a longer text, or give --min-effect the largest difference "
            "that you would ignore."
        )
    if seeds := difference["seeds_needed"]:
        count = f"About {seeds}" if seeds <= 100 else "More than 100"
        return f"{count} seeds of each would probably settle it, if the difference stays as it is."
    return "One seed cannot show how many seeds would settle it, so begin with 3 of each."


def opposed_sources(differences: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return a note for each difference whose verdict hides another one on some source."""
    notes = []
    for each in differences:
        overall = each["verdict"].partition(" (")[0]
        for verdict in ("worse", "better"):
            sources = [
                n for n, own in each["sources"].items() if own["verdict"].startswith(verdict)
            ]
            if sources and overall != verdict:
                notes.append(
                    f"{each['a']} is {verdict} than {each['b']} on {listed(sources)}, although the "
                    f'verdict on the whole text is "{each["verdict"]}".'
                )
    return notes


def failed_seeds(groups: Sequence[SeedGroup]) -> list[str]:
    """Return a note on the rows that lack a seed because its job failed."""
    folders = [
        f"{group[0].label} lacks {job.run.folder}"
        for group in groups
        for job in (job for each in group for job in each.failed_jobs)
        if not differing_keys(group[0], job)
        and job.run.config().get("seed") not in [each.seed for each in group]
    ]
    note = (
        f"Some seeds failed and are left out: {listed(folders, '; ')}. If they diverged, the "
        "remaining seeds make that row look better than it is."
    )
    return [note] if folders else []


def untrained_continuations(groups: Sequence[SeedGroup]) -> list[str]:
    """Return a note on the runs whose saved model is the one that `init_from` gave them."""
    names = [
        each.name
        for group in groups
        for each in group
        if (parent := each.run.meta().get("continuation", {}).get("parent_sha256"))
        and each.run.finished
        and parent == each.run.weights_sha256()
    ]
    note = (
        f"Further training did not help in {listed(names)}. Such a run keeps the model that it "
        "started from, so its loss is not a result of its own settings."
    )
    return [note] if names else []


def running_jobs(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    names = [row["name"] for row in rows if row["running"]]
    note = (
        f"Still running, unless killed: {listed(names)}. Such a row shows its best validation so "
        "far. It may improve a lot, because a net gains most from the learning-rate decay at the "
        "end."
    )
    return [note] if names else []


def listed(names: Iterable[str], separator: str = ", ") -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MAX_NAMES
    return separator.join(distinct[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")
