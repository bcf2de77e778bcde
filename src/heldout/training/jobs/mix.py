"""Makes one model of saved runs, for `heldout mix` and at the end of `model=mixture`."""

import json
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from heldout.data.hf_models import PRETRAINED_PREFIX
from heldout.models.gate import ExpertOutputs, log_sum
from heldout.models.mixture import (
    Gates,
    Member,
    MixtureModel,
    expert_outputs_of,
    require_mixing_memory,
    require_whole_distribution,
    tokens_sha256,
)
from heldout.runs import provenance
from heldout.runs.folder import Run, model_label
from heldout.runs.loading import load_model
from heldout.runs.record import substantive_settings, training_of
from heldout.scoring.model import Composite, Ids, LogProbs
from heldout.scoring.scorer import make_scores, score_by_spans
from heldout.support.errors import require
from heldout.support.files import sha256
from heldout.training.config.settings import MIXTURE_PATH
from heldout.training.jobs import run_folder

_SAMPLE_TOKENS = 300


def members_of(run: Run, name: str, device: str, trust_code: bool) -> list[Member]:
    model = load_model(run.folder, device, trust_code)
    if isinstance(model, MixtureModel):
        return [
            Member(f"{name}/{e.name}", e.model, e.description, e.weights) for e in model.members
        ]
    assert not isinstance(model, Composite)
    require(
        getattr(model, "starts_every_window", None) is None,
        f"{name} is a fine-tuned model, which begins a text with another token and may have more "
        "outputs than the others. Mix runs that were trained from nothing.",
    )
    require_whole_distribution(model, name)
    return [run.model(lambda description, weights: Member(name, model, description, weights))]


def require_weighable(validation: Ids, members: int) -> None:
    require(len(validation) > 1, "A mixture needs at least 2 validation tokens. Give more text.")
    require_mixing_memory(len(validation), members)


def score_member(member: Member, validation: Ids) -> LogProbs:
    model = member.model
    return score_by_spans(model, [validation], model.window, model.stride, with_features=True)[0]


def fit_mixture(
    members: Sequence[Member], readings: Sequence[LogProbs], validation: Ids
) -> tuple[MixtureModel, LogProbs, list[dict[str, Any]]]:
    """The mixture, its cross-fitted log-probabilities, and what each member adds to it."""
    evidence = expert_outputs_of(readings)
    gates = Gates.fit(evidence)
    log_weights, shares = gates.crossed(evidence), []
    for index, member in enumerate(members):
        others = expert_outputs_of([*readings[:index], *readings[index + 1 :]])
        shares.append(
            {
                "name": member.name,
                "loss": _loss(readings[index][:, 0]),
                "weight": float(np.exp(log_weights[:, index]).mean(dtype=np.float64)),
                "loss_without": _crossed_loss(others),
            }
        )
    model = MixtureModel(members, gates, tokens_sha256(validation))
    return model, log_sum(log_weights + evidence.log_probs), shares


def _loss(log_probs: LogProbs) -> float:
    return -float(log_probs.mean(dtype=np.float64))


def _crossed_loss(evidence: ExpertOutputs) -> float:
    if evidence.log_probs.shape[1] == 1:
        return _loss(evidence.log_probs)
    return _loss(log_sum(Gates.fit(evidence).crossed(evidence) + evidence.log_probs))


def training_record(runs: Sequence[Run]) -> dict[str, Any]:
    """The members' records as one, so that `compare` tells mixtures apart as it does nets."""
    records = [run.meta()["training"] for run in runs]
    codes = sorted({each["code"] for each in records if each.get("code")})
    merged = {
        "members": "+".join(map(_outline, runs)),
        "parameters": sum(each.get("parameters", 0) for each in records),
        "code": sha256(json.dumps(codes).encode())[:8],
        "code_files": {k: v for each in records for k, v in each.get("code_files", {}).items()},
        "resumes": [change for each in records for change in each.get("resumes", [])],
    }
    net = next((each for each in records if "precision" in each), records[0])
    return {key: net[key] for key in ("device", "precision", "ranks") if key in net} | merged


def _outline(run: Run) -> str:
    """A member's kind, with a hash of its settings but for the seed."""
    settings = substantive_settings(run.config()) | training_of(run) | {"seed": None}
    kept = {k: v for k, v in settings.items() if not k.startswith("data.")}
    digest = sha256(json.dumps(kept, sort_keys=True).encode())[:4]
    return f"{model_label(run.config()['model']['_target_'])}#{digest}"


def mix(paths: Sequence[str], out: str, device: str, trust_code: bool, command: str) -> Run:
    """`heldout mix`."""
    result, runs = Run(Path(out).expanduser()), _open(paths)
    result.require_unused()
    members = [e for run in runs for e in members_of(run, str(run.folder), device, trust_code)]
    hashes = [sha256(each.weights) for each in members]
    for index, member in enumerate(members):
        twin = members[hashes.index(hashes[index])]
        require(twin is member, f"{twin.name} and {member.name} are the same model. Leave one out.")
    text = runs[0].scores("validation").text.decode()
    tokens = members[0].model.tokenizer.encode(text)
    require_weighable(tokens, len(members))
    readings = [score_member(member, tokens) for member in members]
    model, log_probs, shares = fit_mixture(members, readings, tokens)
    metas, config = [run.meta() for run in runs], runs[0].config()
    texts = {name: {each["splits"].get(name) for each in metas} for name in metas[0]["splits"]}
    # The members may have trained on different texts.
    splits = {"train": sha256(json.dumps(sorted(texts["train"])).encode())}
    splits |= {name: hashes.pop() for name, hashes in texts.items() if len(hashes) == 1}
    seeds = [run.config().get("seed") for run in runs if "precision" in run.meta()["training"]]
    with result.locked():
        result.require_unused()
        result.update_meta(
            status="running",
            id=uuid.uuid4().hex[:12],
            **provenance.of_this_job(),
            data=metas[0]["data"],
            splits=splits,
            command=command,
            training=training_record(runs),
            members=shares,
        )
        result.write_tokenizer(runs[0].tokenizer(str))
        result.write_config(
            {key: config[key] for key in ("data", "tokenizer")}
            | {"model": {"_target_": MIXTURE_PATH}}
            | ({"seed": seeds[0]} if seeds else {})
        )
        result.write_model(model.description(), model.weights())
        scores = make_scores(model, text, tokens, log_probs, model.window, model.stride)
        run_folder.write_only_row(result, result.write_scores("validation", scores))
        run_folder.finish(result, model, _SAMPLE_TOKENS, seed=0)
    return result


def _open(paths: Sequence[str]) -> list[Run]:
    runs: list[Run] = []
    for path in paths:
        require(
            not path.startswith(PRETRAINED_PREFIX),
            f"{path} is no run. `heldout mix` takes run folders that share a validation text.",
        )
        folder = Path(path).expanduser()
        runs += (not Run(folder).exists and Run.under(folder)) or [Run.open(path)]
    require(len(runs) > 1, "There is only one run here. Name two or more, or a sweep's folder.")
    for run in runs:
        run.require_finished()
        require(not run.is_evaluation, f"{run.folder} holds scores from `eval --out`, no model.")
        first, own = (each.summary()["validation"]["protocol"] for each in (runs[0], run))
        require(
            first["text_sha256"] == own["text_sha256"],
            f"{runs[0].folder} and {run.folder} have different validation texts, so one may have "
            "trained on the text that would weigh it. Train both with the same data settings.",
        )
        require(
            first["tokenizer_sha256"] == own["tokenizer_sha256"],
            f"{runs[0].folder} and {run.folder} have different tokenizers, and a mixture adds up "
            "probabilities token by token. Train both with the same data and tokenizer settings.",
        )
    return runs
