"""Makes up for what older runs did not record of their text."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from heldout.data.repeats import TrainingText, find_repeats
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.runs.folder import Run
from heldout.runs.migrations.config import upgrade_data_section
from heldout.scoring.scores import Scores
from heldout.support.errors import HeldoutError


def training_texts(run: Run, texts_of: Callable[[Run], list[TrainingText]]) -> list[TrainingText]:
    """Return what training_texts.safetensors would hold, for a run from before that file.

    `texts_of` gives the training texts of any other run.
    """
    record, config = run.record, run.config()
    texts = [TrainingText(None, record.splits["train"], config["data"])]
    if name := config.get("init_from"):
        if parent := _parent(run, name):
            texts += [text.inherited_from(str(parent.folder)) for text in texts_of(parent)]
        else:
            texts.append(TrainingText(name))
    if record.members and record.command:  # `heldout mix` kept no record of them
        texts.append(TrainingText("the members' ancestors"))
    return texts


def upgrade_training_text(listed: dict[str, Any]) -> dict[str, Any]:
    """Upgrade an entry of training_texts.safetensors. Format 2 hashed the white space too."""
    if "sketch" in listed:
        return listed
    data = listed["data"] and upgrade_data_section(listed["data"])
    return listed | {"data": data, "sketch": {"span_bytes": 64, "ignores_space": False}}


def for_verdicts(scores: Scores, run: Run, texts_of: Callable[[Run], list[TrainingText]]) -> Scores:
    """Mark the repeats and the unknown words, which formats 1 and 2 did not save.

    Below a hundredth of the text, repeats stay in, so that a comparison keeps its stored figures.
    """
    data = run.config().get("data", {})
    if scores.repeats is None and data.get("split_version") == 1 and data.get("score_repeats"):
        repeats = find_repeats(scores.text, texts_of(run))
        if repeats is not None and repeats.mean() >= 0.01:
            scores = replace(scores, repeats=repeats)
    if scores.unknown_tokens and scores.is_unknown is None and not run.is_evaluation:
        tokenizer = run.tokenizer(tokenizer_from_json)
        if len(tokens := tokenizer.encode(scores.scored_text())) == len(scores.log_probs):
            scores = replace(scores, is_unknown=tokens == tokenizer.unknown_id)
    return scores


def _parent(run: Run, name: str) -> Run | None:
    if start := run.record.training.start:
        with suppress(HeldoutError, OSError):  # as for hf:NAME, or a parent that is gone
            parent = Run.open(name)
            # Another run may have taken the parent's place, so its weights must match the record.
            if parent.weights_sha256().startswith(start) and not parent.folder.samefile(run.folder):
                return parent
    return None
