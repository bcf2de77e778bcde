"""Makes sure that a verdict sets two results side by side which measure the same thing.

`on_equal_terms` makes them equal as far as saved scores allow. For what remains, `obstacle` says
why two rows get no verdict, and how to get one.
"""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

from heldout.analysis.comparison.commands import eval_command, unused_folder_beside
from heldout.analysis.comparison.grouping import SeedGroup, differing_keys
from heldout.analysis.comparison.scored_runs import Job, ScoredRun
from heldout.analysis.formatting import listed
from heldout.runs.identity import substantive_settings
from heldout.runs.leakage import texts_of
from heldout.runs.migrations.data import for_verdicts
from heldout.scoring.scores import Scores, is_enough, on_shared_text
from heldout.support.errors import HeldoutError, require
from heldout.support.terminal import heldout_command

NATS_PER_TOKEN, BITS_PER_BYTE = "nats per token", "bits per byte"
_MARKER = re.compile(rb"<[^\s<>]+>|\[/?[A-Z_]+\]")  # such as <|endoftext|>, </s> or [INST]


def on_equal_terms(runs: list[ScoredRun]) -> list[ScoredRun]:
    """Return the runs with those of their saved scores that agree most, over the same bytes."""
    if len(runs) == 1:  # there is no verdict, so a report shows the run's own result
        return runs
    _require_same_text(runs)
    runs = _agreeing(runs, lambda each: tuple(each.document_ends), keeping=_options)
    if len({tuple(each.scores.document_ends) for each in runs}) > 1:
        raise HeldoutError(_how_to_equal_end_tokens(runs))
    nets = [each for each in runs if each.protocol.window]
    nets = _agreeing(nets, _spans, keeping=lambda each: each.protocol.variant)
    by_name = {each.name: each.scores for each in nets}
    results = [for_verdicts(by_name.get(e.name, e.scores), e.run, texts_of) for e in runs]
    # The bootstrap's blocks follow the sources, so all runs need the same ones, or none.
    if len({tuple((s.name, s.byte_end) for s in each.sources) for each in results}) > 1:
        results = [replace(each, sources=()) for each in results]
    results = on_shared_text(results)
    if not all(each.has_enough for each in results):
        seen = listed(
            each.name for each, own in zip(runs, results, strict=True) if not is_enough(own.repeats)
        )
        raise HeldoutError(
            f"Nearly all of this text repeats the training text of {seen or 'these runs'}, or "
            "consists of unknown words, so nothing is left to compare. Score each run on new "
            "text, with `heldout eval RUN --text FILE --out DIR`."
        )
    return [each.with_scores(scores) for each, scores in zip(runs, results, strict=True)]


def _options(scores: Scores) -> Hashable:
    return replace(scores.protocol, no_end_token=False).variant


def _spans(scores: Scores) -> tuple[int, int]:
    """Return a key that is greatest for the scores with the most context."""
    return scores.protocol.window or 0, -(scores.protocol.stride or 0)


def _agreeing(
    runs: list[ScoredRun],
    key: Callable[[Scores], tuple[int, ...]],
    keeping: Callable[[Scores], Hashable],
) -> list[ScoredRun]:
    """Give all runs saved scores with one `key`, the greatest that they share, if there is one."""
    if len({key(each.scores) for each in runs}) < 2:
        return runs
    choices = []
    for each in runs:
        alike = [s for s in each.other_scores() if keeping(s) == keeping(each.scores)]
        alike.sort(key=lambda scores: _spans(scores) == _spans(each.scores))  # the last one wins
        choices.append({key(scores): scores for scores in [*alike, each.scores]})
    if not (shared := set.intersection(*map(set, choices))):
        return runs
    return [each.with_scores(own[max(shared)]) for each, own in zip(runs, choices, strict=True)]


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


def obstacle(a: SeedGroup, b: SeedGroup, runs: Sequence[ScoredRun]) -> str | None:
    """Say why two rows of a comparison of `runs` get no verdict, and how to get one."""
    reasons = [*_unlike_its_settings(a), *_unlike_its_settings(b), *_unlike_options(a[0], b[0])]
    if _windows_differ(a[0], b[0]):
        spans, lacking = shared_window(runs)
        commands = (f"`{eval_command(each, spans)}`" for each in lacking)
        reasons.append(
            "The windows or strides differ, and more context alone lowers a loss. To score all "
            f"alike, run {listed(commands)}."
        )
    return " ".join(reasons) or None


def _unlike_its_settings(row: SeedGroup) -> Iterator[str]:
    """Yield the reasons why a row's loss is not the one that its settings give."""
    first, seeds = row[0], {each.seed for each in row}
    if first.progress:
        yield (
            f"{first.name} is unfinished, and a net gains most from the learning-rate decay at the "
            f"end. Wait for it, or {first.run.how_to_finish()}."
        )
    failed = [job for job in first.unscored if job.has_failed and job.seed not in seeds]
    if names := listed(job.name for job in failed if _is_seed_of(job, first)):
        yield (
            f"A seed of {first.label} failed ({names}), and the others alone would flatter it. "
            "If it diverged, lower the learning rate. Otherwise train it again."
        )
    if names := listed(each.name for each in row if each.kept_parent):
        yield (
            f"Training did not improve {names}, which kept its parent's model. Train it with a "
            "lower lr_scale, or compare the parent."
        )


def _is_seed_of(job: Job, run: ScoredRun) -> bool:
    if job.family == run.family == "mixture":  # a failed one has recorded little but its config
        a, b = (substantive_settings(each.run.config()) | {"seed": None} for each in (job, run))
        return a == b
    return not differing_keys(run, job)


def _unlike_options(a: ScoredRun, b: ScoredRun) -> Iterator[str]:
    """Yield a reason for each option of `eval` that differs, and alone changes a loss."""
    ours, theirs = a.protocol, b.protocol
    starts = [(each.start_token, each.start_token_text) for each in (ours, theirs)]
    differs = {
        # Each kind of model adapts in its own way.
        "--adapt": ours.adapt != theirs.adapt
        and (a.model_class == b.model_class or not (ours.adapt and theirs.adapt)),
        "--per": ours.per != theirs.per,
        "--special-tokens": ours.special_tokens != theirs.special_tokens
        and not a.has_same_tokens(b)
        and _MARKER.search(a.scores.text),
        # Only a pretrained model has a choice of start tokens.
        "--start-token and --start-token-text": starts[0] != starts[1]
        and a.has_same_tokenizer(b)
        and a.is_pretrained
        and b.is_pretrained,
    }
    for flag in (flag for flag, is_unlike in differs.items() if is_unlike):
        yield (
            f"They were scored with different {flag}, which alone changes a loss. Score both "
            "alike, with `heldout eval RUN --out DIR`."
        )


def _windows_differ(a: ScoredRun, b: ScoredRun) -> bool:
    """A window that is all that a model can see is part of that model, as an n-gram's order is."""
    if not (a.protocol.window and b.protocol.window) or (a.has_full_window and b.has_full_window):
        return False
    return a.window_and_stride != b.window_and_stride


def shared_window(runs: Sequence[ScoredRun]) -> tuple[tuple[int, int], list[ScoredRun]]:
    """Return a window and a stride that all can take, and the runs that need scores with them."""
    nets = [each for each in runs if each.protocol.window]
    window, negative_stride = narrowest = min((_spans(e.scores) for e in nets), default=(0, 0))
    if not any(itertools.starmap(_windows_differ, itertools.combinations(nets, 2))):
        nets = []

    def has_it(run: ScoredRun) -> bool:
        saved = [run.scores, *run.other_scores()]
        return any(
            (_spans(each), each.protocol.variant) == (narrowest, run.protocol.variant)
            for each in saved
        )

    return (window, -negative_stride), [each for each in nets if not has_it(each)]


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
            "settings, data.split_by and data.split_version among them, and add any further corpus "
            "with +data.sources.NAME.split=[1,0]. Or score both on a text that neither trained on, "
            "with `heldout eval RUN --text FILE --out DIR` and the same --per. For a comparison on "
            "each text, add a flag such as --by data.path.",
        )


def _how_to_equal_end_tokens(runs: Sequence[ScoredRun]) -> str:
    spans, commands, names = shared_window(runs)[0], [], []
    for each in runs:
        has_ends = bool(each.scores.document_ends)
        other_spans = None if each.window_and_stride in (spans, (None, None)) else spans
        if is_new := has_ends or other_spans:
            commands.append(eval_command(each, other_spans, no_end_token=has_ends))
        moves = is_new and each.run.is_evaluation
        names.append(unused_folder_beside(each.run) if moves else each.name)
    split = ["--split", "test"] if any(each.split == "test" for each in runs) else []
    commands.append(heldout_command("compare", *names, *split))
    closing = next(each for each in runs if each.scores.document_ends)
    ends = [*closing.scores.document_ends]
    other = next(each for each in runs if [*each.scores.document_ends] != ends)
    return (
        f"{closing.name} scored an end token after each document, and {other.name} scored "
        f"{'them at other places' if other.scores.document_ends else 'none'}. End tokens add to "
        "the loss of the same text, so these results cannot be ranked. To score them in the same "
        "way, run:\n  " + "\n  ".join(commands)
    )
