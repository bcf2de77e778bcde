"""Makes sure that the runs of a comparison measured the same thing.

Where their protocols differ, it picks other saved scores, or refuses, or gives a note.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from heldout.analysis.commands import unused_folder_beside
from heldout.analysis.comparison.grouping import grouped
from heldout.analysis.comparison.scored_runs import ScoredRun, scores_by_window
from heldout.analysis.formatting import listed
from heldout.support.errors import HeldoutError, require
from heldout.support.terminal import heldout_command

NATS_PER_TOKEN, BITS_PER_BYTE = "nats per token", "bits per byte"

# The note for each option of `eval` that alone changes a loss, by its field in the protocol.
_OPTION_NOTES = {
    "adapt": "The rows with adapt=true learned from this text as they scored it, but not all rows "
    "did so alike. That alone changes a loss, so this table does not show which model is better.",
    "per": "The rows evaluated with --per scored each line or document alone, without the text "
    "before it. That alone raises a loss, so evaluate all with the same --per.",
    "special_tokens": "The rows evaluated with --special-tokens read a marker in the text as one "
    "token, and the others spelled it out. That alone changes a loss.",
}


def on_equal_terms(runs: list[ScoredRun]) -> list[ScoredRun]:
    """Return the runs with scores of one text, the same end tokens and if possible one window."""
    _require_same_text(runs)
    if _end_tokens_differ(runs):
        runs = list(map(_without_end_tokens, runs))
    runs = _with_shared_window(runs)
    if _end_tokens_differ(runs):
        raise HeldoutError(_how_to_equal_end_tokens(runs))
    # The bootstrap's blocks follow the sources, so all runs need the same ones, or none.
    if len({tuple((s.name, s.byte_end) for s in each.scores.sources) for each in runs}) > 1:
        runs = [each.with_scores(replace(each.scores, sources=())) for each in runs]
    return runs


def common_unit(runs: Sequence[ScoredRun]) -> str:
    """Return the unit in which the losses can be compared, or refuse if there is none."""
    if all(a.has_same_tokens(b) for a, b in itertools.combinations(runs, 2)):
        return NATS_PER_TOKEN
    for each in runs:
        require(
            each.scores.lossless,
            f"These runs cut the text into different tokens, and {each.name} does not score all "
            "of it, for example because of <unk>. A model that predicts less gets a lower "
            "perplexity for it, so they cannot be compared.\nUse one tokenizer and the same "
            "options of `eval`. Or use tokenizers that can represent any text (char, bpe), without "
            "--protocol hf, which leaves tokens unscored.",
        )
    return BITS_PER_BYTE


def protocol_notes(runs: Sequence[ScoredRun], unit: str) -> Iterator[str]:
    """Yield notes on the differences that remain in how the runs were scored."""
    if unit == BITS_PER_BYTE:
        yield "The runs cut the text into different tokens, so they are ranked in bits per byte."
    for option, note in _OPTION_NOTES.items():
        if len({getattr(each.protocol, option) for each in runs}) > 1:
            yield note
    if any(each.protocol.no_end_token for each in runs):
        yield (
            "Fine-tuned runs are compared by their scores from --no-end-token, so no row counts "
            "end tokens."
        )
    yield from _start_token_notes(runs)
    yield from _window_notes(runs)


def _require_same_text(runs: Sequence[ScoredRun]) -> None:
    first = runs[0]
    for other in runs:
        require(
            other.protocol.name == first.protocol.name,
            f"{first.name} and {other.name} used different protocols, which score different "
            "tokens. Evaluate both with the same --protocol.",
        )
        require(
            other.protocol.text_sha256 == first.protocol.text_sha256,
            f"{first.name} ({first.split}) and {other.name} ({other.split}) were scored on "
            "different texts, so their results cannot be compared.\nTrain both with the same data "
            "settings, data.split_by among them. Or score both on a text that neither trained on, "
            "with `heldout eval RUN --text FILE --out DIR` and the same --per. For a comparison on "
            "each text, add a flag such as --by data.path.",
        )


def _end_tokens_differ(runs: Sequence[ScoredRun]) -> bool:
    return len({tuple(each.scores.document_ends) for each in runs}) > 1


def _without_end_tokens(each: ScoredRun) -> ScoredRun:
    """Take the scores that `--no-end-token` has saved, if the run needs and has them."""
    saved = scores_by_window(each.run, each.split, no_end_token=True)
    if not (saved and each.scores.document_ends):
        return each
    return each.with_scores(saved.get(each.window_and_stride) or next(iter(saved.values())))


def _how_to_equal_end_tokens(runs: Sequence[ScoredRun]) -> str:
    window, stride = min(each.window_and_stride for each in runs if each.protocol.window)
    commands, names = [], []
    for each in runs:
        options = ["--no-end-token"] if each.scores.document_ends else []
        has_other_window = each.window_and_stride not in ((window, stride), (None, None))
        if has_other_window or (options and each.uses_shared_window):
            options += ["--window", str(window), "--stride", str(stride)]
        commands += [each.eval_command(options, save=True)] if options else []
        moves = options and each.run.is_evaluation
        names.append(unused_folder_beside(each.run) if moves else each.name)
    split = ["--split", "test"] if any(each.split == "test" for each in runs) else []
    commands.append(heldout_command("compare", *names, *split))
    closing = next(each for each in runs if each.scores.document_ends)
    other = next(each for each in runs if _end_tokens_differ([closing, each]))
    return (
        f"{closing.name} scored an end token after each document, and {other.name} scored "
        f"{'them at other places' if other.scores.document_ends else 'none'}. End tokens add to "
        "the loss of the same text, so these results cannot be ranked. To score them in the same "
        "way, run:\n  " + "\n  ".join(commands)
    )


def _with_shared_window(runs: list[ScoredRun]) -> list[ScoredRun]:
    """If the windows differ, take the widest with which all runs have saved scores."""
    windowed = [each for each in runs if each.protocol.window]
    if len({each.window_and_stride for each in windowed}) < 2:
        return runs
    saved = {each.name: each.saved_by_window() for each in windowed}
    if not (shared := set.intersection(*map(set, saved.values()))):
        return runs
    widest = max(shared, key=lambda pair: (pair[0] or 0, -(pair[1] or 0)))
    return [
        replace(each, scores=saved[each.name][widest], uses_shared_window=True)
        if each.name in saved
        else each
        for each in runs
    ]


def _window_notes(runs: Sequence[ScoredRun]) -> Iterator[str]:
    """Say which window the runs share, or which commands would give them one."""
    windowed = [each for each in runs if each.protocol.window]
    pairs = sorted({each.window_and_stride for each in windowed})
    if any(each.uses_shared_window for each in runs):
        yield (
            "The runs' own windows differ, so all are compared at window {} and stride {}, for "
            "which all have saved scores.".format(*pairs[0])
        )
    elif len(pairs) > 1:
        options = ["--window", str(pairs[0][0]), "--stride", str(pairs[0][1])]
        commands = listed(
            f"`{each.eval_command(options, save=True)}`"
            for each in windowed
            if pairs[0] not in each.saved_by_window()
        )
        windows = ", ".join(f"{window}/{stride}" for window, stride in pairs)
        yield (
            f"Windows or strides differ ({windows}), and more context alone lowers a loss. To "
            f"score them in the same way, run {commands}."
        )


def _start_token_notes(runs: Sequence[ScoredRun]) -> Iterator[str]:
    """Yield a note for each vocabulary whose pretrained models may differ in the start token."""
    started = [
        each
        for each in runs
        if each.protocol.name != "hf" and (each.protocol.start_token or each.family == "pretrained")
    ]
    for same in grouped(started, lambda each: each.protocol.tokenizer_sha256).values():
        names = {each.protocol.start_token_text: each.name for each in same}
        if len(names) > 1:
            tokens = listed(f"{token or 'not recorded'} in {name}" for token, name in names.items())
            yield (
                f"The start tokens may differ ({tokens}). That alone changes a loss, most of all "
                "on short texts, so evaluate all again with the same --start-token-text."
            )
