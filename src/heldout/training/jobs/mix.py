"""Combines saved runs into a mixture, for `heldout mix` and at the end of `model=mixture`."""

import dataclasses
import json
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from heldout.data.repeats import union
from heldout.data.tokenizers.loading import tokenizer_from_json
from heldout.models.gate import ExpertOutputs, logsumexp
from heldout.models.mixture import (
    Gates,
    Member,
    MixtureModel,
    expert_outputs_of,
    output_columns,
    require_mixing_memory,
    require_normalised,
    tokens_sha256,
)
from heldout.runs import identity, leakage, training_counts, writing
from heldout.runs.folder import Run, model_label
from heldout.runs.loading import load_model
from heldout.runs.record import Contribution, RunRecord, Training, hash_of_code, mixture_cost
from heldout.scoring.held_out import HeldOut
from heldout.scoring.model import CompositeModel, Ids, LogProbs
from heldout.scoring.scorer import score_by_spans
from heldout.scoring.scores import require_enough
from heldout.support.errors import require
from heldout.support.files import sha256
from heldout.support.importing import class_path


def mix(paths: Sequence[str], out: str, device: str, trust_code: bool, command: str) -> Run:
    """Fit a mixture of finished runs on their validation text, and save it as a run in `out`."""
    result, runs = Run(Path(out).expanduser()), _open_runs(paths)
    result.require_unused()
    members = [m for run in runs for m in members_of(run, str(run.folder), device, trust_code)]
    for first, second in combinations(members, 2):
        require(
            first.weights != second.weights,
            f"{first.name} and {second.name} are the same model. Leave one out.",
        )
    saved, tokenizer = [run.scores("validation") for run in runs], members[0].model.tokenizer
    text, repeats = saved[0].scored_text(), union(each.repeats for each in saved)
    require_enough(repeats, "The validation text")
    validation = HeldOut(text, tokens := tokenizer.encode(text), tokenizer, repeats)
    require_mixable_text(tokens, len(members), output_columns([e.model for e in members]))
    outputs = [score_member(member, tokens) for member in members]
    model, log_probs, contributions = fit_mixture(members, outputs, validation)
    record = _record_of_mix(runs)
    record.members = contributions
    with writing.writing_anew(result, record, _config_of_mix(runs), command):
        result.write_tokenizer(runs[0].tokenizer(str))
        leakage.record_mixture(result, runs)
        result.write_model(model.description(), model.weights())
        training_counts.pass_on(runs, result)
        scores = validation.scores(model, log_probs)
        writing.finish(result, model, scores, writing.SAMPLE_TOKENS)
    return result


def members_of(run: Run, name: str, device: str, trust_code: bool) -> list[Member]:
    """Load a run as one member of a mixture, or as several if it is a mixture itself."""
    model = load_model(run.folder, device, trust_code)
    if isinstance(model, MixtureModel):
        return [dataclasses.replace(each, name=f"{name}/{each.name}") for each in model.members]
    assert not isinstance(model, CompositeModel)
    require(
        model.starts_every_window is None,
        f"{name} is a fine-tuned model, which begins a text with another token and may have more "
        "outputs than the others. Mix runs that were trained from scratch.",
    )
    require_normalised(model, name)
    return [run.model(lambda description, weights: Member(name, model, description, weights))]


def require_mixable_text(validation: Ids, members: int, columns: int | None = None) -> None:
    """Refuse a validation text too short to fit mixture weights on, or too long for the memory."""
    require(len(validation) > 1, "A mixture needs at least 2 validation tokens. Give more text.")
    require_mixing_memory(len(validation), members, columns)


def score_member(member: Member, validation: Ids) -> LogProbs:
    """Return [tokens, 1 + features]: each token's log-probability, then the gate's features."""
    model, window, stride = member.model, member.model.window, member.model.stride
    return score_by_spans(model, [validation], window, stride, with_features=True).values


def fit_mixture(
    members: Sequence[Member], outputs: Sequence[LogProbs], validation: HeldOut
) -> tuple[MixtureModel, LogProbs, list[Contribution]]:
    """Return the mixture, its cross-fitted log-probabilities, and what each member adds to it.

    `outputs` holds each member's result from `score_member`.
    """
    experts = expert_outputs_of(outputs)
    gates = _fit_gates(experts, validation)
    log_weights, contributions = gates.cross_fitted_log_weights(experts), []  # [tokens, members]
    for index, member in enumerate(members):
        others = [*outputs[:index], *outputs[index + 1 :]]
        contributions.append(
            Contribution(
                name=member.name,
                loss=validation.loss(outputs[index][:, 0]),
                weight=float(np.exp(log_weights[validation.counted, index]).mean(dtype=np.float64)),
                loss_without=_cross_fitted_loss(others, validation) if others else None,
            )
        )
    model = MixtureModel(members, gates, tokens_sha256(validation.tokens))
    return model, logsumexp(log_weights + experts.log_probs), contributions


def _fit_gates(experts: ExpertOutputs, validation: HeldOut) -> Gates:
    source_ends = [each.token_end for each in validation.source_ranges()]
    return Gates.fit(experts, validation.counted, source_ends)


def _cross_fitted_loss(outputs: Sequence[LogProbs], validation: HeldOut) -> float:
    experts = expert_outputs_of(outputs)
    if len(outputs) == 1:
        return validation.loss(experts.log_probs[:, 0])
    log_weights = _fit_gates(experts, validation).cross_fitted_log_weights(experts)
    return validation.loss(logsumexp(log_weights + experts.log_probs))


def training_record(runs: Sequence[Run]) -> Training:
    """Merge the members' training records, so that `compare` tells mixtures apart as it does nets.

    The result does not depend on the order of the runs.
    """
    texts_differ = len({run.record.splits["train"] for run in runs}) > 1
    labels = {run: _member_label(run, texts_differ) for run in runs}
    records = [run.record for run in sorted(runs, key=labels.__getitem__)]
    members = [each.training for each in records]
    code_files = {name: digest for each in members for name, digest in each.code_files.items()}
    net = next((each for each in members if each.precision), members[0])
    return Training(
        **net.model_dump(include={"device", "precision", "ranks"}),
        members="+".join(sorted(labels.values())),
        net_weights=sorted(digest for run in runs for digest in identity.net_weight_hashes(run)),
        parameters=sum(each.parameters or 0 for each in members),
        cost=mixture_cost(records),
        code=hash_of_code(code_files),
        code_files=code_files,
        resumes=[resume for each in members for resume in each.resumes],
    )


def _member_label(run: Run, with_text: bool) -> str:
    """Return a member's kind, with a hash of how it was trained that leaves out the seed."""
    settings, record = identity.compared_settings(run), run.record
    settings["seed"] = None
    hashed = {key: value for key, value in settings.items() if not key.startswith("data.")}
    hashed |= {} if record.training.ngrams else identity.source_weights(settings)
    hashed |= {"text": record.splits["train"]} if with_text else {}
    digest = sha256(json.dumps(hashed, sort_keys=True).encode())[:4]
    return f"{model_label(settings['model._target_'])}#{digest}"


def _record_of_mix(runs: Sequence[Run]) -> RunRecord:
    first, splits = runs[0].record, [run.record.splits for run in runs]
    hashes = {name: {each.get(name, "") for each in splits} for name in first.splits}
    shared = {name: first.splits[name] for name in hashes if len(hashes[name]) == 1}
    return RunRecord(
        status="running",
        kind="training",
        data=first.data,
        # Where the training texts differ, one hash stands for all of them.
        splits={"train": sha256(json.dumps(sorted(hashes["train"])).encode())} | shared,
        tables=first.tables,
        chosen=identity.merged([identity.chosen_settings(run) for run in runs]),
        training=training_record(runs),
    )


def _config_of_mix(runs: Sequence[Run]) -> dict[str, Any]:
    config = {key: runs[0].config()[key] for key in ("data", "tokenizer")}
    config["model"] = {"_target_": class_path(MixtureModel)}
    # The lowest seed is the same in any order of the runs.
    seeds = [run.config()["seed"] for run in runs if identity.net_weight_hashes(run)]
    return config | ({"seed": min(seeds)} if seeds else {})


def _open_runs(paths: Sequence[str]) -> list[Run]:
    """Open runs and sweeps, and refuse any that cannot be mixed with the first."""
    runs: list[Run] = []
    for path in paths:
        folder = Path(path).expanduser()
        runs += (not Run(folder).exists and Run.all_in(folder)) or [Run.open(path)]
    require(len(runs) > 1, "There is only one run here. Name two or more, or a sweep's folder.")
    tokenizers = set()
    for run in runs:
        run.require_whole("Mix the run that it came from.")
        run.require_finished()
        tokenizer = run.tokenizer(tokenizer_from_json)
        first, own = (each.summary()["validation"]["protocol"] for each in (runs[0], run))
        require(
            first["text_sha256"] == own["text_sha256"],
            f"{runs[0].folder} and {run.folder} have different validation texts, so one may have "
            "trained on the text on which the mixing weights would be fitted. Train both with the "
            "same data settings.",
        )
        tokenizers.add((tokenizer.sha256, tokenizer.rules_sha256, tokenizer.special_tokens))
        require(
            len(tokenizers) == 1,
            f"{runs[0].folder} and {run.folder} have different tokenizers, and a mixture adds up "
            "probabilities token by token. Train both with the same data and tokenizer settings.",
        )
    return runs
