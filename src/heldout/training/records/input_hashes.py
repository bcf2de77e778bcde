"""What a result depends on beside its settings: the text, the parent and the code, by content.

A study fixes these when it starts, and a run records them. Each job of that study, and each that
resumes that run, checks them before it trains.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from heldout.config import Config
from heldout.data.cache import content_hashes
from heldout.data.texts import Split
from heldout.job import Job
from heldout.parent import hf_model_of, parent_run
from heldout.runs.code_hashes import hash_code, hash_modules
from heldout.runs.folder import Run
from heldout.runs.identity import substantive_settings
from heldout.support import importing, trust
from heldout.support.errors import require
from heldout.support.files import sha256
from heldout.support.user_code import SCRIPT

Inputs = Mapping[str, str]  # a hash for each of text.SPLIT, parent and code.MODULE
_PARENT = "parent"


def inputs_of(config: Config, splits: Mapping[str, Split], known: Inputs) -> Inputs:
    """Return a job's inputs as they are now, with any further modules that `known` has."""
    found = {f"text.{name}": split.sha256 for name, split in splits.items()}
    found |= {_PARENT: _parent_hash(config.init_from)} if config.init_from else {}
    if config.model_kind == "ngram":  # it runs no other code, and needs no torch
        return found
    from heldout.training.records.code_version import heldouts_code

    names = [*trust.names_in(substantive_settings(config.to_dict()))]
    modules = {name.rpartition(".")[0] for name in names} | code_in(known).keys()
    in_script = [importing.import_class(e, e) for e in names if e.startswith(f"{SCRIPT}.")]
    code = heldouts_code(modules) | hash_modules(modules) | hash_code(in_script)
    return found | {f"code.{name}": digest for name, digest in code.items()}


def recorded_inputs(run: Run) -> Inputs:
    record = run.record
    found = {f"text.{name}": digest for name, digest in record.splits.items()}
    if record.continuation and record.continuation.parent_sha256:
        found[_PARENT] = record.continuation.parent_sha256
    code = record.training.code_files.items()
    return found | {f"code.{name}": each for name, each in code if not name.startswith(SCRIPT)}


def code_in(inputs: Inputs) -> dict[str, str]:
    return {key[5:]: digest for key, digest in inputs.items() if key.startswith("code.")}


def changed_inputs(fixed: Inputs, now: Inputs) -> list[str]:
    """Name what differs from the `fixed` inputs, in words for a message."""
    words = {"text": "the {} text", _PARENT: "the model in init_from", "code": "the code of {}"}
    changed = (key.partition(".") for key in fixed if fixed[key] != now.get(key))
    return [words[kind].format(name) for kind, _, name in changed]


def require_unchanged(changes: Sequence[str], begun: object, advice: str = "") -> None:
    require(
        not changes,
        f"This has changed since {begun} began: {'; '.join(changes)}.\nPut it back and continue, "
        f"or start again with a new out=. {advice}".rstrip(),
    )


def require_same_inputs(job: Job, splits: Mapping[str, Split]) -> None:
    """Refuse a job whose inputs are not those of its study, or of the run that it resumes."""
    config = job.config
    if job.inputs:
        now = inputs_of(config, splits, job.inputs)
        require_unchanged(changed_inputs(job.inputs, now), "the study")
    if run := job.resumed:
        # A checkpoint takes the place of a net's parent, which may then be gone.
        is_other = config.init_from != run.config()["init_from"]
        needs_parent = is_other or not (run.finished or run.checkpoint.exists())
        require_same_start(run, splits, config.init_from if needs_parent else None)


def require_same_start(run: Run, splits: Mapping[str, Split], init_from: str | None = None) -> None:
    """Refuse to resume a run with another text or parent. The same ones may have been moved."""
    now = {f"text.{name}": splits[name].sha256 for name in ("train", "validation")}
    now |= {_PARENT: _parent_hash(init_from)} if init_from and not hf_model_of(init_from) else {}
    changed = changed_inputs({k: v for k, v in recorded_inputs(run).items() if k in now}, now)
    require_unchanged(changed, run.folder, f"The text was from {run.record.data}.")


def _parent_hash(init_from: str) -> str:
    """Return a hash of a run's weights or of a pretrained model's files, or a commit on the Hub."""
    if not (model := hf_model_of(init_from)):
        return run.weights_sha256() if (run := parent_run(init_from)) else "gone"
    if (folder := Path(model.name)).is_dir():
        return sha256(str(content_hashes(sorted(filter(Path.is_file, folder.iterdir())))).encode())
    return str(model.commit())
