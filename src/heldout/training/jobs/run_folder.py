"""What a job of any kind puts in its run folder, before and after its model trains."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from heldout.analysis.formatting import settings_text
from heldout.config import Config
from heldout.data.corpus import Corpus
from heldout.data.repeats import find_repeats, union
from heldout.own_optimizer import replaced_defaults
from heldout.parent import has_same_text, parent_run
from heldout.plan import Plan
from heldout.runs import leakage, writing
from heldout.runs.base_model import copy_base_model_files
from heldout.runs.folder import Run
from heldout.runs.loading import load_model
from heldout.runs.record import Continuation, Cost, ParentValidation
from heldout.scoring.held_out import HeldOut
from heldout.scoring.model import LanguageModel, LogProbs
from heldout.scoring.scorer import score_text
from heldout.scoring.scores import Scores
from heldout.support.errors import log
from heldout.training.environment.process_state import stopping_at_once


class Trained(NamedTuple):
    model: LanguageModel
    # The log-probability of every validation token, if training has computed them already.
    validation_log_probs: LogProbs | None = None


def announce(plan: Plan, subject: str) -> None:
    is_timed = plan.config.budget.minutes  # the clock then decides the steps
    chosen = {k: v for k, v in plan.chosen.items() if not (is_timed and k == "budget.steps")}
    if shown := {key: value for key, value in chosen.items() if key in plan.auto}:
        log.info("Chosen for %s: %s", subject, settings_text(shown))
    if remark := replaced_defaults(plan.config.optimizer):
        log.info("%s", remark)
    if lowered := {key: value for key, value in chosen.items() if key not in plan.auto}:
        log.warning("The text is too short for one batch, so it uses %s.", settings_text(lowered))


@contextmanager
def begun(run: Run, plan: Plan, corpus: Corpus) -> Iterator[None]:
    """Write the plan, and mark the run as interrupted or failed if the block raises."""
    writing.begin(run, corpus, plan.config.to_dict())
    if plan.config.model_kind == "neural" and (remark := replaced_defaults(plan.config.optimizer)):
        run.write_config(plan.config.to_dict(), f"# {remark}\n")
    with run.updating() as record:
        record.auto, record.chosen, record.ends = plan.auto, plan.chosen, plan.ends
    try:
        yield
    except BaseException as error:
        writing.mark_stopped(run, error)
        raise


def finish(run: Run, config: Config, corpus: Corpus, trained: Trained | None) -> None:
    """Write the validation scores and a sample of text, and mark the run as finished."""
    assert trained is not None
    with nullcontext() if config.model_kind == "ngram" else stopping_at_once():
        model, scores = trained.model, HeldOut.of(corpus).scores(*trained)
        parent, start = parent_run(config.init_from), run.record.continuation
        # Another run may have taken the parent's place.
        if parent and parent.finished and start and start.parent_sha256 == parent.weights_sha256():
            model, scores = _compared_with(parent, run, corpus, model, scores)
        writing.finish(run, model, scores, config.sample_tokens, config.seed)


# A run that began with init_from.


def record_ancestry(run: Run, corpus: Corpus, init_from: str | None) -> None:
    """Keep what the run needs of the model that it starts from, and of that model's texts."""
    parent = parent_run(init_from)
    leakage.record_training(run, corpus)
    if parent and run.record.continuation is None and not run.checkpoint.exists():
        with run.updating() as record:  # another run may take the parent's place
            digest = parent.weights_sha256()
            record.continuation = Continuation(parent_sha256=digest, parent_cost=spent_on(parent))
    if init_from:
        copy_base_model_files(init_from, run.base_model)


def spent_on(run: Run | None) -> Cost:
    return run.record.cost.spending() if run else Cost().spending()


def tokens_to_rescore(config: Config, corpus: Corpus) -> int:
    """Return the length of the parent's validation text, if `finish` is going to score it."""
    parent = parent_run(config.init_from)
    if not (parent and parent.finished and parent.has_scores("validation")):
        return 0
    is_same_text = has_same_text(parent, corpus, "validation")
    return 0 if is_same_text else len(parent.scores("validation").log_probs)


def _compared_with(
    parent: Run, run: Run, corpus: Corpus, model: LanguageModel, scores: Scores
) -> tuple[LanguageModel, Scores]:
    """Record the loss on the parent's validation text before and after, and return the result.

    Where that is this run's validation text too, and training has raised the loss on it, the
    result is the parent's model. A net's validation before its first step is not enough for that:
    it may cover only part of the text, and better members can make a worse mixture.
    """
    if not parent.has_scores("validation"):  # only its model may have been copied
        log.warning(
            "%s has no saved validation scores, so this run's result is not compared with it.",
            parent.folder,
        )
        return model, scores
    before, after = parent.scores("validation"), scores
    is_same_text = has_same_text(parent, corpus, "validation")
    if not is_same_text:
        log.info("Scoring the validation text of %s, to see what was forgotten.", parent.folder)
        after = score_text(model, before.scored_text())
        if not corpus.data_settings.score_repeats:  # the new text may hold some of it
            texts = [corpus.training_text]
            after = after.with_repeats(find_repeats(after.text, texts), leave_out=True)
    # A mixture of n-gram models alone has no window, and gets one with its first net.
    elif len(after.log_probs) != len(before.log_probs) or (
        before.protocol.window and after.protocol.label != before.protocol.label
    ):
        return model, scores

    left_out = union([before.left_out, after.left_out])
    before, after = before.without(left_out), after.without(left_out)
    if not after.has_enough:
        return model, scores
    is_no_better = is_same_text and after.loss >= before.loss
    keeps_parent = is_no_better and parent.weights_sha256() != run.weights_sha256()
    if keeps_parent:
        parent.model(run.write_model)
        model = load_model(parent.folder, "cpu", trust_code=True)  # within the job's own limit
        scores = before.with_repeats(scores.repeats, leave_out=True)
    with run.updating() as record:
        assert record.continuation
        if keeps_parent:
            record.continuation.kept_parent, record.continuation.discarded_loss = True, after.loss
            record.members, after = parent.record.members, before
        record.continuation.parent_validation = ParentValidation(
            data=parent.record.data,
            is_own_validation=is_same_text,
            before=before.loss,
            after=after.loss,
        )
    return model, scores
