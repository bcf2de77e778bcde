"""Divides runs into separate comparisons: by the `--by` keys, and by the scored text."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from heldout.analysis.comparison.scored_runs import ScoredRun
from heldout.analysis.comparison.settings import comparable
from heldout.support.errors import HeldoutError, require


class Part(NamedTuple):
    by: dict[str, Any]  # the values that set these runs apart from those of other comparisons
    runs: list[ScoredRun]


def partition(runs: Sequence[ScoredRun], keys: Sequence[str]) -> list[Part]:
    """Return the runs of each comparison, in the order in which they were named."""
    parts = []
    for same in _grouped(runs, lambda each: tuple(comparable(each.setting(k)) for k in keys)):
        by = {key: same[0].setting(key) for key in keys}
        texts = _grouped(same, text_hash)
        # A run that is alone with its text was meant to be compared with the others.
        if len(texts) > 1 and min(map(len, texts)) > 1:
            labels = _text_labels(texts)
            parts += [Part(by | label, each) for label, each in zip(labels, texts, strict=True)]
        else:
            parts.append(Part(by, same))
    return parts


def text_hash(run: ScoredRun) -> str:
    return run.scores.protocol.text_sha256


def require_known_key(runs: Sequence[ScoredRun], key: str, flag: str) -> None:
    if any(key in each.settings or each.setting(key) is not None for each in runs):
        return
    known = sorted({name for each in runs for name in each.settings})
    longer = [name for name in known if name.endswith(f".{key}") or name.startswith(f"{key}.")]
    close = (longer or difflib.get_close_matches(key, known))[:3]
    hint = f"Did you mean {' or '.join(close)}?" if close else "Their keys are in config.yaml."
    raise HeldoutError(f"{flag} names {key}, which is not a setting of any of these runs. {hint}")


def require_same_text(runs: Sequence[ScoredRun]) -> None:
    first = runs[0]
    for other in runs:
        require(
            other.scores.protocol.name == first.scores.protocol.name,
            f"{first.name} and {other.name} used different protocols, which score different "
            "tokens. Evaluate both with the same --protocol.",
        )
        require(
            other.scores.protocol.per == first.scores.protocol.per
            or other.scores.text == first.scores.text,
            f"{first.name} and {other.name} differ in --per, and so in the text that they scored. "
            "Evaluate both with the same --per.",
        )
        if text_hash(other) != text_hash(first):
            [key] = _text_labels(_grouped(runs, text_hash))[0]
            by = f" Or compare only the runs on each text, with --by {key}."
            raise HeldoutError(
                f"{first.name} ({first.split}) and {other.name} ({other.split}) were scored on "
                "different texts, so their results cannot be compared.\nScore each on one text "
                "with `heldout eval RUN --text FILE --out DIR`, and compare those folders."
                + (by if len(runs) > 2 and key != "text" else "")
                + _split_advice(first, other)
            )


def _split_advice(a: ScoredRun, b: ScoredRun) -> str:
    """Return how to train comparable runs, if these two split one text in different ways."""
    path, ways = a.setting("data.path"), [each.setting("data.split_by") for each in (a, b)]
    is_same_text = path and path == b.setting("data.path")
    if not is_same_text or ways[0] == ways[1] or a.run.is_evaluation or b.run.is_evaluation:
        return ""
    return (
        "\nThey split the same files differently, so each may have trained on the other's "
        f"held-out text. To compare them, train {b.name} again with data.split_by={ways[0]}, or "
        f"{a.name} with data.split_by={ways[1]}."
    )


def _grouped(
    runs: Sequence[ScoredRun], key: Callable[[ScoredRun], Hashable]
) -> list[list[ScoredRun]]:
    groups = defaultdict(list)
    for each in runs:
        groups[key(each)].append(each)
    return list(groups.values())


def _text_labels(texts: Sequence[Sequence[ScoredRun]]) -> list[dict[str, Any]]:
    """Name each text by a setting that tells it from the others, or else by its hash."""
    # The data settings of an `eval --out` folder are those of its model's training text.
    if not any(each.run.is_evaluation for runs in texts for each in runs):
        keys = [key for key in texts[0][0].settings if key.startswith("data.")]
        for key in ("data.name", "data.path", *keys):
            values = [{comparable(each.setting(key)) for each in runs} for runs in texts]
            if all(len(each) == 1 for each in values) and len(set.union(*values)) == len(texts):
                return [{key: runs[0].setting(key)} for runs in texts]
    return [{"text": text_hash(runs[0])[:8]} for runs in texts]
